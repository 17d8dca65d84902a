"""Sending a signal to a workload."""

from typing import Literal

from instance_manager.client.calls.base import as_text, check_same, new_key
from instance_manager.client.calls.workloads import WorkloadCalls
from instance_manager.client.options import Reference
from instance_manager.client.rpc import Rpc
from instance_manager.common.errors import InvalidInput
from instance_manager.v1 import stream_service_pb2 as api
from instance_manager.v1.workload_pb2 import Workload


class SignalCalls(WorkloadCalls):
    """The call that signals running attempts."""

    async def signal(
        self,
        workload: Reference,
        signal: str | int,
        *,
        to: Literal["command", "tasks", "all"] = "command",
        replica: int | None = None,
        part: int | None = None,
    ) -> int:
        """Send a signal, such as "USR1", and return how many processes got it. None gets it twice.

        `to` is the command's own process, each command that `exec` started, or every process. By
        default it goes to every running part, replica and member of an array. Raises WrongState if
        none runs, or if a node cannot be reached; the message then says which parts got it.
        """
        from instance_manager.common.workloads.signals import parse_signal

        if not all(0 <= (index or 0) < 2**32 for index in (replica, part)):
            raise InvalidInput("`replica` and `part` count from 0")
        request = api.SendSignalRequest(
            workload=as_text(workload),
            signal=parse_signal(signal, to),
            replica=replica,
            part=part,
            idempotency_key=new_key(),
        )
        if isinstance(workload, Workload):
            check_same(workload, await self.show(workload))
        reply = await self._connection.call_until_answered(Rpc(api, "SendSignal"), request)
        return int(reply.processes)
