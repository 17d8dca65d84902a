"""Noticing that CUDA has stopped working, which NVML does not show."""

import asyncio
import logging
import re
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent import subprocesses
from instance_manager.agent.runtime import exec_spec
from instance_manager.agent.settings import AgentSettings

_log: Final = logging.getLogger(__name__)
# The time between checks, in periods of the GPU probe.
_PASSING_PERIODS: Final = 60
_FAILING_PERIODS: Final = 2
_LEAST_PERIODS: Final = 0.2


class CudaFault(NamedTuple):
    """Why no process can use CUDA on a GPU."""

    reason: str
    # No job can cause it. A job can cause the others, by crashing the driver, and it would close
    # node after node if it were then run again for free.
    is_setup: bool


# The CUresult codes that close a GPU. The others do not, since a healthy GPU gives some of them
# when jobs hold it: 2 (out of memory), 46 (exclusive mode) and 805 to 809 (MPS).
_FAULTS: Final = {
    3: CudaFault("the driver did not initialize", False),
    100: CudaFault("it finds no device", False),
    101: CudaFault("the device is not valid", False),
    802: CudaFault("the system is not ready; is Fabric Manager running?", True),
    803: CudaFault("its library does not match the loaded driver", True),
    804: CudaFault("its library needs forward compatibility, which this GPU lacks", True),
    999: CudaFault("the driver has an unknown error", False),
}
_LIBRARY_GONE: Final = CudaFault("CUDA fails: libcuda.so.1 can no longer be loaded", True)


async def start_cuda_check(
    uuids: Collection[str], indexes: Mapping[str, int], group: Path | None = None
) -> Process:
    """Start cuda_check.py as a job with these GPUs would be started."""
    variables = exec_spec.gpu_variables(uuids, indexes if exec_spec.need_indexes(uuids) else {})
    return await subprocesses.start_module(
        "cuda_check", variables, group=group, stdout=PIPE, stderr=DEVNULL
    )


async def answer_of(check: Process, deadline_seconds: float) -> str | None:
    """Return what the check printed, or None if it was killed for missing the deadline."""
    try:
        async with asyncio.timeout(deadline_seconds):
            return (await check.communicate())[0].decode(errors="replace").strip()
    except TimeoutError:
        return None
    finally:
        if check.returncode is None:
            await subprocesses.end(check)


class CudaHealth:
    """Runs the doctor's CUDA check from time to time, and keeps the GPUs that fail it in `faults`.

    The check creates no CUDA context, so it takes no GPU memory and works beside running jobs.
    """

    def __init__(
        self,
        settings: AgentSettings,
        indexes: Callable[[], Mapping[str, int]],
        on_change: Callable[[], None],
    ) -> None:
        # By GPU UUID.
        self.faults: dict[str, CudaFault] = {}
        self._settings = settings
        self._indexes = indexes
        self._on_change = on_change
        self._has_passed = False
        self._checks: list[Process] = []
        self._wanted = asyncio.Event()
        # Set at the end of the next round that begins.
        self.next_round = asyncio.Event()

    @property
    def pids(self) -> set[int]:
        """The processes of the latest round, which must not be taken for foreign use."""
        return {check.pid for check in self._checks}

    async def check_soon(self) -> None:
        """Return when a round that began after this call has ended. Callers share the rounds."""
        self._wanted.set()
        await self.next_round.wait()

    async def watch(self, uuids: Callable[[], list[str]]) -> None:
        """Check the GPUs that `uuids` lists, now and until cancelled."""
        period = self._settings.probe_seconds
        while True:
            self._wanted.clear()
            ended, self.next_round = self.next_round, asyncio.Event()
            await self._run_round(uuids())
            ended.set()
            await asyncio.sleep(_LEAST_PERIODS * period)
            periods = _FAILING_PERIODS if self.faults else _PASSING_PERIODS
            await subprocesses.wait_at_most(periods * period, self._wanted)

    async def _run_round(self, uuids: list[str]) -> None:
        # If a check is stuck in the driver, another would only join it.
        if not uuids or any(check.returncode is None for check in self._checks):
            return
        self._checks = []
        found = [await self._check(uuids)] * len(uuids)
        # One bad card can fail a process that sees them all, so each is then checked alone.
        if len(uuids) > 1 and any(fault and not fault.is_setup for fault in found):
            found = await asyncio.gather(*(self._check([uuid]) for uuid in uuids))
        faults = {uuid: fault for uuid, fault in zip(uuids, found, strict=True) if fault}
        if faults != self.faults:
            for fault in set(faults.values()) - set(self.faults.values()):
                _log.warning("%s; the GPUs take no new work until it recovers", fault.reason)
            self.faults = faults
            self._on_change()

    async def _check(self, uuids: list[str]) -> CudaFault | None:
        """A check that cannot start, crashes or hangs proves nothing, so the last result stands."""
        try:
            self._checks.append(check := await start_cuda_check(uuids, self._indexes()))
        except OSError:
            return self.faults.get(uuids[0])
        answer = await answer_of(check, self._settings.probe_deadline_seconds)
        if check.returncode == 0:
            self._has_passed = True
            return None
        if not answer:
            return self.faults.get(uuids[0])
        if error := re.search(r"CUDA error (\d+)", answer):
            fault = _FAULTS.get(int(error[1]))
            return fault and fault._replace(reason=f"CUDA fails (error {error[1]}): {fault.reason}")
        # Where the agent has never found the library, jobs may still bring their own.
        return _LIBRARY_GONE if self._has_passed and "No such file" in answer else None
