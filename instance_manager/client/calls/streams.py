"""Running a command inside a workload."""

import io
import subprocess
from collections.abc import Sequence
from typing import TYPE_CHECKING

from instance_manager.client.calls.workloads import WorkloadCalls
from instance_manager.client.options import Reference
from instance_manager.common.errors import GimError
from instance_manager.v1.workload_pb2 import Exit, Workload

if TYPE_CHECKING:
    from instance_manager.client.streams.durable import Task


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
        from instance_manager.client.streams.opening import exec_request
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

    async def run_task(self, workload: Reference, task: "Task") -> Exit:
        """Run a durable task in a job that has `job_token`, and return how it ended.

        It outlasts any outage of the server or the agent, and is not ended if this call is
        interrupted. Given a Workload, it runs in that record's attempt of the first replica.
        """
        from instance_manager.client.streams.durable import run_task

        known = workload if isinstance(workload, Workload) else await self.show(workload)
        return await run_task(self._connection, known, task)
