"""The probe: a program that answers each line of input with a reading of the NVIDIA driver.

Driver calls can hang for good or crash, which is why they are made here and not in the agent.
"""

import contextlib
import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import fmean
from typing import Any, Final

import pynvml

from instance_manager.agent.inventory.readings import (
    GpuDevice,
    PhysicalGpu,
    ProbeReading,
    ProbeRequest,
    XidEvent,
)

_NO_DRIVER: Final = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed (no libnvidia-ml.so.1)",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}
_PCIE_LINKS: Final = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "PCIE_SWITCH",
    pynvml.NVML_TOPOLOGY_SINGLE: "PCIE_SWITCH",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "PCIE_SWITCH",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "NUMA_NODE",
    pynvml.NVML_TOPOLOGY_NODE: "NUMA_NODE",
    pynvml.NVML_TOPOLOGY_SYSTEM: "SYSTEM",
}
# NVML has no flag for these. They are known by name, and by reporting no memory of their own.
_UNIFIED_MODELS: Final = re.compile(r"\b(GB10|Orin|Thor|Tegra)\b", re.IGNORECASE)
_COMPUTE_MODES: Final[dict[int, Any]] = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD: "exclusive",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}
_MOST_EVENTS: Final = 1000
# How far back a process's use of a GPU is averaged.
_PROCESS_SECONDS: Final = 5
# An event's GPU instance or compute instance, when it blames none.
_NO_INSTANCE: Final = 0xFFFFFFFF


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call NVML for one field, and return None if it cannot be read. A lost GPU still raises, since
    nothing else that was read of it can be trusted."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
    except UnicodeDecodeError:
        pass
    return None


def _processes(handle: Any) -> list[tuple[int, int | None]] | None:
    compute = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if compute is None:
        return None
    graphics = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    # A process that does both is listed twice, each time with all of its memory.
    return list({each.pid: each.usedGpuMemory for each in (*graphics, *compute)}.items())


def _process_percents(handle: Any) -> list[tuple[int, float]]:
    since = int((time.time() - _PROCESS_SECONDS) * 1e6)
    # The driver lists only busy processes, and answers with an error if there are none.
    samples = _ask(pynvml.nvmlDeviceGetProcessUtilization, handle, since) or ()
    by_pid = defaultdict(list)
    for sample in samples:
        if sample.pid and sample.smUtil <= 100:  # Some drivers pad the list with rubbish.
            by_pid[sample.pid].append(sample.smUtil)
    return [(pid, fmean(percents)) for pid, percents in by_pid.items()]


def _device(handle: Any, uuid: str, is_slice: bool = False) -> GpuDevice:
    model = _ask(pynvml.nvmlDeviceGetName, handle)
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, handle)
    usage = {
        "utilization_percent": rates and rates.gpu,
        "temperature_celsius": _ask(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        "power_watts": milliwatts and milliwatts / 1000,
        "memory_used_bytes": memory and memory.used,
    }
    has_memory = memory and 0 < memory.total < 2**60
    processes = _processes(handle)
    return GpuDevice(
        uuid=uuid,
        model=model,
        memory_bytes=memory.total - getattr(memory, "reserved", 0) if has_memory else None,
        unified_memory=not has_memory and bool(_UNIFIED_MODELS.search(model or "")),
        processes=processes,
        # NVML does not give these in MIG mode.
        process_percents=_process_percents(handle) if processes and not is_slice else [],
        usage={name: value for name, value in usage.items() if value is not None and value < 2**60},
        gpu_instance=_ask(pynvml.nvmlDeviceGetGpuInstanceId, handle) if is_slice else None,
        compute_instance=_ask(pynvml.nvmlDeviceGetComputeInstanceId, handle) if is_slice else None,
    )


def _devices(handle: Any, uuid: str) -> list[GpuDevice]:
    mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [_device(handle, uuid)]
    positions = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    slices = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, at) for at in positions)
    return [
        _device(each, slice_uuid, is_slice=True)
        for each in slices
        if each and (slice_uuid := _ask(pynvml.nvmlDeviceGetUUID, each))
    ]


def _remap_trouble(handle: Any) -> str | None:
    if (rows := _ask(pynvml.nvmlDeviceGetRemappedRows, handle)) is None:
        return None
    _, _, pending, failed = rows
    if failed:
        return "a row of its memory failed to remap"
    return "a row of its memory waits for a reset to remap" if pending else ""


def _link(one: Any, other: Any) -> str:
    try:
        # Asked of the pair, because behind an NVSwitch a link's far end is the switch.
        status = _ask(pynvml.nvmlDeviceGetP2PStatus, one, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if status == pynvml.NVML_P2P_STATUS_OK:
            return "NVLINK"
        level = _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)
    except pynvml.NVMLError:
        level = None
    return _PCIE_LINKS.get(level, "LINK_UNKNOWN")


class _Nvml:
    """One session of NVML, which holds open every card but the skipped ones until it is closed."""

    def __init__(self, skipped: Collection[int]) -> None:
        # A plain start opens every card. With this flag, each is opened when its handle is taken.
        pynvml.nvmlInitWithFlags(pynvml.NVML_INIT_FLAG_NO_ATTACH if skipped else 0)
        self.skipped = skipped
        self._events = _ask(pynvml.nvmlEventSetCreate)
        self._handles: dict[str, Any] = {}
        self._links: dict[str, dict[str, str]] = defaultdict(dict)

    def read(self) -> ProbeReading:
        count = pynvml.nvmlDeviceGetCount()
        cards, errors = [], []
        for index in sorted(set(range(count)).difference(self.skipped)):
            try:
                cards.append(self._card(index))
            except pynvml.NVMLError as error:
                errors.append(error)
        # When nothing answers, the driver is the likelier culprit.
        if errors and not cards and errors[0].value != pynvml.NVML_ERROR_GPU_IS_LOST:
            raise errors[0]
        return ProbeReading(cards=cards, count=count, skipped=list(self.skipped))

    def close(self) -> None:
        if self._events:
            _ask(pynvml.nvmlEventSetFree, self._events)
        pynvml.nvmlShutdown()

    def _card(self, index: int) -> PhysicalGpu:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = _uuid(handle)
        if uuid not in self._handles:
            self._register(uuid, handle)
        pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
        errors = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        return PhysicalGpu(
            uuid=uuid,
            index=index,
            minor=_ask(pynvml.nvmlDeviceGetMinorNumber, handle),
            pci_address=pci and f"{pci.domain:08x}:{pci.bus:02x}:{pci.device:02x}",
            devices=_devices(handle, uuid),
            links=self._links[uuid],
            uncorrected_errors=_ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *errors),
            remap_trouble=_remap_trouble(handle),
            compute_mode=_COMPUTE_MODES.get(_ask(pynvml.nvmlDeviceGetComputeMode, handle)),
            xid_events=[],
            xids=[],
        )

    def _register(self, uuid: str, handle: Any) -> None:
        if self._events:
            kinds = pynvml.nvmlEventTypeXidCriticalError
            _ask(pynvml.nvmlDeviceRegisterEvents, handle, kinds, self._events)
        for other, other_handle in self._handles.items():
            self._links[uuid][other] = self._links[other][uuid] = _link(handle, other_handle)
        self._handles[uuid] = handle

    def take_xids(self) -> list[tuple[str, XidEvent]]:
        """Those raised since the last call, each with its card's UUID."""
        xids = []
        try:
            for _ in range(_MOST_EVENTS if self._events else 0):
                event = pynvml.nvmlEventSetWait(self._events, 0)
                xids.append((_uuid(event.device), _xid_event(event)))
        except pynvml.NVMLError:
            pass  # A timeout is how NVML says that there are no more.
        return xids


class _Probe:
    """Takes readings. NVML cannot let go of one card, so each change of the cards to skip starts a
    new session."""

    def __init__(self) -> None:
        self._session: _Nvml | None = None
        self._request = ProbeRequest()
        self._xids: list[tuple[str, XidEvent]] = []

    def read(self, request: ProbeRequest) -> ProbeReading:
        is_new, self._request = request != self._request, request
        reading = None
        if request and (is_new or self._is_skipping):
            with contextlib.suppress(pynvml.NVMLError):
                reading = self._read(request["skip"], afresh=is_new)
        # Only a reading of every card may show one as lost. The others may have been renumbered.
        if not reading or set(request["expect"]) - {card["uuid"] for card in reading["cards"]}:
            reading = self._read([], afresh=self._is_skipping)
        for card in reading["cards"]:
            card["xid_events"] = [event for uuid, event in self._xids if uuid == card["uuid"]]
            card["xids"] = [event["xid"] for event in card["xid_events"]]
        self._xids = []
        return reading

    @property
    def _is_skipping(self) -> bool:
        return bool(self._session and self._session.skipped)

    def _read(self, skip: list[int], afresh: bool) -> ProbeReading:
        if self._session and afresh:
            ended, self._session = self._session, None
            self._xids += ended.take_xids()
            ended.close()
        self._session = self._session or _Nvml(skip)
        reading = self._session.read()
        self._xids += self._session.take_xids()
        return reading


def _xid_event(event: Any) -> XidEvent:
    gpu, compute = event.gpuInstanceId, event.computeInstanceId
    return XidEvent(
        xid=event.eventData,
        gpu_instance=None if gpu == _NO_INSTANCE else gpu,
        compute_instance=None if compute == _NO_INSTANCE else compute,
    )


def _uuid(handle: Any) -> str:
    try:
        uuid: str = pynvml.nvmlDeviceGetUUID(handle)
    except UnicodeDecodeError:
        uuid = ""
    if not uuid:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
    return uuid


def _serve() -> None:
    probe = _Probe()
    try:
        for line in sys.stdin:
            print(json.dumps(probe.read(json.loads(line.strip() or "{}"))), flush=True)
    except pynvml.NVMLError as error:
        reason = _NO_DRIVER.get(error.value, f"the NVIDIA driver fails: {error}")
        print(
            json.dumps(ProbeReading(error=reason, no_driver=error.value in _NO_DRIVER)), flush=True
        )


if __name__ == "__main__":
    _serve()
