"""One part's readings over time, packed into bytes and thinned as they age."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from instance_manager.v1.readings_pb2 import Reading


class Point(NamedTuple):
    """A reading, or several that were merged. NaN stands for what was not measured."""

    at: float
    gpu_percent: float = math.nan
    gpu_memory_bytes: float = math.nan
    cpu_milli: float = math.nan
    memory_bytes: float = math.nan
    # How many readings it stands for.
    weight: int = 1


MEASURES: Final = Point._fields[1:5]
_PACKED: Final = struct.Struct("<dffffI")


def point_of(reading: Reading, at: float) -> Point:
    known = reading.HasField
    values = [getattr(reading, name) if known(name) else math.nan for name in MEASURES]  # type: ignore[arg-type]
    return Point(at, *values)  # type: ignore[arg-type]


def reading_of(point: Point) -> Reading:
    reading = Reading(at=point.at)
    for name, value in zip(MEASURES, point[1:5], strict=True):
        if not math.isnan(value):
            setattr(reading, name, value if name == "gpu_percent" else round(value))
    return reading


class Series:
    """Points that cover the whole time since the first, however long that is.

    When it is full, the newest quarter stays as it is, and the rest are merged into equal spans of
    time. A merged point has the mean use of GPUs and CPUs, and the peaks of memory.
    """

    __slots__ = ("_packed",)

    def __init__(self) -> None:
        self._packed = b""

    def __iter__(self) -> Iterator[Point]:
        return map(Point._make, _PACKED.iter_unpack(self._packed))

    def add(self, point: Point, most: int) -> None:
        packed = self._packed + _PACKED.pack(*point)
        if len(packed) > most * _PACKED.size:
            split = len(packed) - most // 4 * _PACKED.size
            older = _thinned(list(_PACKED.iter_unpack(packed[:split])), most // 2)
            packed = b"".join(_PACKED.pack(*each) for each in older) + packed[split:]
        self._packed = packed


def _thinned(points: Sequence[Sequence[float]], most: int) -> Iterator[Sequence[float]]:
    # With a power of two, the spans of one thinning lie wholly within those of the next.
    first, last = points[0][0], points[-1][0]
    span = 2 ** math.ceil(math.log2(max(1, (last - first) / (most - 1))))
    for _, group in itertools.groupby(points, lambda point: point[0] // span):
        same = list(group)
        yield _merged(same) if len(same) > 1 else same[0]


def _merged(points: Sequence[Sequence[float]]) -> Sequence[float]:
    times, gpu, gpu_memory, cpu, memory, weights = zip(*points, strict=True)
    means = _mean(gpu, weights), _mean(cpu, weights)
    return times[-1], means[0], _peak(gpu_memory), means[1], _peak(memory), sum(weights)


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    total = count = 0.0
    for value, weight in zip(values, weights, strict=True):
        if not math.isnan(value):
            total, count = total + value * weight, count + weight
    return total / count if count else math.nan


def _peak(values: Sequence[float]) -> float:
    return max(itertools.filterfalse(math.isnan, values), default=math.nan)
