"""Working out who uses each GPU, from our attempts' claims and the driver's list of processes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent.inventory.readings import GpuDevice
from instance_manager.agent.runtime import supervisor_protocol
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.runtime.supervisor_protocol import StartRecord
from instance_manager.common import procfs
from instance_manager.common.units import MIB, format_size
from instance_manager.v1.node_pb2 import Gpu
from instance_manager.v1.workload_pb2 import GpuClaim

# Foreign memory is part of the inventory, and each change of that is a write to the store. So it
# is rounded up, and while the same processes hold it, a fall is passed on only once it has lasted.
_STEP_BYTES: Final = 256 * MIB
_SETTLE_SECONDS: Final = 60
# The kernel cuts a process's name to this length.
_NAME_LENGTH: Final = 15
# The driver puts down the work of all its clients to this process.
_MPS_SERVER: Final = "nvidia-cuda-mps-server"[:_NAME_LENGTH]


class TrackedAttempt(NamedTuple):
    """An unfinished attempt, with the file that names its supervisor once it has started.

    A process on a GPU belongs to the attempt whose supervisor is among its ancestors.
    """

    record: AttemptRecord
    start_file: Path


class ForeignUsage(NamedTuple):
    """The processes on one GPU that no claim accounts for, and their memory if it is known."""

    pids: list[int]
    memory_bytes: int | None
    # When that much was last seen.
    at: float


@dataclass
class GpuOccupancy:
    """Who was using the GPUs at one reading."""

    # By GPU UUID.
    foreign: dict[str, ForeignUsage] = field(default_factory=dict)
    # By attempt id: the processes that have appeared on a lease's GPUs.
    leased: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    # By attempt id: how it goes past its claim.
    over_claims: dict[str, str] = field(default_factory=dict)
    # By attempt id and GPU UUID: its processes there, and whether others might be its too.
    owned: dict[tuple[str, str], list[int]] = field(default_factory=lambda: defaultdict(list))
    in_doubt: set[tuple[str, str]] = field(default_factory=set)

    def pids_of(self, attempt_id: str, uuid: str) -> list[int] | None:
        """The attempt's processes on this GPU, or None if they cannot be told from others'."""
        key = attempt_id, uuid
        # If it has none, foreign ones may be working for it, as those of `docker run` do.
        if key in self.in_doubt or (key not in self.owned and uuid in self.foreign):
            return None
        return self.owned.get(key, [])


def blocker(
    claims: Iterable[GpuClaim], records: Sequence[AttemptRecord], gpus: Iterable[Gpu]
) -> str:
    """Return why these claims must wait for an unfinished attempt, or "" if they need not."""
    # A server of the first release shares out exclusive GPUs. Its shares then take turns.
    capacity = {gpu.uuid: gpu.memory_bytes for gpu in gpus if not gpu.exclusive}
    for claim in claims:
        if others := [record for record in records if claim.uuid in record.gpus]:
            amounts = [claim.memory_bytes, *(record.gpus[claim.uuid] for record in others)]
            if not all(amounts) or sum(amounts) > capacity.get(claim.uuid, 0):
                return f"waiting for attempt {others[0].attempt_id} to leave {claim.uuid}"
    return ""


def attribute_processes(
    devices: Iterable[GpuDevice],
    tracked_attempts: Collection[TrackedAttempt],
    ignored: Iterable[str],
    before: Mapping[str, ForeignUsage],
    now: float,
    own_pids: Collection[int] = (),
) -> GpuOccupancy:
    """Decide which attempt, if any, owns each process on each GPU. This reads /proc.

    `own_pids` are the agent's checks, which count for nothing.
    """
    supervised = {
        tuple(start.supervisor): tracked.record
        for tracked in tracked_attempts
        if (start := supervisor_protocol.load(tracked.start_file, StartRecord))
    }
    ignored_names = {name[:_NAME_LENGTH] for name in ignored}
    occupancy = GpuOccupancy()
    for device in devices:
        uuid = device["uuid"]
        claimants = [tracked.record for tracked in tracked_attempts if uuid in tracked.record.gpus]
        earlier = before.get(uuid)
        foreign: dict[int, int | None] = {}
        used: Counter[str] = Counter()
        if device["processes"] is None:
            occupancy.in_doubt.update((each.attempt_id, uuid) for each in claimants)
        for pid, memory in device["processes"] or ():
            lineage = list(procfs.lineage(pid))
            owner = next((supervised[p.id] for p in lineage if p.id in supervised), None)
            leases = [each for each in claimants if each.is_lease and pid not in each.earlier_pids]
            if not lineage or lineage[0].name == _MPS_SERVER:
                occupancy.in_doubt.update((each.attempt_id, uuid) for each in claimants)
            if owner:
                occupancy.owned[owner.attempt_id, uuid].append(pid)
                used[owner.attempt_id] += memory or 0
                if uuid not in owner.gpus:
                    foreign[pid] = memory  # No claim accounts for what it takes here.
            elif pid in own_pids or (lineage and lineage[0].name in ignored_names):
                continue
            elif leases:
                for lease in leases:
                    occupancy.leased[lease.attempt_id].append(pid)
                    occupancy.owned[lease.attempt_id, uuid].append(pid)
                    if len(leases) > 1:
                        occupancy.in_doubt.add((lease.attempt_id, uuid))
                if len(claimants) == 1:
                    used[leases[0].attempt_id] += memory or 0
            # A PID that is not in /proc has just exited, or is the host's name for a process of
            # our container. If it appeared under a claim, it is taken to be that attempt's.
            elif lineage or not claimants or (earlier and pid in earlier.pids):
                foreign[pid] = memory
        if foreign:
            occupancy.foreign[uuid] = _debounced(foreign, earlier, now)
        for record in (tracked.record for tracked in tracked_attempts):
            if reason := _over_claim(record, uuid, used[record.attempt_id]):
                occupancy.over_claims[record.attempt_id] = reason
    return occupancy


def _over_claim(record: AttemptRecord, uuid: str, used: int) -> str:
    claimed = record.gpus.get(uuid)
    if claimed == 0 or used <= (claimed or 0):
        return ""
    limit = format_size(claimed) if claimed else "none"
    return f"it used {format_size(used)} of {uuid}, where it claimed {limit}"


def _debounced(
    memory_by_pid: Mapping[int, int | None], before: ForeignUsage | None, now: float
) -> ForeignUsage:
    pids = sorted(memory_by_pid)
    amounts = [amount for amount in memory_by_pid.values() if amount is not None]
    if len(amounts) < len(pids):
        return ForeignUsage(pids, None, now)
    total = -(-sum(amounts) // _STEP_BYTES) * _STEP_BYTES
    if before and before.pids == pids and now < before.at + _SETTLE_SECONDS:
        return before if total < (before.memory_bytes or 0) else ForeignUsage(pids, total, now)
    return ForeignUsage(pids, total, now)
