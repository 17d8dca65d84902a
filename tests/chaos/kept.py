"""Kept files that take a while to store, and at times never arrive."""

import asyncio
import hashlib

from instance_manager.v1.agent_pb2 import CollectStatus


class FakeRestoreStep:
    """Stands in for the RestoreStep. `FakeCollectStep` stores what it has noted on the disk."""

    def __init__(self, machine):
        self._machine = machine

    def wanted_by(self, assignment):
        return "kept files" * bool(assignment.keep)

    async def run(self, assignment, tell):
        self._machine.kept.starting(assignment)
        await asyncio.sleep(self._machine.timeline.dice.uniform(0, 1))
        self._machine.disk.ranks[assignment.attempt_id] = assignment.rank
        return {}

    def release(self, attempt_id):
        pass


class FakeCollectStep:
    def __init__(self, machine):
        self._machine, self._timeline = machine, machine.timeline

    async def run(self, assignment, tell):
        part = assignment.attempt_id, self._machine.disk.ranks[assignment.attempt_id]
        if self._timeline.chance(0.05):
            tell(CollectStatus(detail="the file store cannot be reached"))
            await asyncio.Event().wait()
        for sent in range(self._timeline.dice.choice([1, 1, 2, 6])):
            tell(CollectStatus(sent_bytes=sent))
            await asyncio.sleep(self._timeline.dice.uniform(0, 3))
        self._machine.kept.trees[tree_id := hashlib.sha256(repr(part).encode()).hexdigest()] = part
        return CollectStatus(state=CollectStatus.STORED, tree_id=tree_id)

    def release(self, attempt_id, is_safe):
        pass
