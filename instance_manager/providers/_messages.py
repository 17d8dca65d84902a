"""Making other programs' words fit for an error message."""

from typing import Final

_MOST_CHARACTERS: Final = 300


def one_line(text: str) -> str:
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return line if len(line) <= _MOST_CHARACTERS else f"{line[:_MOST_CHARACTERS]}..."


def last_line(text: str) -> str:
    """Where a program that fails usually gives the cause."""
    return one_line(text.strip().rpartition("\n")[2])
