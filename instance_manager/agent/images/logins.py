"""Finding the login that an attempt's owner has for a registry."""

import asyncio
import base64
import contextlib
import json
import os
import pwd
from collections.abc import Mapping
from subprocess import DEVNULL, PIPE
from typing import Any, Final

from instance_manager.agent import subprocesses
from instance_manager.common.images.reference import DOCKER_HUB

_PREFIXES: Final = ("APPTAINER", "SINGULARITY")
_HUB_NAMES: Final = ("index.docker.io", "registry-1.docker.io")
_CONFIG_BYTES: Final = 2**20
_PATH_LENGTH: Final = 4_096
_READ_SECONDS: Final = 10


async def find_login(
    registry: str, variables: Mapping[str, str], account: pwd.struct_passwd | None
) -> bytes:
    """Return USER:PASSWORD from the job's variables or else the account's Docker config, or b""."""
    for prefix in _PREFIXES:
        if password := variables.get(f"{prefix}_DOCKER_PASSWORD"):
            login = f"{variables.get(f'{prefix}_DOCKER_USERNAME', '')}:{password}"
            return login.encode(errors="surrogateescape")
    if account is None:
        return b""
    folder = variables.get("DOCKER_CONFIG", "")
    if not folder.startswith("/") or "\0" in folder or len(folder) > _PATH_LENGTH:
        folder = f"{account.pw_dir}/.docker"
    return _login_in(await _read_as(account, f"{folder}/config.json"), registry)


def _login_in(config: bytes, registry: str) -> bytes:
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for address, entry in json.loads(config)["auths"].items():
            host = address.rpartition("://")[2].partition("/")[0].lower()
            if (DOCKER_HUB if host in _HUB_NAMES else host) != registry:
                continue
            if entry.get("auth"):
                return base64.b64decode(entry["auth"])
            if entry.get("password"):
                return f"{entry['username']}:{entry['password']}".encode()
    return b""


async def _read_as(account: pwd.struct_passwd, path: str) -> bytes:
    """A process of the account reads the file, so a link leads nowhere that the account may not go,
    and a home that hangs holds up nothing else."""
    switch: dict[str, Any] = {}
    if account.pw_uid != os.geteuid():
        groups = await asyncio.to_thread(os.getgrouplist, account.pw_name, account.pw_gid)
        switch = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": groups}
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(_READ_SECONDS),
            subprocesses.tethered(
                ["head", "-c", str(_CONFIG_BYTES), path],
                env={"PATH": os.defpath},
                cwd="/",
                stdout=PIPE,
                stderr=DEVNULL,
                **switch,
            ) as reader,
        ):
            assert reader.stdout
            return await reader.stdout.read()
    return b""
