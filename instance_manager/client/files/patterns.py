"""Reading one ignore file, and matching paths against it as git does."""

import codecs
import re
from collections import defaultdict
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.client.files.globs import glob_regex
from instance_manager.common.errors import InvalidInput

_MAX_FILE_BYTES: Final = 4 * 2**20
# Git matches bytes, and this encoding gives each byte a character.
_BYTES: Final = "latin-1"
# A line without its last spaces, unless those are escaped. One that ends in a lone \ is no pattern.
_LINE: Final = re.compile(r"(!?)((?: *+(?:\\.|[^\\ ]))*+) *", re.DOTALL)


class _Pattern(NamedTuple):
    line: int
    text: str
    regex: str
    is_negated: bool
    only_folders: bool
    # With no slash, it is matched against the last part of a path.
    is_anchored: bool


class _AnyOf:
    """Finds the last of several patterns that matches, in one search."""

    def __init__(self, patterns: list[_Pattern]) -> None:
        self._patterns = patterns[::-1]
        # Empty groups at the ends tell which matched, and leave the starts quick to rule out.
        joined = "|".join(f"{pattern.regex}()" for pattern in self._patterns)
        self._regex = re.compile(joined, re.DOTALL)

    def last_match(self, text: str) -> _Pattern | None:
        match = self._regex.match(text)
        return self._patterns[(match.lastindex or 0) - 1] if match else None


class IgnoreFile:
    """The patterns of one file. Paths are relative to the folder that it rules."""

    def __init__(self, file: Path) -> None:
        lines = enumerate(_lines(file))
        self._patterns = [found for number, line in lines if (found := _pattern(number, line))]
        # By whether they are anchored, and whether they match only folders.
        groups = defaultdict[tuple[bool, bool], list[_Pattern]](list)
        for pattern in self._patterns:
            groups[pattern.is_anchored, pattern.only_folders].append(pattern)
        self._groups = [(*kind, _AnyOf(patterns)) for kind, patterns in groups.items()]

    def verdict(self, path: bytes, is_folder: bool) -> bool | None:
        """Whether it ignores the path, or None if it says nothing of it."""
        text, last = path.decode(_BYTES), None
        for is_anchored, only_folders, group in self._groups:
            if is_folder or not only_folders:
                found = group.last_match(text if is_anchored else text.rpartition("/")[2])
                if found and (not last or found.line > last.line):
                    last = found
        return not last.is_negated if last else None

    def brings_back_from(self, folder: bytes) -> bool:
        """Whether a `!` pattern spells out this folder on its way."""
        prefix = folder.decode(_BYTES) + "/"
        return any(p.is_negated and p.text.startswith(prefix) for p in self._patterns)


def _lines(file: Path) -> list[str]:
    try:
        with file.open("rb") as opened:
            content = opened.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {str(file)!r}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(f"{str(file)!r} is over {_MAX_FILE_BYTES >> 20} MiB; shorten it")
    # Git would ignore nothing, and the secrets that the file names would be sent.
    if b"\0" in content:
        raise InvalidInput(f"{str(file)!r} is UTF-16 or is not text; save it as UTF-8")
    text = content.removeprefix(codecs.BOM_UTF8).decode(_BYTES)
    return re.split(r"\r?\n" if "\n" in text.rstrip("\n") else r"\r\n?|\n", text)


def _pattern(number: int, line: str) -> _Pattern | None:
    if line.startswith("#") or not (parts := _LINE.fullmatch(line)):
        return None
    whole = parts[2].removesuffix("/")
    try:
        regex = glob_regex(text := whole.removeprefix("/"))
    except ValueError:  # Git too lets a malformed pattern match nothing.
        return None
    if not text:
        return None
    return _Pattern(number, text, regex, bool(parts[1]), whole != parts[2], "/" in whole)
