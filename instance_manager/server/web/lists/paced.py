"""Keeping open pages to a share of the server's time."""

import time

from instance_manager.common.pacing import CpuPacer
from instance_manager.server.lanes import in_lane
from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.leader.leader import Leader
from instance_manager.server.web.formatting import to_json
from instance_manager.server.web.lists.workload_lists import ListQuery, lists_of
from instance_manager.server.web.response_cache import Body, fresh_until


class PacedLists:
    """Answers `GET /workloads`. Equal requests share an answer, and others wait for their turn.

    Its calls must run in a lane that has one thread in all.
    """

    def __init__(self, election_loop: ElectionLoop) -> None:
        self._election_loop = election_loop
        self._answers: dict[ListQuery, tuple[Body, float]] = {}
        self._pacer = CpuPacer(share=0.2, burst_seconds=1.0, longest_interval=3.0)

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
        time.sleep(self._pacer.pause())
        with self._pacer.turn():
            body = Body.of(to_json(lists_of(leader).page(query)).encode())
        now = time.monotonic()
        kept = {key: answer for key, answer in self._answers.items() if now < answer[1]}
        self._answers = kept | {query: (body, fresh_until(self._pacer.last_cost))}
        return body
