"""The options that say when a job runs and how often, as keywords of `Client.submit`."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, Final

from instance_manager import InvalidInput
from instance_manager.slurm import ids, units

_DEPENDENCIES: Final = {"afterok": "after", "afterany": "after_any", "afternotok": "after_failure"}
_MAX_MEMBERS: Final = 10_000
_DEFAULT_NICE: Final = "100"
_DEFAULT_SIGNAL_SECONDS: Final = 60


def timing(options: Mapping[str, str], warn: Callable[[str], None]) -> dict[str, Any]:
    keywords = _dependencies(options.get("dependency", ""))
    if keywords and options.get("kill-on-invalid-dep", "yes").lower() != "yes":
        warn("--kill-on-invalid-dep is ignored: a job whose dependency fails is always cancelled")
    if "time" in options:
        keywords["time"] = f"{units.minutes(options['time'])}m"
    if "begin" in options:
        keywords["start"] = units.moment(options["begin"], datetime.now()).astimezone().isoformat()
    if "signal" in options:
        keywords["warn_signal"] = _signal(options["signal"])
    if options.keys() & {"priority", "nice"}:
        keywords["priority"] = _priority(options)
    if "hold" in options:
        keywords["hold"] = True
    return keywords


def _dependencies(text: str) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for entry in text.split(",") if text not in ("", "0") else ():
        kind, *jobs = ("afterany", entry) if entry[:1].isdecimal() else entry.lower().split(":")
        if kind == "singleton" and not jobs:
            keywords["singleton"] = True
        elif kind in _DEPENDENCIES and jobs and "?" not in entry:
            whole = (job.removesuffix("_*") for job in jobs)
            keywords.setdefault(_DEPENDENCIES[kind], []).extend(map(ids.workload_id, whole))
        else:
            raise InvalidInput(
                f"--dependency={entry} is not supported; use afterok:ID, afterany:ID, "
                "afternotok:ID or singleton, joined by commas"
            )
    return keywords


def _signal(text: str) -> str:
    # R lets a job overlap one of Slurm's reservations, which asks nothing of gim.
    if not (found := re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text.upper())):
        raise InvalidInput(f"Invalid --signal specification '{text}'; write [B:]USR1@90")
    target = "command" if "B" in (found[1] or "") else "tasks"
    return f"{target}:{found[2]}@{found[3] or _DEFAULT_SIGNAL_SECONDS}s"


def _priority(options: Mapping[str, str]) -> int:
    nice = options.get("nice", "0") or _DEFAULT_NICE
    lowered = units.count(nice.removeprefix("-"), "nice", 0) * (-1 if nice[0] == "-" else 1)
    return units.count(options.get("priority", "0"), "priority", 0) - lowered


def array_of(text: str) -> tuple[list[int], int]:
    """The indexes in order, and how many may run at once, or 0 for all."""
    spans, _, limit = text.partition("%")
    indexes: set[int] = set()
    for span in spans.strip("[],").split(","):
        ends = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", span)
        each = range(int(ends[1]), int(ends[2] or ends[1]) + 1, int(ends[3] or 1)) if ends else ()
        if not each:
            raise InvalidInput(
                f"Invalid job array specification '{text}'; write 0-99, 1,3 or 0-9%2"
            )
        indexes.update(each[: _MAX_MEMBERS + 1])
        if len(indexes) > _MAX_MEMBERS:
            raise InvalidInput(f"an array may have at most {_MAX_MEMBERS:,} members; split it")
    return sorted(indexes), units.count(limit or "0", "array", 0)
