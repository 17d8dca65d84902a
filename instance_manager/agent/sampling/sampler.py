"""Sampling what the node's attempts use, for heartbeats and for each one's summary."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

from instance_manager.agent import subprocesses
from instance_manager.agent.inventory.gpu_processes import TrackedAttempt
from instance_manager.agent.inventory.monitor import InventoryMonitor
from instance_manager.agent.runtime import supervisor_protocol
from instance_manager.agent.runtime.supervisor_protocol import StartRecord
from instance_manager.agent.runtime.usage_totals import GpuUse, UsageTotals
from instance_manager.agent.sampling.host_use import AttemptProcesses, HostMeter, HostUse
from instance_manager.agent.sampling.series import SampleSeries
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.procfs import ProcessId
from instance_manager.v1.readings_pb2 import AttemptReadings

_log: Final = logging.getLogger(__name__)
# A card's figure covers up to a second, so at first it may be that of the attempt before. The
# kernel's count of CPU time is also too coarse for less.
_LEAST_AGE_SECONDS: Final = 1.0
# A sample or a reading of the driver stands for at most two periods and this much more.
_LATENESS_SECONDS: Final = 2.0
_SAVE_PERIODS: Final = 12
_FIRST_SAMPLE_SECONDS: Final = 1

_Tracked = Callable[[], list[TrackedAttempt]]


class _SavedUsage(NamedTuple):
    # The fields of each unfinished attempt's UsageTotals, by its id.
    attempts: dict[str, dict[str, Any]]


class _Started(NamedTuple):
    at: float
    # None for a lease.
    processes: AttemptProcesses | None


class UsageSampler:
    """Samples every running attempt once a period, off the event loop.

    No error of its own reaches an attempt: the figures are then unknown.
    """

    def __init__(self, settings: AgentSettings, monitor: InventoryMonitor) -> None:
        self._monitor = monitor
        self._period = settings.probe_seconds
        self._least_age = min(_LEAST_AGE_SECONDS, self._period)
        self._longest_gap = 2 * self._period + _LATENESS_SECONDS
        self._file = settings.data_dir / "usage.json"
        self._saved = _SavedUsage({})
        self._meter = HostMeter()
        self._started: dict[str, _Started] = {}
        self._series: dict[str, SampleSeries] = {}
        # On the monotonic clock: the last round, and those that it sampled.
        self._sampled_at = -math.inf
        self._sampled: set[str] = set()
        self._last_error = ""

    def load(self) -> None:
        """Take over the totals of the agent's last run. This blocks."""
        # A damaged file costs only the figures.
        with contextlib.suppress(OSError, TypeError, ValueError, AttributeError, OverflowError):
            self._saved = supervisor_protocol.load(self._file, _SavedUsage) or self._saved
            for key, fields in self._saved.attempts.items():
                totals = UsageTotals(**{n: fields[n] for n in UsageTotals._fields if n in fields})
                totals.summary()
                self._series[key] = SampleSeries(key, totals)

    async def start(self, tasks: asyncio.TaskGroup, tracked_attempts: _Tracked) -> None:
        """Wait for the first round, so that no heartbeat leaves out an adopted attempt."""
        sampled = asyncio.Event()
        tasks.create_task(self._watch(tracked_attempts, sampled))
        await subprocesses.wait_at_most(_FIRST_SAMPLE_SECONDS, sampled)

    async def save(self) -> None:
        wanted = _SavedUsage({key: each.totals._asdict() for key, each in self._series.items()})
        if wanted != self._saved:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(supervisor_protocol.save, self._file, wanted)
                self._saved = wanted

    def totals(self, attempt_id: str) -> UsageTotals | None:
        return series.totals if (series := self._series.get(attempt_id)) else None

    def take_readings(self, is_unfinished: Callable[[str], object]) -> list[AttemptReadings]:
        """What a heartbeat says: the mean of each attempt's samples since the last call."""
        if time.monotonic() - self._sampled_at > self._longest_gap:
            return []
        taken = (each.take_readings() for key, each in self._series.items() if is_unfinished(key))
        return [readings for readings in taken if readings is not None]

    async def sample(self, attempts: list[TrackedAttempt]) -> None:
        """Take one sample of each of these that has run for long enough, and forget all others."""
        ids = {each.record.attempt_id for each in attempts}
        self._series = {key: series for key, series in self._series.items() if key in ids}
        uses = await asyncio.to_thread(self._measure, attempts) if attempts else {}
        now, monotonic = time.time(), time.monotonic()
        gpus_age = monotonic - self._monitor.read_at
        gpu_uses = self._monitor.gpu_use if gpus_age <= self._longest_gap else {}
        for key, host in uses.items():
            age = now - self._started[key].at
            seconds = monotonic - self._sampled_at if key in self._sampled else age
            if key not in self._series:
                self._series[key] = SampleSeries(key, UsageTotals())
            elif key not in self._sampled:
                seconds = 0  # Its totals already cover some of its age.
            gpus = gpu_uses.get(key, GpuUse()) if age - gpus_age >= self._least_age else GpuUse()
            is_observed = 0 < seconds <= self._longest_gap
            self._series[key].add(now, age, seconds if is_observed else 0, host, gpus)
        self._sampled_at, self._sampled = monotonic, set(uses)

    def _measure(self, attempts: list[TrackedAttempt]) -> Mapping[str, HostUse]:
        self._started = {
            key: started
            for each in attempts
            if (started := self._started.get(key := each.record.attempt_id) or _start_of(each))
        }
        # One that has been sampled stays due, even if the clock is set back.
        latest = time.time() - self._least_age
        due = {k: s for k, s in self._started.items() if s.at <= latest or k in self._sampled}
        uses = self._meter.measure({key: s.processes for key, s in due.items() if s.processes})
        return {key: uses.get(key, HostUse()) for key in due}

    async def _watch(self, tracked_attempts: _Tracked, sampled: asyncio.Event) -> None:
        rounds = 0
        while True:
            try:
                await self.sample(tracked_attempts())
            except Exception as error:
                if repr(error) != self._last_error:
                    self._last_error = repr(error)
                    _log.warning("cannot measure what attempts use: %r", error)
            sampled.set()
            if (rounds := rounds + 1) % _SAVE_PERIODS == 0:
                await self.save()
            await asyncio.sleep(self._period)


def _start_of(attempt: TrackedAttempt) -> _Started | None:
    record = attempt.record
    if record.is_lease:
        return _Started(record.created_at, None)
    try:
        start = supervisor_protocol.load(attempt.start_file, StartRecord)
    except OSError:
        return None
    group = Path(record.group) if record.group else None
    return start and _Started(start.at, AttemptProcesses(ProcessId(*start.supervisor), group))
