"""What an attempt has used so far, and the summary that the server gets of it. None is unknown."""

from typing import Final, NamedTuple, TypeVar

from instance_manager.agent.runtime.supervisor_protocol import ExitRecord, StartRecord
from instance_manager.v1.readings_pb2 import UsageSummary

# A GPU is idle below this. Monitoring tools and a display alone can keep one at 1%.
IDLE_PERCENT: Final = 2

_Number = TypeVar("_Number", int, float)


class GpuUse(NamedTuple):
    """What one attempt was using of its GPUs at a reading of the driver."""

    mean_percent: float | None = None
    busiest_percent: float | None = None
    # The most on any one of them.
    memory_bytes: int | None = None


class UsageTotals(NamedTuple):
    """The sums and peaks of an attempt's samples.

    The field names are stored on disk. A new field needs a default.
    """

    # The CPU time that it used in its first `seconds`, and the kernel's count at that moment. The
    # count falls when a process exits that nothing waits for.
    seconds: float = 0
    cpu_seconds: float = 0
    cpu_counter: float = 0
    peak_cpu_milli: int | None = None
    peak_memory_bytes: int | None = None
    # The time for which its GPUs' use was known, and that use summed over the time.
    gpu_seconds: float = 0
    gpu_percent_seconds: float = 0
    peak_gpu_memory_bytes: int | None = None
    gpu_idle_seconds: float = 0

    def with_cpu(self, counter: float, age: float, cpu_milli: int | None) -> "UsageTotals":
        return self._replace(
            seconds=age,
            cpu_seconds=self.cpu_seconds + max(0, counter - self.cpu_counter),
            cpu_counter=counter,
            peak_cpu_milli=_peak(self.peak_cpu_milli, cpu_milli),
        )

    def with_memory(self, memory_bytes: int | None) -> "UsageTotals":
        return self._replace(peak_memory_bytes=_peak(self.peak_memory_bytes, memory_bytes))

    def with_gpus(self, use: GpuUse, seconds: float) -> "UsageTotals":
        """`seconds` is the time that the reading stands for."""
        known_seconds = 0 if use.mean_percent is None else seconds
        is_idle = use.busiest_percent is not None and use.busiest_percent < IDLE_PERCENT
        return self._replace(
            gpu_seconds=self.gpu_seconds + known_seconds,
            gpu_percent_seconds=self.gpu_percent_seconds + (use.mean_percent or 0) * known_seconds,
            peak_gpu_memory_bytes=_peak(self.peak_gpu_memory_bytes, use.memory_bytes),
            gpu_idle_seconds=self.gpu_idle_seconds + seconds if is_idle else 0,
        )

    def with_exit(self, start: StartRecord, end: ExitRecord) -> "UsageTotals":
        """Add what the supervisor counted, which covers the time that no sample did."""
        if end.cpu_seconds is None:
            return self
        return self.with_memory(end.peak_memory_bytes)._replace(
            seconds=max(self.seconds, end.at - start.at),
            cpu_seconds=max(self.cpu_seconds, end.cpu_seconds),
        )

    def summary(self) -> UsageSummary:
        mean_cpu = round(1000 * self.cpu_seconds / self.seconds) if self.seconds > 0 else None
        mean_gpu = self.gpu_percent_seconds / self.gpu_seconds if self.gpu_seconds else None
        return UsageSummary(
            sampled_seconds=max(self.seconds, self.gpu_seconds),
            gpu_sampled_seconds=self.gpu_seconds,
            # Rounding errors could take it past 100.
            mean_gpu_percent=mean_gpu and round(mean_gpu, 2),
            peak_gpu_memory_bytes=self.peak_gpu_memory_bytes,
            mean_cpu_milli=mean_cpu,
            peak_cpu_milli=_peak(self.peak_cpu_milli, mean_cpu),
            peak_memory_bytes=self.peak_memory_bytes,
        )


def _peak(one: _Number | None, other: _Number | None) -> _Number | None:
    return other if one is None else one if other is None else max(one, other)
