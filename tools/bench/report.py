"""The table that every benchmark prints."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tools.needs import Missing


@dataclass(frozen=True)
class Row:
    """One of our figures beside a peer's from the same run, both in `unit`."""

    name: str
    ours: float
    peer_name: str
    peer: float
    unit: str
    ratio: float
    target: str  # What `ratio` must be, in words: "at least 1.5x".
    met: bool
    # If it could not be measured: how to get what it needs. It then counts as met.
    skipped: str = ""


def skipped(name: str, how_to_get: str) -> Row:
    return Row(name, 0, "", 0, "", 0, "", True, how_to_get)


@contextlib.contextmanager
def skipping(name: str, rows: list[Row]) -> Iterator[None]:
    """If the block lacks a trace, a program or the like, a row says so and the run goes on."""
    try:
        yield
    except Missing as missing:
        rows.append(skipped(name, str(missing)))


def faster(name: str, ours_ms: float, rays_ms: float, target: float) -> Row:
    ratio = rays_ms / ours_ms
    return Row(name, ours_ms, "Ray", rays_ms, "ms", ratio, f"at least {target}x", ratio >= target)


def at_most(
    name: str, ours: float, peer_name: str, peer: float, unit: str, times: float = 1
) -> Row:
    ratio = ours / peer
    return Row(name, ours, peer_name, peer, unit, ratio, f"at most {times}x", ratio <= times)


def at_least(
    name: str, ours: float, peer_name: str, peer: float, unit: str, times: float = 1
) -> Row:
    ratio = ours / peer
    return Row(name, ours, peer_name, peer, unit, ratio, f"at least {times}x", ratio >= times)


def format_table(rows: Sequence[Row]) -> str:
    cells = [("Measure", "Ours", "Peer", "Peer's", "Ratio", "Target", "Met")]
    cells += [
        (
            row.name,
            _figure(row.ours, row.unit),
            row.peer_name,
            _figure(row.peer, row.unit),
            f"{row.ratio:.2f}x",
            row.target,
            "yes" if row.met else "NO",
        )
        for row in rows
        if not row.skipped
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    skips = [f"{row.name}: skipped. {row.skipped}" for row in rows if row.skipped]
    return "\n".join((lines if cells[1:] else []) + skips)


def main(measure: Callable[[bool], list[Row]]) -> None:
    """Run a benchmark from the command line."""
    module = sys.modules[measure.__module__]
    flags, rows = options(module.__doc__).parse_args(), list[Row]()
    with skipping(Path(module.__file__).stem, rows):
        rows += measure(flags.quick)
    report(rows, flags.json)


def options(description: str | None) -> argparse.ArgumentParser:
    """The flags that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a shorter, less exact run")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    return parser


def report(rows: Sequence[Row], as_json: bool) -> None:
    """Print the rows, and exit with 1 if one misses its target."""
    print(json.dumps([asdict(row) for row in rows]) if as_json else format_table(rows))
    sys.exit(0 if all(row.met for row in rows) else 1)


def _figure(number: float, unit: str) -> str:
    return f"{number:,.0f} {unit}" if abs(number) >= 100 else f"{number:.3g} {unit}"
