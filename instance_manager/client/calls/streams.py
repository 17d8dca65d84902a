"""Running a command inside a workload."""

import io
import os
import subprocess
from collections.abc import Sequence

from instance_manager.client.calls.base import new_key
from instance_manager.client.calls.workloads import WorkloadCalls
from instance_manager.client.options import Reference
from instance_manager.common.errors import GimError, InvalidInput
from instance_manager.v1.stream_service_pb2 import OpenStream, TaskTarget
from instance_manager.v1.workload_pb2 import Interactive, Workload


class StreamCalls(WorkloadCalls):
    """The calls that reach into a running attempt."""

    async def exec(
        self,
        workload: Reference,
        command: Sequence[str],
        *,
        input: bytes | None = None,
        replica: int | None = None,
        part: int = 0,
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command inside a running workload, and return its exit code and output.

        It outlasts restarts of the server and the agent. An interruption, or cancelling the task,
        ends the command. The default replica is the first that runs.
        """
        from instance_manager.client.streams.task import TaskStream

        request = exec_request(await self.show(workload), command, replica, part)
        request.task.interactive.stdin = input is not None
        output, error = io.BytesIO(), io.BytesIO()
        stream = TaskStream(self._connection, request, output.write, error.write)

        async def feed(data: bytes) -> None:
            await stream.write(data)
            stream.end_input()

        stop_feeding = (
            None if input is None else self._driver.spawn(feed(bytes(input)), "gim-input")
        )
        try:
            end = await stream.run()
        except GimError:
            raise
        except BaseException:
            await self._driver.uninterrupted(stream.kill())
            raise
        finally:
            stream.close()
            if stop_feeding:
                stop_feeding()
        assert end is not None
        if end.reason:
            error.write(f"gim: {end.reason}\n".encode())
        return subprocess.CompletedProcess(command, end.code, output.getvalue(), error.getvalue())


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
