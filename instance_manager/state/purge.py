"""Deleting the work that finished too long ago, a little at a time."""

import math
from collections.abc import Collection, Iterator
from typing import Final

from gim_storage import Storage
from instance_manager.common.errors import NotFound
from instance_manager.state.history import OLDEST_HOUR, index_entry, read_finished, written_hours
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import (
    ARRAYS,
    COUNTERS,
    ENVIRONMENTS,
    FINISHED,
    FINISHED_HOURS,
    HOUR_SECONDS,
    IMAGE_PINS,
    LOG_TAILS,
    OWN_NAMES,
    RESUBMITS,
    SUBMIT_KEYS,
    WORKLOADS,
    environment_key,
    finished_in,
    log_tail_key,
    own_name_key,
    version_of,
)
from instance_manager.state.transactions import Transaction, merged
from instance_manager.v1.workload_pb2 import Workload

# These bound one round, so that work which waits to be scheduled never waits long behind it.
_ROUND_HOURS: Final = 500
_ROUND_WORKLOADS: Final = 500
_ROUND_WRITES: Final = 5_000
# The counter that each submit rewrites if it depends on work that the purge could take.
_DEPENDANTS: Final = "dependants"


def keep_for_dependant(
    storage: Storage, snapshot: Snapshot, needed: Collection[str]
) -> Transaction:
    """What a submit must commit, so that the work which it depends on is not purged unseen.

    Purged work counts as having ended as its dependants wished. Raises NotFound if some has gone.
    """
    if not (keys := sorted(key for key in needed if key not in snapshot.workloads)):
        return Transaction()
    found, _ = storage.read({table.name: keys for table in (WORKLOADS, ARRAYS, FINISHED)})
    if gone := set(keys).difference(*found.values()):
        raise NotFound(f"there is no workload {min(gone)!r} any more; it finished too long ago")
    still_there = (
        table.at(key, entry.version)
        for table in (ARRAYS, FINISHED)
        for key, entry in found[table.name].items()
    )
    return Transaction((COUNTERS.put(_DEPENDANTS, ""),), tuple(still_there))


def unless_newly_needed(
    storage: Storage, snapshot: Snapshot, purges: list[Transaction]
) -> list[Transaction]:
    """The same purges, which now conflict with any dependant that the snapshot lacks."""
    if not purges:
        return []
    seen = min(version_of(COUNTERS.get(storage, _DEPENDANTS)), snapshot.version)
    unchanged = Transaction((), (COUNTERS.at(_DEPENDANTS, seen),))
    return [merged([purge, unchanged]) for purge in purges]


def purge_finished(
    storage: Storage, now: float, keep_seconds: float, keep_failures: bool = False
) -> list[Transaction]:
    """One round. Commit it and call again, until it returns nothing.

    With `keep_failures`, it leaves for a later round all work that did not succeed.
    """
    cutoff, this_hour = now - keep_seconds, int(now // HOUR_SECONDS)
    cutoff_hour = int(cutoff // HOUR_SECONDS)
    counter, written = COUNTERS.get(storage, OLDEST_HOUR), written_hours(storage)
    oldest = reached = int(counter.value) if counter else this_hour
    # An hour before the oldest was written while the clock was behind. It is kept for as long as
    # any work that finished before it.
    kept = (version for hour, version in written.items() if cutoff_hour < hour <= this_hour)
    first_kept = min(kept, default=math.inf)
    early = [hour for hour in written if hour < oldest and written[hour] < first_kept]

    transactions: list[Transaction] = []
    for hour in (*sorted(early), *range(oldest, oldest + _ROUND_HOURS)):
        if hour > cutoff_hour:
            break
        entries, _ = storage.get_all(finished_in(hour).name)
        ids = sorted(entries, key=lambda key: entries[key].version)[:_ROUND_WORKLOADS]
        if purged := _bounded(_purge_hour(storage, hour, ids, cutoff, keep_failures)):
            transactions += purged
            break
        if not ids and hour < cutoff_hour:
            reached += hour == reached
            if hour in written:
                unchanged = FINISHED_HOURS.at(str(hour), written[hour])
                transactions.append(Transaction((FINISHED_HOURS.delete(str(hour)),), (unchanged,)))
    if reached != oldest or not counter:
        unchanged = COUNTERS.at(OLDEST_HOUR, version_of(counter))
        transactions.append(Transaction((COUNTERS.put(OLDEST_HOUR, str(reached)),), (unchanged,)))
    return transactions


def _bounded(transactions: Iterator[Transaction]) -> list[Transaction]:
    taken, writes = [], 0
    for transaction in transactions:
        taken.append(transaction)
        if (writes := writes + len(transaction.writes)) >= _ROUND_WRITES:
            break
    return taken


def _purge_hour(
    storage: Storage, hour: int, ids: list[str], cutoff: float, keep_failures: bool
) -> Iterator[Transaction]:
    """An array has succeeded if all of its remaining members have. A member that did not succeed
    therefore only leaves the history, and its record stays until the whole array goes."""
    is_array_kept, postponed = dict[str, bool](), set[str]()
    for key, workload in read_finished(storage, ids):
        unlisted = finished_in(hour).delete(key)
        if workload is None:
            yield Transaction((FINISHED.delete(key), unlisted))
            continue
        is_needed = keep_failures and workload.state != Workload.SUCCEEDED
        if workload.finished_at > cutoff or is_needed or workload.array_id in postponed:
            continue
        if (array_id := workload.array_id) and array_id not in is_array_kept:
            array = ARRAYS.get(storage, array_id)
            members = _expired_members(storage, array.value.ids[:], cutoff) if array else None
            if members and keep_failures:
                # Only its listed members can bring a later round back to it.
                postponed.add(array_id)
                continue
            if members is not None:
                yield _purge_array(storage, workload, members, hour)
                return
            is_array_kept[array_id] = bool(array)
        if is_array_kept.get(array_id) and workload.state != Workload.SUCCEEDED:
            yield Transaction((unlisted,))
        else:
            yield merged([Transaction((unlisted,)), _purge_workload(storage, workload)])


def _purge_workload(storage: Storage, workload: Workload) -> Transaction:
    key = workload.id
    writes = [FINISHED.delete(key), ENVIRONMENTS.delete(environment_key(key, workload.revision))]
    writes.append(RESUBMITS.delete(key))
    if workload.spec.image:
        writes.append(IMAGE_PINS.delete(environment_key(key, workload.revision)))
    positions = ((r.index, rank) for r in workload.ended for rank in range(len(r.parts)))
    writes += (LOG_TAILS.delete(log_tail_key(key, *position)) for position in positions)
    if workload.submit_key:
        writes.append(SUBMIT_KEYS.delete(own_name_key(workload.owner, workload.submit_key)))
    writes += map(SUBMIT_KEYS.delete, workload.update_keys)
    return merged([Transaction(tuple(writes)), _purge_name(storage, workload, key)])


def _purge_name(storage: Storage, workload: Workload, key: str) -> Transaction:
    """Free the workload's name, unless a later workload has taken it."""
    name = own_name_key(workload.owner, workload.spec.name)
    named = workload.spec.name and OWN_NAMES.get(storage, name)
    if not named or named.value != key:
        return Transaction()
    return Transaction((OWN_NAMES.delete(name),), (OWN_NAMES.at(name, named.version),))


def _expired_members(storage: Storage, ids: list[str], cutoff: float) -> list[str] | None:
    """The ids of an array's unsuccessful members, if all of its members are old enough to go."""
    # The last members are the likeliest to be unfinished. The live table is read first, so that a
    # record which is moving out of it is seen in one of the two.
    if any(storage.get(WORKLOADS.name, some)[0] for some in (ids[-1:], ids)):
        return None
    unsuccessful = []
    for key, member in read_finished(storage, reversed(ids)):
        if member and member.finished_at > cutoff:
            return None
        if member and member.state != Workload.SUCCEEDED:
            unsuccessful.append(key)
    return unsuccessful


def _purge_array(storage: Storage, member: Workload, kept: list[str], hour: int) -> Transaction:
    """The members that were kept are listed again, so that the next rounds delete them."""
    array_id = member.array_id
    writes = [ARRAYS.delete(array_id), ENVIRONMENTS.delete(environment_key(array_id, 0))]
    if member.spec.image:
        writes.append(IMAGE_PINS.delete(environment_key(array_id, 0)))
    writes += (finished_in(hour).put(key, index_entry(member)) for key in kept)
    return merged([Transaction(tuple(writes)), _purge_name(storage, member, array_id)])
