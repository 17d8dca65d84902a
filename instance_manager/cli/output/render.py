"""Text for the terminal, and JSON for programs."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import typer

T = TypeVar("T")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """Print a remark on standard error, where it stays out of what a script captures."""
    with contextlib.suppress(OSError):  # A remark that cannot be made must not stop the work.
        print(f"gim: {printable(message)}", file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print plain columns that grep and awk can read. This is quick even for 100,000 rows."""
    for line in table_lines(header, rows):
        print(line)


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def print_result(content: T, as_json: bool, print_text: Callable[[T], None]) -> None:
    """Print a command's result as JSON if `--json` was given, and otherwise with `print_text`."""
    (print_json if as_json else print_text)(content)


def print_listing(items: T, as_json: bool, print_text: Callable[[T], None], if_empty: str) -> None:
    """Like `print_result`. A table with no rows keeps its header, and gets a remark."""
    print_result(items, as_json, print_text)
    if if_empty and not (items or as_json):
        sys.stdout.flush()
        say(if_empty)


def print_json(content: object) -> None:
    print(json.dumps(_plain(content), indent=2))


def _plain(value: Any, field: Any = None) -> Any:
    """Convert messages for JSON. Unlike protobuf, keep integers as numbers and print defaults."""
    if isinstance(value, Mapping):
        return {key: _plain(value[key]) for key in sorted(value)}
    if hasattr(value, "DESCRIPTOR"):
        return {
            field.name: None
            if field.has_presence and not value.HasField(field.name)
            else _plain(getattr(value, field.name), field)
            for field in value.DESCRIPTOR.fields
            if field.type != field.TYPE_BYTES
        }
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_plain(item, field) for item in value]
    if field and field.enum_type:
        return enum_name(field.enum_type, value)
    return value


def enum_name(enum: Any, number: int) -> str:
    """Return the number's first name. For an instance's status, that is ours and not Ray's."""
    return next((value.name for value in enum.values if value.number == number), str(number))
