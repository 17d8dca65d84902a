"""The requests that open streams."""

import os
from collections.abc import Sequence

from instance_manager.client.calls.base import new_key
from instance_manager.common.errors import InvalidInput
from instance_manager.v1.stream_service_pb2 import OpenStream, TaskTarget
from instance_manager.v1.workload_pb2 import Interactive, Workload


def request_for(workload: Workload, replica: int | None, part: int) -> OpenStream:
    """A request that still needs its target."""
    if replica is None:
        replica = min((each.index for each in workload.replicas), default=0)
    if not (0 <= replica < 2**32 and 0 <= part < 2**32):
        raise InvalidInput("replicas and parts are counted from 0")
    return OpenStream(workload=workload.id, replica=replica, part=part)


def exec_request(
    workload: Workload, command: Sequence[str], replica: int | None, part: int
) -> OpenStream:
    if isinstance(command, str) or not command:
        raise InvalidInput("give the command as a list of words, such as ['ls', '-l']")
    request, words = request_for(workload, replica, part), list(map(os.fspath, command))
    request.task.CopyFrom(TaskTarget(task_id=new_key(), command=words, interactive=Interactive()))
    return request
