"""The credentials file: where the servers are, how to trust them, and the caller's token."""

import base64
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from instance_manager.common.errors import InvalidInput
from instance_manager.common.files import read_small_file
from instance_manager.common.paths import data_folder
from instance_manager.common.workloads.variables import JOB_CREDENTIALS

CREDENTIALS_VARIABLE = "GIM_CREDENTIALS"


@dataclass(frozen=True)
class Credentials:
    """The contents of a credentials file."""

    addresses: tuple[str, ...]
    token: str = field(repr=False)
    # The certificate authority in PEM; empty for a server on loopback, which needs no TLS.
    ca: str = ""
    # For a job's own credential: that job's id.
    job: str = ""

    def to_yaml(self) -> str:
        content = {"addresses": list(self.addresses), "token": self.token, "ca": self.ca}
        return yaml.safe_dump({key: value for key, value in content.items() if value})

    def to_variable(self) -> str:
        """One word, so that it survives scripts that copy the environment carelessly."""
        content = json.dumps([self.addresses, self.token, self.ca, self.job])
        return base64.urlsafe_b64encode(content.encode()).decode()


def client_credentials(path: str | os.PathLike[str] | None) -> tuple[Credentials, ...]:
    """The user's credentials, and inside a job that has its own, those after them. The job's stand
    alone if the user's cannot be read. A file that is given always stands alone."""
    if path or not (text := os.environ.get(JOB_CREDENTIALS)):
        return (load_credentials(path),)
    try:
        addresses, token, ca, job = json.loads(base64.urlsafe_b64decode(text))
        own = Credentials(tuple(addresses), token, ca, job)
    except (ValueError, TypeError):
        raise InvalidInput(f"{JOB_CREDENTIALS} is not as gim set it; unset it") from None
    try:
        return load_credentials(), own
    except InvalidInput:
        return (own,)


def load_credentials(
    path: str | os.PathLike[str] | None = None, setting: str = CREDENTIALS_VARIABLE
) -> Credentials:
    """Read the given file, else the one that GIM_CREDENTIALS names, else the local server's."""
    path = Path(path or os.environ.get(CREDENTIALS_VARIABLE) or data_folder() / "admin.yaml")
    try:
        content = yaml.safe_load(read_small_file(path))
    except OSError as error:
        raise InvalidInput(
            f"cannot read the credentials {path}: {error.strerror}; start a server with `gim up`, "
            f"or point {setting} at a server's credentials file"
        ) from error
    except (yaml.YAMLError, ValueError, RecursionError):
        content = None  # The parser's message would quote the token.
    match content:
        case {"addresses": [_, *_] as addresses, "token": str(token), **rest} if (
            token.isascii() and token.isprintable() and rest.keys() <= {"ca"}
        ):
            return Credentials(tuple(map(str, addresses)), token, str(rest.get("ca") or ""))
    raise InvalidInput(
        f"{path} is not a credentials file (YAML with a list of `addresses`, a `token`, and "
        "perhaps a `ca`); copy it again from the server's data folder"
    )
