"""Deciding what a container sees of its node.

This runs as the job's account, so it follows only the links that the owner may.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Final, NamedTuple

from instance_manager.agent.runtime.supervisor_protocol import Container

# A job's folder that is one of these, or holds one, would hide the software of any image.
_SYSTEM_FOLDERS: Final = (
    *("/etc", "/opt", "/var/lib", "/usr/share", "/dev/null", "/proc", "/sys"),
    *(
        f"{prefix}/{name}"
        for prefix in ("", "/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib64")
    ),
)


class Bind(NamedTuple):
    """A path of the node, with no links in it, and where the container sees it."""

    source: str
    target: str
    read_only: bool = False


def is_within(path: str, *folders: str) -> bool:
    """Whether the path is one of these, or is beneath one. No links are followed."""
    return any(map(PurePosixPath(path).is_relative_to, folders))


def hides_image(folder: str, variables: Mapping[str, str]) -> bool:
    """Whether mounting the node's folder would hide the image's programs or libraries."""
    searched = f"{variables.get('PATH', '')}:{variables.get('LD_LIBRARY_PATH', '')}".split(":")
    return any(is_within(path, folder) for path in (*_SYSTEM_FOLDERS, *searched))


def named_binds(container: Container) -> list[Bind]:
    """The user's mounts. Raises ValueError for one that is missing or is not allowed."""
    binds = []
    for named, target, read_only in container.mounts:
        try:
            source = os.path.realpath(named, strict=True)
        except OSError as error:
            raise ValueError(f"cannot mount {named!r} on this node ({error.strerror})") from None
        shown = repr(named) if source == named else f"{named!r}, which leads to {source!r}"
        if not is_within(source, *container.allowed):
            raise ValueError(f"this node does not allow mounting {shown} (see --allow-mount)")
        if is_within(source, *container.hidden):
            raise ValueError(f"cannot mount {shown}, as it is among gim's own files")
        binds.append(Bind(source, target or named, read_only))
    return binds


def covers(binds: Iterable[Bind], hidden: Iterable[str], folder: str, file: str) -> list[Bind]:
    """An empty folder or file for each place where these binds would show a hidden path. What the
    account cannot reach needs none."""
    reached = [path for path in hidden if os.path.lexists(path)]
    outermost = [path for path in reached if not is_within(path, *{*reached} - {path})]
    return [
        Bind(
            folder if Path(path).is_dir() else file,
            str(bind.target / PurePosixPath(path).relative_to(bind.source)),
            read_only=True,
        )
        for bind in binds
        for path in outermost
        if is_within(path, bind.source)
    ]
