"""A registry whose tags move all the time, and pulls that take a while."""

import asyncio
import hashlib

from instance_manager.v1.agent_pb2 import AttemptStatus

IMAGE = "localhost/work"


class FakeImageStep:
    """Stands in for the ImageStep. An image's file is named by its digest."""

    def __init__(self, machine):
        self._timeline = machine.timeline

    def wanted_by(self, assignment):
        return assignment.image and f"{assignment.image} {assignment.image_digest}"

    async def run(self, assignment, tell):
        if not assignment.image_digest:
            found = hashlib.sha256(f"{assignment.attempt_id} {self._timeline.now}".encode())
            tell(AttemptStatus(detail="pulling", image_digest=f"sha256:{found.hexdigest()}"))
            await asyncio.Event().wait()
        tell(AttemptStatus(detail="pulling"))
        await asyncio.sleep(self._timeline.dice.uniform(0, 2))
        return {"image_file": assignment.image_digest}

    def release(self, attempt_id):
        pass
