"""What `gim show` says of what a workload holds against what it uses."""

import math
import time
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from instance_manager.cli.output import formatting
from instance_manager.cli.output.render import print_table
from instance_manager.common.units import GIB, format_duration, format_size
from instance_manager.v1.readings_pb2 import UsageSummary
from instance_manager.v1.workload_pb2 import Part, Workload, WorkloadSpec

# Work is judged only if each part was measured for this long, and for half of its run.
_LEAST_SECONDS: Final = 600
# A claim is far too large if the peak is at most this share of it.
_SMALL_SHARE: Final = 0.25
_HEADROOM: Final = 1.5
_LOW_GPU_PERCENT: Final = 10
# Work that needs more of a GPU's memory may be on it for the memory's sake.
_SHARED_GPU_BYTES: Final = 8 * GIB


class _Held(NamedTuple):
    """The most that any one part holds."""

    gpus: int
    gpu_memory_bytes: int  # of each GPU; 0 for whole ones
    cpu_milli: int
    memory_bytes: int


class _Oversize(NamedTuple):
    """How to judge one kind of claim by its peak."""

    field: str  # of `_Held`, and of UsageSummary after "peak_"
    noun: str
    flag: str
    # The flag's unit, and its suffix. A claim of under four of them is not worth a remark.
    unit: int
    suffix: str


_GPU_MEMORY: Final = _Oversize("gpu_memory_bytes", "GPU memory", "--gpu-memory", GIB, "G")
_OVERSIZES: Final = (
    _GPU_MEMORY,
    _Oversize("cpu_milli", "CPUs", "--cpus", 1000, ""),
    _Oversize("memory_bytes", "memory", "--memory", GIB, "G"),
)


def idle_note(workload: Workload) -> str:
    since = workload.gpus_idle_since
    return f"GPUs idle for {formatting.age(since)}" if since else ""


def print_held_and_used(workload: Workload) -> None:
    """Print nothing for work of which nothing has been measured."""
    parts = _latest_parts(workload)
    if not (used := _combined([part.usage for part in parts])).ListFields():
        return
    held, figure, cpus = _held_by(parts), formatting.figure, formatting.cpus
    gpu_rows = (
        ("GPUs", held.gpus, figure(used, "mean_gpu_percent", formatting.percent), "-"),
        (
            "GPU memory",
            format_size(held.gpu_memory_bytes) if held.gpu_memory_bytes else "whole",
            "-",
            figure(used, "peak_gpu_memory_bytes", format_size),
        ),
    )
    rows = (
        *(gpu_rows if held.gpus else ()),
        (
            "CPUs",
            cpus(held.cpu_milli) if held.cpu_milli else "none",
            figure(used, "mean_cpu_milli", cpus),
            figure(used, "peak_cpu_milli", cpus),
        ),
        (
            "memory",
            format_size(held.memory_bytes) if held.memory_bytes else "none",
            "-",
            figure(used, "peak_memory_bytes", format_size),
        ),
    )
    print()
    print_table(("EACH PART" if len(parts) > 1 else "RESOURCE", "HELD", "MEAN", "PEAK"), rows)
    print(f"({_coverage(parts)})")
    for advice in oversized_claims(workload, time.time()):
        print(f"too large: {advice}")


def oversized_claims(workload: Workload, now: float) -> Iterator[str]:
    """Work that failed may have stopped before it needed its claim, and is not judged."""
    spec, parts = workload.spec, _latest_parts(workload)
    if not parts or workload.outcome == Workload.FAILED or spec.exclusive:
        return
    if not all(_is_enough(part.usage.sampled_seconds, part, now) for part in parts):
        return
    held, used = _held_by(parts), _combined([part.usage for part in parts])
    # A service is sized for its busiest moment, so its mean says nothing.
    if spec.kind != WorkloadSpec.SERVICE and all(_hardly_uses_gpus(part, now) for part in parts):
        peak, ways = used.peak_gpu_memory_bytes, ["fewer with --gpus"] * (held.gpus > 1)
        if not held.gpu_memory_bytes and 0 < peak <= _SHARED_GPU_BYTES:
            ways.append(f"a share with {_flag_for(_GPU_MEMORY, peak)}")
        if used.HasField("peak_gpu_memory_bytes") and not peak and used.mean_gpu_percent < 1:
            ways = ["none, by leaving out --gpus"]
        if ways:
            busy = formatting.percent(used.mean_gpu_percent)
            yield f"its GPUs were busy {busy} of the time; ask for {', or '.join(ways)}"
    for kind in _OVERSIZES:
        name, claim = f"peak_{kind.field}", getattr(held, kind.field)
        is_known = all(formatting.has_figure(part.usage, name) for part in parts)
        if is_known and claim >= 4 * kind.unit and getattr(used, name) <= _SMALL_SHARE * claim:
            share = math.ceil(100 * getattr(used, name) / claim)
            flag = _flag_for(kind, getattr(used, name))
            yield f"it used at most {share}% of its {kind.noun}; try {flag}"


def _latest_parts(workload: Workload) -> list[Part]:
    """The parts that have started, of each replica's latest attempt at the present revision."""
    attempts = sorted((*workload.ended, *workload.replicas), key=lambda each: each.placed_at)
    latest = {
        replica.index: replica
        for replica in attempts
        if replica.revision == workload.revision and replica.stop_cause != replica.SCALED_DOWN
    }
    return [part for replica in latest.values() for part in replica.parts if part.started_at]


def _held_by(parts: Sequence[Part]) -> _Held:
    claims = [part.claim for part in parts]
    return _Held(
        max(len(claim.gpus) for claim in claims),
        max((gpu.memory_bytes for claim in claims for gpu in claim.gpus), default=0),
        max(claim.cpu_milli for claim in claims),
        max(claim.memory_bytes for claim in claims),
    )


def _combined(summaries: Sequence[UsageSummary]) -> UsageSummary:
    """The mean of the means and the greatest of the peaks, over the parts that have each."""
    whole = UsageSummary()
    for name in (field.name for field in whole.DESCRIPTOR.fields if field.has_presence):
        if known := [getattr(s, name) for s in summaries if formatting.has_figure(s, name)]:
            value = max(known) if name.startswith("peak_") else sum(known) / len(known)
            setattr(whole, name, type(known[0])(value))
    return whole


def _coverage(parts: Sequence[Part]) -> str:
    times = [part.usage.sampled_seconds for part in parts if part.HasField("usage")]
    which = f", on {len(times):,} of {len(parts):,} parts" * (len(times) < len(parts))
    return f"measured for {format_duration(max(times))}{which}"


def _is_enough(measured_seconds: float, part: Part, now: float) -> bool:
    ran = (part.exit.at if part.state == Part.ENDED else now) - part.started_at
    return measured_seconds >= max(_LEAST_SECONDS, ran / 2)


def _hardly_uses_gpus(part: Part, now: float) -> bool:
    is_known = _is_enough(part.usage.gpu_sampled_seconds, part, now)
    return bool(part.claim.gpus) and is_known and part.usage.mean_gpu_percent < _LOW_GPU_PERCENT


def _flag_for(kind: _Oversize, peak: int) -> str:
    return f"{kind.flag} {max(1, math.ceil(_HEADROOM * peak / kind.unit))}{kind.suffix}"
