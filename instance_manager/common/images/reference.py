"""The names of container images, by Docker's grammar: [REGISTRY/]REPOSITORY[:TAG][@DIGEST]."""

import functools
import hashlib
import re
from typing import Final, NamedTuple

from instance_manager.common.errors import InvalidInput

DOCKER_HUB: Final = "docker.io"
_MAX_NAME: Final = 255
_MAX_REFERENCE: Final = 1_024
_LABEL: Final = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_REGISTRY: Final = rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::([0-9]{{1,5}}))?"
_COMPONENT: Final = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"


class ImageReference(NamedTuple):
    """An image's name with Docker's defaults filled in. It has a tag, a digest or both."""

    registry: str
    repository: str
    tag: str
    digest: str

    def __str__(self) -> str:
        tag, digest = f":{self.tag}" * bool(self.tag), f"@{self.digest}" * bool(self.digest)
        return f"{self.registry}/{self.repository}{tag}{digest}"

    def pinned(self, digest: str) -> "ImageReference":
        return self._replace(tag="", digest=digest)

    @property
    def key(self) -> str:
        """Stands for the image in inventories and file names, without giving its name away."""
        name = self.pinned(self.digest) if self.digest else self
        return hashlib.sha256(str(name).encode()).hexdigest()[:32]


def is_digest(text: str) -> bool:
    return re.fullmatch(r"sha256:[0-9a-f]{64}", text) is not None


def is_registry(text: str) -> bool:
    """Whether this is HOST or HOST:PORT."""
    match = re.fullmatch(_REGISTRY, text)
    return match is not None and 0 < int(match[1] or 1) < 2**16


@functools.lru_cache(256)
def parse_image(text: str) -> ImageReference:
    """Raises InvalidInput. The message leaves the text out, as a wrong one may hold a password."""
    rest = text.removeprefix("docker://")
    name, at, digest = rest.partition("@")
    first, slash, path = name.partition("/")
    has_registry = slash and (first == "localhost" or re.search(r"[.:A-Z]", first))
    registry, path = (first, path) if has_registry else (DOCKER_HUB, name)
    repository, colon, tag = path.partition(":")
    registry = DOCKER_HUB if registry.lower() in (DOCKER_HUB, f"index.{DOCKER_HUB}") else registry
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    if len(text) > _MAX_REFERENCE or len(f"{registry}/{repository}") > _MAX_NAME:
        problem = f"its full name has over {_MAX_NAME} characters"
    elif "://" in rest or rest.startswith(("/", ".", "~")):
        problem = "it must come from a registry, not a file or a URL"
    elif at and not is_digest(digest):
        problem = "only sha256: and 64 hexadecimal digits may follow the @"
    elif not is_registry(registry):
        problem = "its registry is not a HOST or HOST:PORT"
    elif not re.fullmatch(rf"{_COMPONENT}(?:/{_COMPONENT})*", repository):
        problem = "its repository must be lower-case letters and digits, with ._-/ between them"
    elif colon and not re.fullmatch(r"\w[\w.-]{0,127}", tag, re.ASCII):
        problem = "its tag must be 1 to 128 letters, digits or ._-"
    else:
        tag = tag or ("" if digest else "latest")
        return ImageReference(registry.lower(), repository, tag, digest)
    raise InvalidInput(
        f"that is not an image's name, as {problem}; write [REGISTRY/]NAME[:TAG][@DIGEST]"
    )
