"""The paths that a job may keep."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from instance_manager.common.errors import InvalidInput


def kept_paths(given: Iterable[str]) -> list[str]:
    """The paths in their plain form and in order, without those that lie inside another."""
    kept: list[PurePosixPath] = []
    for path in sorted(map(_checked, given)):  # What is inside a path comes straight after it.
        if not kept or path.parts[: len(kept[-1].parts)] != kept[-1].parts:
            kept.append(path)
    return list(map(str, kept))


def _checked(text: str) -> PurePosixPath:
    path = PurePosixPath(text)
    if not text or re.search(r"[\0-\x1f]", text):
        advice = "name a file or a folder, with no control character"
    elif path.is_absolute() or ".." in path.parts or text.startswith("~"):
        advice = "give a path inside the job's folder, relative to it and with no `..`"
    elif re.search(r"[*?$]", text):
        advice = "patterns and variables are not expanded, so name the folder that holds the files"
    else:
        return path
    raise InvalidInput(f"cannot keep {text[:200]!r}; {advice}")
