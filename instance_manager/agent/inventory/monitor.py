"""The node's inventory and readings, kept current."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any, Final

from instance_manager.agent import subprocesses
from instance_manager.agent.inventory import artifacts, gpu_health, host, xids
from instance_manager.agent.inventory.cuda_health import CudaHealth
from instance_manager.agent.inventory.gpu_health import GpuHistory
from instance_manager.agent.inventory.gpu_processes import (
    GpuOccupancy,
    TrackedAttempt,
    attribute_processes,
)
from instance_manager.agent.inventory.gpu_use import gpu_use_by_attempt
from instance_manager.agent.inventory.probe import HUNG, GpuProbe
from instance_manager.agent.inventory.readings import (
    GpuDevice,
    PhysicalGpu,
    ProbeReading,
    ProbeRequest,
)
from instance_manager.agent.isolation import devices
from instance_manager.agent.isolation.root import CannotIsolate
from instance_manager.agent.runtime import supervisor_protocol
from instance_manager.agent.runtime.exec_spec import takes_only_admins
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.runtime.usage_totals import GpuUse
from instance_manager.agent.settings import AgentSettings
from instance_manager.common import procfs
from instance_manager.common.capabilities import AGENT_CAPABILITIES, CONTAINERS
from instance_manager.common.fake_gpus import fake_gpus
from instance_manager.v1.node_pb2 import Gpu, GpuUsage, Inventory

_log: Final = logging.getLogger(__name__)
_ARTIFACT_SECONDS: Final = 60
# Looking for a missing driver starts an interpreter, so it is done only once in this many periods.
_NO_DRIVER_PERIODS: Final = 12
# Even the cards that were let go of are read this often, since losing one changes CUDA's indexes.
_FULL_READING_PERIODS: Final = 12
# The agent joins without its first reading or its artifacts rather than wait longer for them.
_FIRST_READING_SECONDS: Final = 10
_FIRST_ARTIFACTS_SECONDS: Final = 1


class InventoryMonitor:
    """Keeps the node's inventory and GPU usage current, and calls `on_change` when the inventory
    changes.

    It reads the GPUs through the probe, checks that CUDA works on them, scans for cached models,
    and notices attempts that use more GPU memory than they claimed.
    """

    def __init__(self, settings: AgentSettings, node_key: str, on_change: Callable[[], None]):
        # Replaced as a whole at each change, and never edited.
        self.inventory = Inventory(capabilities=[c for c in AGENT_CAPABILITIES if c != CONTAINERS])
        self.usage: list[GpuUsage] = []
        # By attempt id, at the last reading.
        self.gpu_use: dict[str, GpuUse] = {}
        self.cuda_indexes: dict[str, int] = {}
        self._settings = settings
        self._on_change = on_change
        self._probe = GpuProbe(settings.probe_deadline_seconds)
        self._cuda = CudaHealth(
            settings, lambda: self.cuda_indexes, lambda: self._set(gpus=self._gpus())
        )
        self._history_file = settings.data_dir / "gpus.json"
        self._history = gpu_health.after_boot(
            supervisor_protocol.load(self._history_file, GpuHistory), procfs.boot_id()
        )
        self._saved = _durable_fields(self._history)
        # Those that the last reading covered.
        self._devices: list[GpuDevice] = []
        self._quarantined: set[str] = set()
        # Why a GPU cannot be isolated, by UUID.
        self._obstacles: Mapping[str, str] = {}
        self._full_reading_due = 0.0
        self._occupancy = GpuOccupancy()
        self._read_now = asyncio.Event()
        self._reading_taken = asyncio.Event()
        # When the last reading that can be trusted was asked for.
        self.read_at = 0.0
        self._ram_bytes = settings.memory_bytes or host.memory_bytes()
        self._set(
            cpu_milli=settings.cpu_milli or host.cpu_milli(),
            memory_bytes=self._ram_bytes,
            named_resources=dict(settings.resources),
            labels=dict(settings.labels),
            address=settings.address,
            admins_only=takes_only_admins(settings),
            pool=settings.pool,
            isolation=settings.isolate,
        )
        if settings.fake_gpus:
            self._offer_fake_gpus(fake_gpus(settings.fake_gpus, f"{settings.node_name} {node_key}"))

    async def start(
        self,
        tasks: asyncio.TaskGroup,
        tracked_attempts: Callable[[], list[TrackedAttempt]],
        on_over_claim: Callable[[str, str], Awaitable[None]],
    ) -> None:
        """Start watching in the background, and return when the inventory is ready to send."""
        scanned, read = asyncio.Event(), asyncio.Event()
        tasks.create_task(self._watch_artifacts(scanned))
        if not self._settings.fake_gpus:
            tasks.create_task(self._watch_gpus(tracked_attempts, on_over_claim, read))
            await subprocesses.wait_at_most(_FIRST_READING_SECONDS, read)
            if not read.is_set():
                self._fail(HUNG)
            self.check_isolation()
            checked = self._cuda.next_round
            tasks.create_task(self._cuda.watch(lambda: [each["uuid"] for each in self._devices]))
            await subprocesses.wait_at_most(_FIRST_READING_SECONDS, checked)
        await subprocesses.wait_at_most(_FIRST_ARTIFACTS_SECONDS, scanned)

    async def close(self) -> None:
        await self._probe.close()

    @property
    def cards(self) -> list[PhysicalGpu]:
        """The machine's cards as they were last read, whether offered or not."""
        return list(self._history.cards.values())

    def indexes_for(self, uuids: Collection[str]) -> Mapping[str, int]:
        """The indexes that CUDA gives these GPUs in an attempt that has claimed them."""
        if "gpus" not in self._settings.isolate:
            return self.cuda_indexes
        if self._settings.fake_gpus:
            return {uuid: index for index, uuid in enumerate(uuids)}
        return gpu_health.indexes_among(self._history, uuids)

    def check_isolation(self) -> None:
        """Raise CannotIsolate if the driver has GPUs to offer, and none can be isolated."""
        reasons = [self._obstacles.get(device["uuid"], "") for device in self._devices]
        if reasons and all(reasons):
            cause = f"no GPU has a device node of its own to filter ({reasons[0]})"
            raise CannotIsolate(["gpus"], cause, "leave gpus out of --isolate on this machine")

    def set_trouble(self, reason: str) -> None:
        self._set(trouble=reason)

    def set_container_runtime(self, runtime: str) -> None:
        """`runtime` is its name and version, or "" if none works."""
        # The scheduler compares paths as users write them, which may be either way.
        paths = self._settings.allowed_mounts if runtime else ()
        allowed = {form(path) for path in paths for form in (os.path.abspath, os.path.realpath)}
        self._set(
            container_runtime=runtime,
            allowed_mounts=sorted(allowed),
            capabilities=[c for c in AGENT_CAPABILITIES if runtime or c != CONTAINERS],
        )

    def set_image_keys(self, keys: list[str]) -> None:
        self._set(image_keys=keys)

    def set_quarantined(self, uuids: Collection[str]) -> None:
        """Only the server knows which faults an operator has cleared."""
        if self._quarantined != set(uuids):
            self._quarantined = set(uuids)
            self.read_soon()

    async def cuda_setup_fault(self, uuids: Collection[str]) -> str:
        """Check CUDA afresh, and close the GPUs that fail. Return why it fails on one of these, if
        no job can have caused that, or else ""."""
        if self._settings.fake_gpus:
            return ""
        await self._cuda.check_soon()
        faults = filter(None, map(self._cuda.faults.get, uuids))
        return next((fault.reason for fault in faults if fault.is_setup), "")

    async def detect_address(self, server: str) -> None:
        """Use the local address on the route to this server, unless the operator gave one."""
        if not self._settings.address:
            address = await asyncio.to_thread(host.address_facing, server)
            self._set(address=address or self.inventory.address)

    async def scan_artifacts(self) -> None:
        folders = (artifacts.hub_cache(), *self._settings.artifact_dirs)
        self._set(artifacts=await asyncio.to_thread(artifacts.find_artifacts, folders))

    async def read_gpus(
        self, tracked_attempts: Callable[[], list[TrackedAttempt]], *, save: bool
    ) -> ProbeReading:
        """Take one reading into the inventory."""
        asked_at, earlier_attempts = time.monotonic(), tracked_attempts()
        is_full = asked_at >= self._full_reading_due
        request = ProbeRequest() if is_full else self._request(earlier_attempts)
        reading = await self._probe.read(request)
        if "error" in reading:
            self._fail(reading)
            return reading
        self._history = gpu_health.update(self._history, reading, self._settings)
        _log_xids(reading, self._settings)
        if not reading["skipped"]:
            period = _FULL_READING_PERIODS * self._settings.probe_seconds
            self._full_reading_due = time.monotonic() + period
        if request != self._request(earlier_attempts):
            self.read_soon()
        if save:
            await self._save_history()  # Save a fault before reporting it, so its id lasts.
        if "gpus" in self._settings.isolate:
            self._obstacles = await asyncio.to_thread(devices.obstacles, self.cards)
        self.cuda_indexes = gpu_health.cuda_indexes(self._history, reading["count"])
        offered = gpu_health.offered(self._history, self._settings, self._ram_bytes)
        read = {card["uuid"] for card in reading["cards"]}
        self._devices = [device for gpu, device in offered if (gpu.mig_parent or gpu.uuid) in read]
        # The reading may show processes of attempts that began or ended while it was taken.
        everyone = {
            each.record.attempt_id: each for each in (*earlier_attempts, *tracked_attempts())
        }
        self._occupancy = await asyncio.to_thread(
            attribute_processes,
            self._devices,
            everyone.values(),
            self._settings.ignore_processes,
            self._occupancy.foreign,
            asked_at,
            self._cuda.pids,
        )
        self.usage = [_usage(device) for device in self._devices]
        records = (each.record for each in earlier_attempts)
        self.gpu_use = gpu_use_by_attempt(records, self._devices, self._occupancy)
        why_none = "every GPU is left out" if self._history.cards else "the driver lists no GPUs"
        self._set(gpus=self._gpus(), probe_error="", no_gpu_reason="" if offered else why_none)
        self.read_at = asked_at
        self._reading_taken.set()
        self._reading_taken = asyncio.Event()
        return reading

    def read_soon(self) -> None:
        self._read_now.set()

    def pids_on(self, uuids: Collection[str]) -> list[int]:
        wanted = (device for device in self._devices if device["uuid"] in uuids)
        return [pid for device in wanted for pid, _ in device["processes"] or ()]

    async def lease_processes(self, lease: AttemptRecord) -> AsyncIterator[list[int]]:
        """Yield, at each reading from now on, the PIDs that have appeared on the lease's GPUs."""
        if self._settings.fake_gpus or not lease.gpus:
            yield []
        since = time.monotonic()
        self.read_soon()
        while True:
            await self._reading_taken.wait()
            if self.read_at >= since:
                yield sorted(set(self._occupancy.leased.get(lease.attempt_id, ())))

    def _request(self, attempts: list[TrackedAttempt]) -> ProbeRequest:
        claimed = {uuid for each in attempts for uuid in each.record.gpus}
        return gpu_health.next_request(self._history, self._settings, self._quarantined, claimed)

    def _offer_fake_gpus(self, gpus: list[Gpu]) -> None:
        self.cuda_indexes = {gpu.uuid: gpu.index for gpu in gpus}
        left_out = set(self._settings.exclude_gpus)
        gpus = [gpu for gpu in gpus if not left_out & {gpu.uuid, str(gpu.index)}]
        for gpu in gpus:
            gpu.memory_bytes = max(0, gpu.memory_bytes - self._settings.gpu_reserve_bytes)
        self._set(gpus=gpus, no_gpu_reason="" if gpus else "the agent was told to offer no GPUs")

    def _gpus(self) -> list[Gpu]:
        gpus = [
            gpu for gpu, _ in gpu_health.offered(self._history, self._settings, self._ram_bytes)
        ]
        for gpu in gpus:
            if obstacle := self._obstacles.get(gpu.uuid):
                gpu.unavailable = gpu.unavailable or f"it cannot be isolated: {obstacle}"
            if fault := self._cuda.faults.get(gpu.uuid):
                gpu.unavailable = gpu.unavailable or fault.reason
            if foreign := self._occupancy.foreign.get(gpu.uuid):
                gpu.MergeFrom(Gpu(foreign_pids=foreign.pids, foreign_bytes=foreign.memory_bytes))
        return gpus

    def _fail(self, reading: ProbeReading) -> None:
        self.usage, self.gpu_use = [], {}
        if reading.get("no_driver") and not self._history.cards:
            self._set(no_gpu_reason=reading["error"], probe_error="")
            return
        if reading["error"] != self.inventory.probe_error:
            _log.warning("%s; the GPUs take no new work until it recovers", reading["error"])
        gpus = self._gpus()
        why_none = "" if gpus else reading["error"]
        self._set(gpus=gpus, probe_error=reading["error"], no_gpu_reason=why_none)

    def _set(self, **fields: Any) -> None:
        kept = {field.name: value for field, value in self.inventory.ListFields()}
        inventory = Inventory(**kept | fields)
        if inventory != self.inventory:
            self.inventory = inventory
            self._on_change()

    async def _watch_gpus(
        self,
        tracked_attempts: Callable[[], list[TrackedAttempt]],
        on_over_claim: Callable[[str, str], Awaitable[None]],
        read: asyncio.Event,
    ) -> None:
        while True:
            self._read_now.clear()
            try:
                reading = await self.read_gpus(tracked_attempts, save=True)
            except OSError as error:
                reading = ProbeReading(error=f"cannot tell who uses the GPUs: {error.strerror}")
                self._fail(reading)
            read.set()
            for attempt_id, reason in self._occupancy.over_claims.items():
                await on_over_claim(attempt_id, reason)
            periods = _NO_DRIVER_PERIODS if reading.get("no_driver") else 1
            await subprocesses.wait_at_most(self._settings.probe_seconds * periods, self._read_now)

    async def _save_history(self) -> None:
        if (durable := _durable_fields(self._history)) != self._saved:
            with contextlib.suppress(OSError):  # The next reading tries again.
                await asyncio.to_thread(supervisor_protocol.save, self._history_file, self._history)
                self._saved = durable

    async def _watch_artifacts(self, scanned: asyncio.Event) -> None:
        while True:
            with contextlib.suppress(OSError):  # The last list stands.
                await self.scan_artifacts()
            scanned.set()
            await asyncio.sleep(_ARTIFACT_SECONDS)


def _durable_fields(history: GpuHistory) -> object:
    """Return the parts of the history whose change calls for a write to disk. Usage figures change
    at every reading, and are left out."""
    shapes = [
        (card["uncorrected_errors"], card["remap_trouble"], [d["uuid"] for d in card["devices"]])
        for card in history.cards.values()
    ]
    return shapes, history.lost, history.faults


def _log_xids(reading: ProbeReading, settings: AgentSettings) -> None:
    for card in reading["cards"]:
        for xid in sorted(set(card["xids"])):
            verdict = "a fault" if xids.is_fault(xid, settings) else "no cause for a quarantine"
            _log.warning("the driver raised Xid %d on %s, which is %s", xid, card["uuid"], verdict)


def _usage(device: GpuDevice) -> GpuUsage:
    return GpuUsage(uuid=device["uuid"], **device["usage"])
