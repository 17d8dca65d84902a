"""Finished work, listed by the hour in which it left the live table."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Final

from google.protobuf.message import DecodeError

from gim_storage import Storage
from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.errors import InvalidInput
from instance_manager.state.specs import has_labels
from instance_manager.state.tables import (
    COUNTERS,
    FINISHED,
    FINISHED_HOURS,
    HOUR_SECONDS,
    finished_in,
)
from instance_manager.v1.queue_service_pb2 import ListHistoryRequest
from instance_manager.v1.workload_pb2 import Workload

# The key of a counter: every earlier hour has been purged.
OLDEST_HOUR: Final = "oldest_finished_hour"
# Few, as one record may be megabytes.
_READ_AT_ONCE: Final = 50
_NAME_MARK: Final = "="


def index_entry(workload: Workload) -> str:
    """What the history lists beside a workload's id, so that it can filter without the record.

    Labels can be long, so it holds a checksum of each, and after them one of the name. A store with
    labels has format 2, so the first release never reads them.
    """
    spec = workload.spec
    entry = f"{workload.owner}/{spec.project}"
    if not spec.labels:
        return entry
    return "\0".join([entry, *_checksums(spec.labels), _name_mark(spec.name)])


def _name_mark(name: str) -> str:
    return f"{_NAME_MARK}{zlib.crc32(name.encode()):x}"


def _checksums(labels: Mapping[str, str]) -> list[str]:
    return sorted(f"{zlib.crc32(f'{name}={labels[name]}'.encode()):x}" for name in labels)


def read_finished(storage: Storage, ids: Iterable[str]) -> Iterator[tuple[str, Workload | None]]:
    """Each id with its record, or with None if that is missing or damaged."""
    remaining = iter(ids)
    while page := list(itertools.islice(remaining, _READ_AT_ONCE)):
        entries = storage.read({FINISHED.name: page})[0][FINISHED.name]
        for key in page:
            try:
                workload = FINISHED.decode(*entries[key]).value
            except (KeyError, DecodeError, TypeError):
                workload = None
            yield key, workload


def written_hours(storage: Storage) -> dict[int, int]:
    """The hours in which work finished, each with the store's version when the last of it did.

    That version gives their true order, even if the clock was wrong for a while.
    """
    return {
        int(hour): entry.version for hour, entry in storage.get_all(FINISHED_HOURS.name)[0].items()
    }


def search_finished(
    storage: Storage, now: float, request: ListHistoryRequest
) -> Iterator[tuple[Workload | None, str]]:
    """What matches, the latest first, each with the page token that resumes after it.

    None stands for a record that was read and did not match, so that a caller can stop and resume.
    """
    wanted, may_match = dict(request.labels), _screen(request)
    states = set(request.states)
    hours, after = hours_from(storage, now, request.page_token)
    for hour in (hour for hour in hours if hour >= request.since // HOUR_SECONDS):
        entries, _ = storage.get_all(finished_in(hour).name)
        keys = sorted(entries, key=lambda key: -entries[key].version)
        if after in entries:
            keys = keys[keys.index(after) + 1 :]
        ids = (key for key in keys if may_match(key, str(entries[key].value)))
        for key, workload in read_finished(storage, ids):
            check_cancelled()
            if workload is None:
                continue
            if workload.finished_at < request.since and _left_as_it_finished(workload):
                break  # The rest of this hour is older still.
            is_match = (
                workload.finished_at >= request.since
                and request.name in ("", workload.spec.name)
                and (not states or workload.state in states)
                and has_labels(workload.spec, wanted)
            )
            yield workload if is_match else None, f"{hour}:{key}"


def hours_from(storage: Storage, now: float, page_token: str) -> tuple[Iterator[int], str]:
    """The hours that a listing has yet to go through, the latest first, and the id that it reached.

    The token HOUR:ID resumes after that id or, if the hour lacks it, from the hour's start.
    """
    hours = _hours(storage, now)
    first_hour, _, after = page_token.partition(":")
    if page_token:
        if not (first_hour.isdecimal() and after):
            raise InvalidInput("the page token is not one that a listing gave; list from the start")
        hours = itertools.dropwhile(lambda hour: str(hour) != first_hour, hours)
    return hours, after


def owner_and_project(entry: str) -> tuple[str, str]:
    """Those of an index entry."""
    owner, _, project = entry.partition("\0")[0].partition("/")
    return owner, project


def _hours(storage: Storage, now: float) -> Iterator[int]:
    oldest, written = COUNTERS.get(storage, OLDEST_HOUR), written_hours(storage)
    this_hour = int(now // HOUR_SECONDS)
    in_range = range(this_hour, (int(oldest.value) if oldest else this_hour) - 1, -1)
    unwritten = (hour for hour in in_range if hour not in written)
    return itertools.chain(sorted(written, key=lambda hour: -written[hour]), unwritten)


def _screen(request: ListHistoryRequest) -> Callable[[str, str], bool]:
    """A test of an id and its index entry, which spares reading most records that do not match."""
    checksums, name = set(_checksums(request.labels)), _name_mark(request.name)
    owner, project, any_name = request.owner, request.project, not request.name
    prefix = f"{request.array_id}_" if request.array_id else ""

    def may_match(key: str, entry: str) -> bool:
        (its_owner, its_project), listed = owner_and_project(entry), entry.split("\0")[1:]
        has_mark = bool(listed) and listed[-1].startswith(_NAME_MARK)
        return (
            key.startswith(prefix)
            and owner in ("", its_owner)
            and project in ("", its_project)
            and checksums.issubset(listed)
            and (any_name or not has_mark or listed[-1] == name)
        )

    return may_match


def _left_as_it_finished(workload: Workload) -> bool:
    """Claims on a lost node, and files that are owed, keep a finished record in the live table."""
    attempts = workload.earlier[:] + workload.ended[:]
    return not workload.spec.keep and not any(replica.lost_at for replica in attempts)
