"""A period's usage, as a table, JSON or CSV."""

import csv
import datetime
import io
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from instance_manager.cli.output.formatting import timestamp
from instance_manager.cli.output.render import print_json, print_table, printable, say
from instance_manager.common.spreadsheets import text_cell
from instance_manager.common.units import HOUR_SECONDS
from instance_manager.v1.queue_service_pb2 import UsageReport

_Row = dict[str, Any]


class _Figure(NamedTuple):
    """One column of numbers. Where its field is unset in every row, it is unknown."""

    key: str
    heading: str
    field: str
    unit: int = HOUR_SECONDS


_GPU_FIGURES: Final = (
    _Figure("held_gpu_hours", "HELD-HOURS", "held_gpu_seconds"),
    _Figure("measured_gpu_hours", "MEASURED-HOURS", "measured_gpu_seconds"),
    _Figure("busy_gpu_hours", "BUSY-HOURS", "busy_gpu_seconds"),
)
_MACHINE_FIGURES: Final = (
    _Figure("machine_hours", "MACHINE-HOURS", "machine_seconds"),
    _Figure("priced_machine_hours", "PRICED-HOURS", "priced_machine_seconds"),
    _Figure("cost", "COST", "cost", unit=1),
)


def print_usage_table(report: UsageReport, by: Sequence[str]) -> None:
    print(f"From {timestamp(report.since)} until {timestamp(report.until)}")
    if warning := _warning(report):
        print(f"Note: {warning}.")
    print()
    _print_sums(report.gpus, by, _GPU_FIGURES)
    if report.machines:
        print()
        _print_sums(report.machines, _machine_keys(by), _MACHINE_FIGURES)


def print_usage_json(report: UsageReport, by: Sequence[str]) -> None:
    times = {name: getattr(report, name) for name in ("since", "until", "complete_since")}
    print_json({**times, "complete": not _warning(report), **_sections(report, by)})


def print_usage_csv(report: UsageReport, by: Sequence[str]) -> None:
    """One table for both GPUs and machines. An unknown figure is an empty cell."""
    period = {
        "since": _iso(report.since),
        "until": _iso(report.until),
        "complete_since": _iso(report.complete_since),
        "complete": "no" if _warning(report) else "yes",
    }
    figures = [figure.key for figure in (*_GPU_FIGURES, *_MACHINE_FIGURES)]
    text = io.StringIO()
    # Every text is quoted, as some spreadsheets also split cells at semicolons and spaces.
    writer = csv.DictWriter(
        text, ["kind", *by, "pool", *figures, *period], quoting=csv.QUOTE_NONNUMERIC
    )
    writer.writeheader()
    for kind, rows in _sections(report, by).items():
        for row in rows:
            names = {
                key: text_cell(printable(row[key]))
                for key in (*by, "pool")
                if key in row and key != "day"
            }
            writer.writerow({"kind": kind, **row, **names, **period})
    # Without a byte order mark, Excel does not read a file as UTF-8.
    content = text.getvalue()
    sys.stdout.buffer.write(content.encode("ascii" if content.isascii() else "utf-8-sig"))
    if warning := _warning(report):
        say(warning)


def _warning(report: UsageReport) -> str:
    if report.since >= report.complete_since:
        return ""
    return f"the figures are complete only since {timestamp(report.complete_since)}"


def _machine_keys(by: Sequence[str]) -> list[str]:
    return ["day", "pool"] if "day" in by else ["pool"]


def _sections(report: UsageReport, by: Sequence[str]) -> dict[str, list[_Row]]:
    return {
        "gpus": _sums(report.gpus, by, _GPU_FIGURES),
        "machines": _sums(report.machines, _machine_keys(by), _MACHINE_FIGURES),
    }


def _sums(entries: Iterable[Any], by: Sequence[str], figures: Sequence[_Figure]) -> list[_Row]:
    groups: defaultdict[tuple[str, ...], list[Any]] = defaultdict(list)
    for entry in entries:
        groups[tuple(getattr(entry, key) for key in by)].append(entry)
    return [
        dict(zip(by, names, strict=True)) | {f.key: _sum(groups[names], f) for f in figures}
        for names in sorted(groups)
    ]


def _sum(entries: Sequence[Any], figure: _Figure) -> float | None:
    may_be_unset = entries[0].DESCRIPTOR.fields_by_name[figure.field].has_presence
    known = [e for e in entries if not may_be_unset or e.HasField(figure.field)]
    return round(sum(getattr(e, figure.field) for e in known) / figure.unit, 9) if known else None


def _print_sums(entries: Sequence[Any], by: Sequence[str], figures: Sequence[_Figure]) -> None:
    rows = _sums(entries, by, figures)
    if len(rows) > 1:
        rows.append({**_sums(entries, (), figures)[0], by[0]: "(total)"})
    print_table(
        [*map(str.upper, by), *(figure.heading for figure in figures)],
        (
            [row.get(key) or "-" for key in by]
            + ["unknown" if row[f.key] is None else f"{row[f.key]:.3f}" for f in figures]
            for row in rows
        ),
    )


def _iso(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")
