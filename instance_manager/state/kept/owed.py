"""The life of what a part owes: from its end until its kept files are stored or given up.

Functions here edit a workload's draft.
"""

import re
from collections.abc import Iterator
from typing import Final

from instance_manager.state.workload_lifecycle import conclude, is_active, latest_attempts, stop
from instance_manager.v1.agent_pb2 import CollectStatus
from instance_manager.v1.workload_pb2 import KeptFiles, Replica, Workload

# Progress moves a deadline, but no further than this, or a trickle could hold a machine for ever.
_LONGEST_SECONDS: Final = 86_400


def begin_owing(workload: Workload, replica: Replica, rank: int, now: float, wait: float) -> None:
    """Note that this part, which has run and has just ended, must store its kept files."""
    is_replaced = latest_attempts(workload)[replica.index].attempt_id != replica.attempt_id
    owed = KeptFiles(
        index=replica.index,
        rank=rank,
        attempt_id=replica.attempt_id,
        placed_at=replica.placed_at,
        node=replica.parts[rank].node,
        ended_at=now,
        deadline=now + wait,
        late=is_replaced or bool(workload.finished_at),
    )
    if not _is_superseded(workload, owed):
        workload.owed.append(owed)


def take_collect_report(
    workload: Workload, owed: KeptFiles, status: CollectStatus, now: float, wait: float
) -> None:
    owed.folder = status.folder or owed.folder
    if status.state == CollectStatus.STORING:
        # The count begins again when an agent restarts, so any change is progress.
        if status.sent_bytes not in (0, owed.sent_bytes):
            owed.sent_bytes = status.sent_bytes
            owed.deadline = max(owed.deadline, min(now + wait, owed.ended_at + _LONGEST_SECONDS))
        owed.file_bytes, owed.detail = status.file_bytes, status.detail
    elif status.state == CollectStatus.STORED and re.fullmatch("([0-9a-f]{64})?", status.tree_id):
        _close(workload, owed, status.detail, status)
    elif status.state == CollectStatus.GONE:
        stop_waiting(workload, owed, status.detail)
        _close(workload, owed, owed.detail)
    else:
        give_up(workload, owed, status.detail)


def give_up(workload: Workload, owed: KeptFiles, why: str) -> None:
    """The files cannot be stored. The job fails, as another attempt would lose this one's work."""
    place = f"in {owed.folder} on {owed.node}" if owed.folder else f"on {owed.node}"
    reason = f"its kept files could not be stored: {why}; they are {place}"
    if not owed.late:
        _fail(workload, reason)
    _close(workload, owed, reason)


def stop_waiting(workload: Workload, owed: KeptFiles, why: str) -> None:
    """The files are out of reach. A job that is due to run again goes on from older ones, but one
    that has just made its results cannot succeed without them, and needs a retry."""
    if owed.late:
        return
    owed.late, owed.detail = True, f"its kept files were not stored from {owed.node}, as {why}"
    # It has succeeded, or this part has and its others still run.
    attempts = workload.ended[:] + workload.replicas[:]
    maker = next((r for r in attempts if r.attempt_id == owed.attempt_id and is_active(r)), None)
    if workload.HasField("outcome") or (maker and maker.failures >= workload.spec.retries):
        _fail(workload, owed.detail)
    elif maker:
        stop(maker, Replica.NODE_LOST)


def write_off(workload: Workload, owed: KeptFiles, why: str) -> None:
    """Like `stop_waiting`, for files that can never come."""
    stop_waiting(workload, owed, why)
    _close(workload, owed, owed.detail)


def _fail(workload: Workload, reason: str) -> None:
    if not workload.HasField("outcome"):
        conclude(workload, Workload.FAILED, reason)
    elif "kept files" not in workload.reason:  # Of many parts, the first is named.
        workload.reason += f"; {reason}"


def _close(
    workload: Workload, owed: KeptFiles, detail: str, stored: CollectStatus | None = None
) -> None:
    """Without a new tree, the part's earlier one stays."""
    if not (_is_superseded(workload, owed) or _is_being_restored(workload, owed)):
        kept = next(_same_part(workload, owed), None) or workload.kept.add()
        kept.index, kept.rank, kept.detail = owed.index, owed.rank, detail
        if stored and stored.tree_id:
            kept.attempt_id, kept.placed_at, kept.node = owed.attempt_id, owed.placed_at, owed.node
            kept.tree_id, kept.file_bytes = stored.tree_id, stored.file_bytes
            kept.ended_at = owed.ended_at
    workload.owed.remove(owed)


def _same_part(workload: Workload, owed: KeptFiles) -> Iterator[KeptFiles]:
    return (kept for kept in workload.kept if kept.index == owed.index and kept.rank == owed.rank)


def _is_being_restored(workload: Workload, owed: KeptFiles) -> bool:
    """Whether a later attempt is fetching the present trees, which must not change under it."""
    return any(
        replica.index == owed.index
        and replica.placed_at > owed.placed_at
        and any(part.state == part.ASSIGNED for part in replica.parts)
        for replica in workload.replicas
    )


def _is_superseded(workload: Workload, owed: KeptFiles) -> bool:
    return any(kept.placed_at > owed.placed_at for kept in _same_part(workload, owed))
