"""The formats of `squeue` and `sinfo`, and the forms in which Slurm writes values."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from instance_manager import InvalidInput
from instance_manager.slurm import messages, units

_MAX_WIDTH: Final = 10_000


class Field(NamedTuple):
    """Something that a format can ask for."""

    # For -o, or "" if it has none.
    letter: str
    # For -O, in lower case, with spaces between spellings.
    names: str
    heading: str
    value: Callable[[Any], object]


class Column(NamedTuple):
    """A field in a format. A width of 0 fits any value."""

    field: Field
    width: int = 0
    is_right: bool = False
    prefix: str = ""
    suffix: str = ""

    def cell(self, text: str) -> str:
        # Part of an id or of a number would read as another one, so those are never cut.
        if 0 < self.width < len(text) and not re.fullmatch(r"[0-9:_-]+", text):
            text = text[: self.width]
        padded = text.rjust(self.width) if self.is_right else text.ljust(self.width)
        return self.prefix + padded + self.suffix


def short_format(text: str, fields: Sequence[Field]) -> list[Column]:
    """From -o: `%[[.]WIDTH]LETTER`, with any text between."""
    by_letter = {field.letter: field for field in fields if field.letter}
    if text == "%all":
        *most, last = by_letter.values()
        return [*(Column(field, suffix="|") for field in most), Column(last)]
    prefix, *pieces = text.split("%")
    columns = []
    for piece in pieces:
        found = re.fullmatch(r"(\.?)-?(#|[0-9]{0,9})(.)(.*)", piece, re.DOTALL)
        if not found or found[3] not in by_letter:
            letter = found[3] if found else ""
            raise InvalidInput(f"the format %{letter} is not supported; use {' '.join(by_letter)}")
        width = -1 if found[2] == "#" else checked_width(found[2])
        columns.append(Column(by_letter[found[3]], width, bool(found[1]), prefix, found[4]))
        prefix = ""
    if not columns:
        raise InvalidInput(f"the format '{text}' names no field")
    return columns


def long_format(text: str, fields: Sequence[Field]) -> list[Column]:
    """From -O: `NAME[:[.][WIDTH][SUFFIX]]`, separated by commas."""
    by_name = {name: field for field in fields for name in field.names.split()}
    columns = []
    for piece in text.strip(",").split(","):
        name, colon, rest = piece.partition(":")
        if not (field := by_name.get(name.strip().lower())):
            raise InvalidInput(f"the field '{name}' is not supported; use {' '.join(by_name)}")
        _, dot, digits, suffix = re.split(r"^(\.?)([0-9]{0,9})", rest, maxsplit=1)
        columns.append(Column(field, checked_width(digits) if colon else 20, bool(dot), "", suffix))
    return columns


def chosen_format(
    options: Mapping[str, str], variable: str, default: str, fields: Sequence[Field]
) -> list[Column]:
    """From -o or -O, else from VARIABLE or VARIABLE2 if one is named, else `default`."""
    short, long = options.get("format"), options.get("Format")
    if short is None and long is None and variable:
        short, long = os.environ.get(variable) or None, os.environ.get(f"{variable}2") or None
    if short is None and long is not None:
        return long_format(long, fields)
    return short_format(default if short is None else short, fields)


def checked_width(digits: str) -> int:
    if (width := int(digits or 0)) > _MAX_WIDTH:
        raise InvalidInput(f"a field may be at most {_MAX_WIDTH:,} wide")
    return width


def lines(columns: Sequence[Column], rows: Iterable[Any], has_heading: bool) -> Iterator[str]:
    table = [[column.field.heading for column in columns]]
    table += ([shown(column.field.value(row)) for column in columns] for row in rows)
    # A width of -1 is that of the widest value, but at least 9, as in Slurm.
    columns = [
        column._replace(width=max(9, *(len(row[at]) for row in table)))
        if column.width < 0
        else column
        for at, column in enumerate(columns)
    ]
    return ("".join(map(Column.cell, columns, texts)) for texts in table[not has_heading :])


def sort(rows: list[Any], order: str, keys: Mapping[str, Callable[[Any], Any]]) -> None:
    """By letters, each perhaps after + or -. Rows that tie keep their order."""
    for sign, letter in reversed(re.findall(r"([+-]?)([^,])", order)):
        if letter not in keys:
            raise InvalidInput(f"Invalid sort specification: {letter}")
        rows.sort(key=keys[letter], reverse=sign == "-")


def repeat(options: Mapping[str, str], report: Callable[[], int]) -> int:
    """Run the report once, or with --iterate, until it is interrupted."""
    seconds = units.count(options["iterate"], "iterate") if "iterate" in options else 0
    while True:
        if (seconds or "long" in options) and "noheader" not in options:
            print(time.asctime())
        if (code := report()) or not seconds:
            return code
        print(flush=True)
        time.sleep(seconds)


def shown(value: object) -> str:
    """Text that cannot start a line or a `|` field, or act on a terminal."""
    text = str(value)
    return (text if text.isprintable() else messages.printable(text)).replace("|", r"\x7c")


def clock(seconds: float) -> str:
    """As [[D-]H:]M:SS."""
    text = units.duration_text(seconds)
    return text if "-" in text else text.removeprefix("00:").removeprefix("0")


def date(at: float, unknown: str) -> str:
    """In local time, by SLURM_TIME_FORMAT if that is a pattern."""
    layout = os.environ.get("SLURM_TIME_FORMAT", "")
    with contextlib.suppress(OverflowError, ValueError):
        if at:
            layout = layout if "%" in layout else "%Y-%m-%dT%H:%M:%S"
            return time.strftime(layout, time.localtime(at))
    return unknown


def size(count: int, unit: str = "") -> str:
    """Bytes in this unit, or else in the largest in which they are whole."""
    if not count:
        return "0"
    if unit:
        return f"{count / 1024 ** ('KMGTP'.index(unit) + 1):.2f}".removesuffix(".00") + unit
    mebibytes = -(-count // 2**20)
    *_, power = itertools.takewhile(lambda power: mebibytes % 1024**power == 0, range(4))
    return f"{mebibytes // 1024**power}{'MGTP'[power]}"
