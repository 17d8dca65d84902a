"""One attempt's samples, turned into what heartbeats say of it."""

from collections import deque
from statistics import fmean
from typing import Final, NamedTuple

from instance_manager.agent.runtime.usage_totals import GpuUse, UsageTotals
from instance_manager.agent.sampling.host_use import HostUse
from instance_manager.v1.readings_pb2 import AttemptReadings, Reading

# While no server answers, only this many of the newest samples wait for the next heartbeat.
_MOST_UNSENT: Final = 24


class _Figures(NamedTuple):
    gpu_percent: float | None
    gpu_memory_bytes: int | None
    cpu_milli: int | None
    memory_bytes: int | None


class SampleSeries:
    """Adds an attempt's samples to its totals, and averages those since the last heartbeat."""

    def __init__(self, attempt_id: str, totals: UsageTotals) -> None:
        self.totals = totals
        self._attempt_id = attempt_id
        self._unsent: deque[_Figures] = deque(maxlen=_MOST_UNSENT)
        self._at = 0.0
        self._has_counter = not totals.seconds
        self._readings: AttemptReadings | None = None

    def add(self, at: float, age: float, seconds: float, host: HostUse, gpus: GpuUse) -> None:
        """`seconds` is the time since the last sample, or 0 if that time went unobserved."""
        totals, cpu_milli = self.totals, None
        if host.cpu_seconds is not None:
            used = host.cpu_seconds - totals.cpu_counter
            if seconds and self._has_counter and used >= 0:
                cpu_milli = round(1000 * used / seconds)
            totals = totals.with_cpu(host.cpu_seconds, age, cpu_milli)
        self._has_counter = host.cpu_seconds is not None
        self.totals = totals.with_memory(host.memory_bytes).with_gpus(gpus, seconds)
        self._unsent.append(
            _Figures(gpus.mean_percent, gpus.memory_bytes, cpu_milli, host.memory_bytes)
        )
        self._at = at

    def take_readings(self) -> AttemptReadings | None:
        """With no new sample since the last call, the answer is the same again."""
        if self._unsent:
            gpu_percent, *amounts = map(_mean, zip(*self._unsent, strict=True))
            gpu_memory, cpu_milli, memory = (n if n is None else round(n) for n in amounts)
            self._unsent.clear()
            self._readings = AttemptReadings(
                attempt_id=self._attempt_id,
                latest=Reading(
                    at=self._at,
                    gpu_percent=gpu_percent,
                    gpu_memory_bytes=gpu_memory,
                    cpu_milli=cpu_milli,
                    memory_bytes=memory,
                ),
                summary=self.totals.summary(),
                gpu_idle_seconds=self.totals.gpu_idle_seconds,
            )
        return self._readings


def _mean(values: tuple[float | None, ...]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
