"""Keeping a workload's record within what the store and a reply can hold.

A record is stored again at each report, so one that outgrew the store's 16 MiB could never end. Of
that room, 12 MiB is for its attempts and 2 MiB for earlier specs. The rest is for its present spec,
its earlier attempts, and the nodes and attempts that it preempts.
"""

import itertools
from collections.abc import Sequence
from typing import Final

from instance_manager.common.errors import InvalidInput, WrongState
from instance_manager.state.limits.maxima import MAX_PARTS
from instance_manager.v1.workload_pb2 import Replica, Workload, WorkloadSpec

# Nothing below needs doing for a record of this size, however it grows.
SMALL_RECORD_BYTES: Final = 256 * 2**10
MAX_EARLIER_SPECS_BYTES: Final = 2 * 2**20
MAX_ATTEMPTS_BYTES: Final = 12 * 2**20
# gRPC's default limit on a message is 4 MiB, and a reply adds the replicas' endpoints.
_REPLY_BYTES: Final = 7 * 2**19
_SHORT_TEXT: Final = 32
# The most that reports can add to a part: three short texts, a digest, ports, times, exit codes
# and a summary of usage.
_PART_GROWTH_BYTES: Final = 672
# For the attempts that are listed only as history. A service may restart without end.
_EARLIER_JOB_BYTES: Final = 64 * 2**10
_EARLIER_SERVICE_BYTES: Final = 16 * 2**10
# One commit rewrites the records of all victims, and the preemptor's record names each.
_VICTIM_BYTES: Final = 8 * 2**20
_VICTIMS: Final = 20_000


def check_earlier_specs(service: Workload) -> None:
    """Raises InvalidInput if the specs that its old replicas still run take too much room."""
    needed = {service.revisions.stable, *(replica.revision for replica in service.replicas)}
    running = service.earlier_specs.keys() & needed
    if sum(service.earlier_specs[each].ByteSize() for each in running) > MAX_EARLIER_SPECS_BYTES:
        raise InvalidInput(
            f"service {service.spec.name!r} would have over {MAX_EARLIER_SPECS_BYTES >> 20} MiB of "
            f"earlier specs, as its replicas still run {len(running)} of them; apply this once "
            "those replicas have stopped, or put a long command in a script"
        )


def check_room_for_attempts(workload: Workload) -> None:
    """Raises WrongState unless the record can take whatever its attempts' agents go on to report.

    One full set of attempts always fits. Those on lost nodes stay beside their successors, and
    without this there would be no end to them.
    """
    attempts = workload.replicas[:] + workload.ended[:]
    live_parts = sum(len(replica.parts) for replica in workload.replicas)
    if sum(r.ByteSize() for r in attempts) + live_parts * _PART_GROWTH_BYTES > MAX_ATTEMPTS_BYTES:
        raise WrongState(
            "its record has no room for more attempts until some have ended; if they are on lost "
            "nodes, run `gim remove-node`"
        )


def victims_at_once(workloads: Sequence[Workload]) -> int:
    """How many attempts one commit may preempt, given the workload of each. It is at least one.

    The rest are preempted once those have stopped.
    """
    seen, size = set[str](), 0
    for count, workload in enumerate(workloads[:_VICTIMS]):
        if workload.id not in seen:
            seen.add(workload.id)
            size += workload.ByteSize()
            if count and size > _VICTIM_BYTES:
                return count
    return min(len(workloads), _VICTIMS)


def trim_earlier_attempts(workload: Workload) -> None:
    is_service = workload.spec.kind == WorkloadSpec.SERVICE
    room = _EARLIER_SERVICE_BYTES if is_service else _EARLIER_JOB_BYTES
    totals = itertools.accumulate(replica.ByteSize() for replica in reversed(workload.earlier))
    del workload.earlier[: sum(total > room for total in totals)]


def shrink(workload: Workload) -> None:
    """If the record is too large for a reply, drop what is only there for people to read."""
    for step in (_shorten_texts, _forget_placements):
        if workload.ByteSize() <= _REPLY_BYTES:
            return
        step(workload)


def _shorten_texts(workload: Workload) -> None:
    for files in workload.kept[:] + workload.owed[:]:
        files.detail, files.folder = files.detail[:_SHORT_TEXT], ""
    for replica in workload.replicas[:] + workload.ended[:]:
        for part in replica.parts[:]:
            part.detail = part.detail[:_SHORT_TEXT]
            part.ClearField("scratch_dir")
        # A reason is never emptied, because an exit with a reason is not a success.
        for exit in (replica.exit, *(part.exit for part in replica.parts[:])):
            if len(exit.reason) > _SHORT_TEXT:
                exit.reason = exit.reason[:_SHORT_TEXT]


def _forget_placements(workload: Workload) -> None:
    """Drop the scores, the GPUs' models, and what ended attempts had claimed."""
    ended: list[Replica] = workload.ended[:]
    for replica in workload.replicas[:] + ended:
        replica.ClearField("scores")
        for part in replica.parts[:]:
            part.ClearField("gpu_models")
    # Revisions with ever fewer replicas, each on ever more nodes, leave this many behind.
    has_too_many = sum(len(replica.parts) for replica in ended) > MAX_PARTS
    for replica in ended:
        if has_too_many and replica.revision != workload.revision:
            del replica.parts[1:]
        for part in replica.parts[:]:
            part.ClearField("claim")
