"""A page of finished work, for a bounded amount of reading."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Final

from gim_storage import Storage
from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.errors import InvalidInput
from instance_manager.server.web.lists.entries import entry_of
from instance_manager.server.web.lists.filter import ListFilter
from instance_manager.server.web.lists.hours import FinishedHours
from instance_manager.server.web.lists.pages import BAD_TOKEN, PAGE_ROWS, Listed, ListPage
from instance_manager.state.history import hours_from, owner_and_project, read_finished
from instance_manager.state.limits.maxima import MAX_NAME_LENGTH
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import ARRAYS
from instance_manager.v1.workload_pb2 import Workload

# What one request may spend, and what each step costs. A unit is roughly a microsecond.
BUDGET: Final = 100_000
_HOUR_COST: Final = 300
_LISTED_COST: Final = 4
_RECORD_COST: Final = 80
_BYTES_TO_A_UNIT: Final = 10
_LISTED_AT_ONCE: Final = 1_000

# The cost of a step, the token that resumes after it, and the record that it read, if it did.
_Step = tuple[int, str, Workload | None]


def finished_page(
    hours: FinishedHours, snapshot: Snapshot, now: float, wanted: ListFilter, token: str
) -> tuple[ListPage, dict[str, Workload]]:
    """The latest first, with their records by id.

    A page that ran out of budget is short or empty, and has a token. The members of an array that
    ended alike share a row within a page.
    """
    if wanted.id:
        steps = _steps_by_id(hours.storage, snapshot, wanted.id, token)
    else:
        steps = _steps_by_hour(hours, now, wanted, token)
    firsts: dict[tuple[str, int], Workload] = {}
    counts, spent, resume = Counter[tuple[str, int]](), 0, token
    for cost, after, workload in steps:
        check_cancelled()
        if workload and wanted.select([entry_of(snapshot, workload, {})]):
            key = (workload.array_id if wanted.folds_arrays else "") or workload.id, workload.state
            if key not in firsts and len(firsts) == PAGE_ROWS:
                break
            firsts.setdefault(key, workload)
            counts[key] += 1
        resume = after
        if (spent := spent + cost) >= BUDGET:
            break
    else:
        resume = ""
    rows = [Listed(workload.id, counts[key] - 1) for key, workload in firsts.items()]
    page = ListPage(rows, None if token or resume else len(rows), resume)
    return page, {workload.id: workload for workload in firsts.values()}


def _steps_by_hour(
    hours: FinishedHours, now: float, wanted: ListFilter, token: str
) -> Iterator[_Step]:
    """A stretch of ids is paid for at its end, so every page gets further."""
    remaining, after = hours_from(hours.storage, now, token)
    for hour in remaining:
        listed, last = hours.latest_first(hour, after), ""
        while stretch := list(itertools.islice(listed, _LISTED_AT_ONCE)):
            ids = (key for key, entry in stretch if wanted.may_match(*owner_and_project(entry)))
            for key, workload in read_finished(hours.storage, ids):
                yield _cost_of(workload), f"{hour}:{key}", workload
            last = stretch[-1][0]
            yield _LISTED_COST * len(stretch), f"{hour}:{last}", None
        if last or not token.startswith(f"{hour}:"):
            yield _HOUR_COST, f"{hour}:{last or 'none'}", None


def _steps_by_id(storage: Storage, snapshot: Snapshot, named: str, token: str) -> Iterator[_Step]:
    """A workload or an array is found however long ago it finished."""
    if token and not (token.isdecimal() and len(token) < 10):
        raise InvalidInput(BAD_TOKEN)
    if len(named) > MAX_NAME_LENGTH:
        return
    array = ARRAYS.get(storage, named)
    ids = itertools.islice(array.value.ids if array else [named], int(token or 0), None)
    numbers = {key: n for n, key in enumerate(ids, int(token or 0) + 1)}
    ended = (key for key in numbers if key not in snapshot.workloads)
    for key, workload in read_finished(storage, ended):
        yield _cost_of(workload), str(numbers[key]), workload


def _cost_of(workload: Workload | None) -> int:
    return _RECORD_COST + (workload.ByteSize() // _BYTES_TO_A_UNIT if workload else 0)
