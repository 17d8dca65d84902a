"""Working out how much of its GPUs each attempt uses, from one reading of the driver."""

from collections.abc import Collection, Iterable
from statistics import fmean

from instance_manager.agent.inventory.gpu_processes import GpuOccupancy
from instance_manager.agent.inventory.readings import GpuDevice
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.runtime.usage_totals import IDLE_PERCENT, GpuUse


def gpu_use_by_attempt(
    records: Iterable[AttemptRecord], devices: Iterable[GpuDevice], occupancy: GpuOccupancy
) -> dict[str, GpuUse]:
    """An attempt is left out if it has no GPUs, or if one of them was not read."""
    by_uuid = {device["uuid"]: device for device in devices}
    return {
        record.attempt_id: _combined(
            _use_of(by_uuid[uuid], not share, occupancy.pids_of(record.attempt_id, uuid))
            for uuid, share in record.gpus.items()
        )
        for record in records
        if record.gpus and record.gpus.keys() <= by_uuid.keys()
    }


def _combined(uses: Iterable[tuple[float | None, int | None]]) -> GpuUse:
    """A figure is unknown if it is for any one of the GPUs."""
    percents, amounts = zip(*uses, strict=True)
    memory = None if None in amounts else max(amounts)
    if None in percents:
        return GpuUse(memory_bytes=memory)
    return GpuUse(fmean(percents), max(percents), memory)


def _use_of(
    device: GpuDevice, is_whole: bool, pids: Collection[int] | None
) -> tuple[float | None, int | None]:
    """The percentage and the memory. `pids` are the attempt's processes there, if known."""
    card = device["usage"] if is_whole else {}
    return (
        card.get("utilization_percent", _own_percent(device, pids)),
        card.get("memory_used_bytes", _own_memory(device, pids)),
    )


def _own_percent(device: GpuDevice, pids: Collection[int] | None) -> float | None:
    card = device["usage"].get("utilization_percent")
    by_pid = dict(device.get("process_percents") or ())
    if pids is not None and any(by_pid.values()):
        return min(100, sum(by_pid.get(pid, 0) for pid in pids))
    # Some drivers list no busy process although the card is busy, so an empty list proves nothing.
    if card is not None and card < IDLE_PERCENT:
        return 0
    # Nor does an empty list of all processes, on a busy card.
    is_absent = pids is not None and not pids and (device["processes"] or card is None)
    return 0 if is_absent else None


def _own_memory(device: GpuDevice, pids: Collection[int] | None) -> int | None:
    if pids is None:
        return None
    amounts = [memory for pid, memory in device["processes"] or () if pid in pids]
    return None if None in amounts else sum(filter(None, amounts))
