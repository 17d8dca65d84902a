"""Which replicas come back as the stable revision while the latest has not shown that it works."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Final, NamedTuple

from instance_manager.common.workloads.attempts import attempts_by_time
from instance_manager.scheduler.queue.restarts import next_start, settles_at, stalls_at
from instance_manager.state.revisions import fallback_revision, with_present_settings
from instance_manager.state.tables import copy_of
from instance_manager.state.workload_lifecycle import is_active
from instance_manager.v1.workload_pb2 import Replica, Workload

# An old replica that has failed more often in a row no longer has its room kept for it.
_PATIENCE: Final = 3
# A new version may fail by chance, but each try in an old replica's place costs that replica.
_TRIES_IN_PLACE: Final = 3
_LEFT_BY_CHOICE: Final = (Replica.REPLACED, Replica.SCALED_DOWN)


class Fallback(NamedTuple):
    """How an unfinished roll-out protects what worked. By default it does nothing."""

    # The stable revision, if the latest has stalled or has yet to work.
    revision: int | None = None
    # The indexes to start as the stable revision now, and those that will be after a wait.
    due: Sequence[int] = ()
    held: Sequence[int] = ()
    # An old replica is about to restart, and no new one may take the room that it left.
    is_paused: bool = False
    # A failure of the latest revision, which has yet to work.
    failure: Replica | None = None
    # It has failed so often that no old replica may stop before its successor is ready.
    only_beside: bool = False
    wake_at: float = math.inf


def fallback_for(
    service: Workload, indexes: Collection[int], moving: Collection[str], now: float
) -> Fallback:
    """`indexes` are those that it should have, and `moving` the attempts that must leave their
    nodes."""
    if (stable := fallback_revision(service)) is None:
        return Fallback()
    attempts = attempts_by_time(service)
    new = {r.index: r for r in attempts if r.revision == service.revision and r.index in indexes}
    by_end = sorted(attempts, key=lambda r: (r.exit.at or math.inf, r.revision == stable))
    old = {r.index: r for r in by_end if stable <= r.revision < service.revision}
    active = list(filter(is_active, service.replicas))
    running = [r for r in active if r.revision == service.revision]
    settled = {r.index for r in running if settles_at(r) <= now}
    failed = [r for r in new.values() if r.index not in settled and _has_failed(r)]
    is_stalled = bool(failed) or any(stalls_at(service.spec, r) <= now for r in running)
    times = [time for r in running for time in (settles_at(r), stalls_at(service.spec, r))]
    began_idle = service.revisions.began_idle
    only_beside = not settled and any(r.failures >= _TRIES_IN_PLACE for r in failed)

    starts = {}
    if is_cautious := is_stalled or not (settled or began_idle):
        served = settled.union(
            r.index for r in active if r.revision != service.revision and r.attempt_id not in moving
        )
        empty = set(indexes).difference(replica.index for replica in active)
        for index, last in _last_old(old, set(indexes) - served, empty, indexes).items():
            if failed and not only_beside and _awaits_successor(last, new.get(index)):
                continue
            if _falls_back(last, index in empty, bool(running), bool(settled), is_stalled):
                starts[index] = next_start(last, stable)
    # A version that was not serving has no claim to the room.
    held = [] if began_idle else [index for index, at in starts.items() if at > now]
    return Fallback(
        stable if is_cautious else None,
        due=[index for index, at in starts.items() if at <= now],
        held=held,
        is_paused=any(_is_backing_off(old.get(index)) for index in held),
        failure=failed[0] if failed and not settled else None,
        only_beside=only_beside,
        wake_at=min((at for at in (*times, *starts.values()) if at > now), default=math.inf),
    )


def _has_failed(replica: Replica) -> bool:
    return replica.stop_cause == Replica.FAILURE or (is_active(replica) and replica.failures > 0)


def _awaits_successor(old: Replica | None, new: Replica | None) -> bool:
    """Whether an old replica has stopped to make room for a try that has yet to be placed."""
    if old is None or old.stop_cause != Replica.REPLACED:
        return False
    return new is None or new.placed_at < old.placed_at


def _is_backing_off(last: Replica | None) -> bool:
    return last is not None and last.stop_cause == Replica.FAILURE and last.failures <= _PATIENCE


def _last_old(
    old: Mapping[int, Replica], unserved: set[int], empty: set[int], indexes: Collection[int]
) -> dict[int, Replica | None]:
    """For each unserved index, the old attempt that it would restart.

    Restarts take the lowest free indexes, so an empty one may stand for an attempt at a higher one.
    """
    strays = [r for r in old.values() if r.index not in indexes and _was_lost(r)]
    found: dict[int, Replica | None] = {}
    for index in sorted(unserved):
        last = old.get(index)
        is_unused = index in empty and (not last or last.stop_cause == Replica.SCALED_DOWN)
        found[index] = strays.pop() if strays and is_unused else last
    return found


def _was_lost(old: Replica | None) -> bool:
    """Whether it exited, was forced out or must move, rather than being removed on purpose."""
    return old is not None and old.stop_cause not in _LEFT_BY_CHOICE


def _falls_back(
    last: Replica | None, is_empty: bool, is_on_trial: bool, has_worked: bool, is_stalled: bool
) -> bool:
    """Whether an index that nothing serves gets the stable revision, given its last old attempt."""
    if _was_lost(last):
        return True
    if has_worked or is_stalled:
        return not has_worked
    # A scale-up does not bet on a version whose first replica is still starting.
    made_room = last is not None and last.stop_cause == Replica.REPLACED
    return is_empty and is_on_trial and not made_room


def as_stable(service: Workload) -> Workload:
    """The service as if its stable revision were the latest, for placing replicas of that one."""
    view, stable = copy_of(service), service.revisions.stable
    view.spec.CopyFrom(with_present_settings(service, service.earlier_specs[stable]))
    view.earlier_specs[service.revision].CopyFrom(service.spec)
    view.revision = stable
    return view
