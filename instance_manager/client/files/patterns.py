"""Reading one ignore file, and matching paths against it as git does.

pathspec turns each pattern into a regular expression, which also matches whatever is beneath a
matching folder. Git instead asks about each folder on its way down, and `!folder` must not bring
back all that is in it. So patterns and paths both get a NUL at their end, which no name holds.
"""

import codecs
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, Final, NamedTuple

from pathspec import GitIgnoreSpec

from instance_manager.common.errors import InvalidInput

# The class has another name in each major release of pathspec.
_GitPattern: Final[Any] = type(next(iter(GitIgnoreSpec.from_lines(["*"]).patterns)))
_MAX_FILE_BYTES: Final = 4 * 2**20
# Git matches bytes, and this encoding gives each byte a character.
_BYTES: Final = "latin-1"
# A line without its last spaces, unless those are escaped. One that ends in a lone \ is no pattern.
_LINE: Final = re.compile(r"(!?)((?:\\.|[^\\])*?) *", re.DOTALL)
_CLASSES: Final = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:blank:]": " \t",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:space:]": " \t\n\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
}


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
        text, last = path.decode(_BYTES) + "\0", None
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
    text = re.sub(r"(^|/)\*\*$", r"\1**/*", whole.removeprefix("/"))
    for name, members in _CLASSES.items():
        text = text.replace(name, members)
    try:
        regex, _ = _GitPattern.pattern_to_regex(f"/{text}\0")
        if regex and "[" in text:  # Compiling is slow, and only a range can fail it.
            re.compile(regex)
    except (ValueError, re.error):  # Git too lets a malformed pattern match nothing.
        return None
    if not (text and regex):
        return None
    regex = re.sub(r"\(\?P<\w+>", "(?:", regex).removeprefix("^")
    return _Pattern(number, text, regex, bool(parts[1]), whole != parts[2], "/" in whole)
