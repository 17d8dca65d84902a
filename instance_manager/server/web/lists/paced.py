"""Keeping open pages to a share of the server's time."""

import time
from typing import Final

from instance_manager.server.lanes import in_lane
from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.leader.leader import Leader
from instance_manager.server.web.formatting import to_json
from instance_manager.server.web.lists.workload_lists import ListQuery, lists_of
from instance_manager.server.web.response_cache import Body, fresh_until

# Of one core, for all lists together.
_SHARE: Final = 0.2
# After a quiet spell, this much CPU time may be used without a pause.
_BURST_SECONDS: Final = 1.0
_LONGEST_PAUSE_SECONDS: Final = 2.0


class PacedLists:
    """Answers `GET /workloads`. Equal requests share an answer, and others wait for their turn.

    Its calls must run in a lane that has one thread in all.
    """

    def __init__(self, election_loop: ElectionLoop) -> None:
        self._election_loop = election_loop
        self._answers: dict[ListQuery, tuple[Body, float]] = {}
        self._next_turn = 0.0

    async def get(self, query: ListQuery) -> Body:
        """Raises StorageError on a standby, or without the store."""
        leader = self._election_loop.leader()
        return self._known(query) or await in_lane(self._answer, leader, query)

    def _known(self, query: ListQuery) -> Body | None:
        body, until = self._answers.get(query, (None, 0))
        return body if time.monotonic() < until else None

    def _answer(self, leader: Leader, query: ListQuery) -> Body:
        if known := self._known(query):
            return known
        time.sleep(max(0, self._next_turn - time.monotonic()))
        began = time.thread_time()
        try:
            body = Body.of(to_json(lists_of(leader).page(query)).encode())
        finally:
            spent, now = time.thread_time() - began, time.monotonic()
            earned = max(self._next_turn, now - _BURST_SECONDS / _SHARE)
            self._next_turn = min(earned + spent / _SHARE, now + _LONGEST_PAUSE_SECONDS)
        kept = {key: answer for key, answer in self._answers.items() if now < answer[1]}
        self._answers = kept | {query: (body, fresh_until(spent))}
        return body
