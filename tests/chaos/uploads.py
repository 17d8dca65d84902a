"""Uploads that take a while to fetch, and at times fail or are missing."""

import asyncio

from instance_manager.common.errors import PermanentFailure, Unavailable
from instance_manager.v1.agent_pb2 import AttemptStatus

TREE, MISSING_TREE = "a" * 64, "b" * 64
MISSING = "its upload is not in the file store"


class FakeUploadStep:
    """Stands in for the UploadStep. Copies are on the disk, so they outlast an agent."""

    def __init__(self, machine):
        self._machine, self._timeline = machine, machine.timeline
        self._disk, self._oracle = machine.disk, machine.world.uploads
        self._disk.copies &= self._disk.records.keys()

    def wanted_by(self, assignment):
        return assignment.upload

    async def run(self, assignment, tell):
        attempt_id, dice = assignment.attempt_id, self._timeline.dice
        self._oracle.fetch_began(self._machine, attempt_id)
        for done in range(dice.choice([1, 1, 2, 6])):
            tell(AttemptStatus(detail=f"fetching its upload: {done} GiB"))
            await asyncio.sleep(dice.uniform(0, 3))
            self._oracle.fetching(self._machine, attempt_id)
            self._disk.check_room()
        if assignment.upload == MISSING_TREE:
            self._fail(attempt_id, "upload missing", PermanentFailure(MISSING))
        if not self._machine.world.is_calm and self._timeline.chance(0.15):
            self._fail(attempt_id, "fetch failed", Unavailable("the file store does not answer"))
        self._disk.copies.add(attempt_id)
        self._oracle.fetched(self._machine, attempt_id)
        return {}

    def release(self, attempt_id):
        self._oracle.released(self._machine, attempt_id)
        self._disk.copies.discard(attempt_id)

    def _fail(self, attempt_id, kind, error):
        self._machine.promises.harmed.add(attempt_id)
        self._oracle.fetch_ended(self._machine, attempt_id, kind)
        raise error
