"""A task that is part of the job's work, as `srun` starts them."""

import math
import signal
from typing import Final

from instance_manager.agent.runtime.supervisor_protocol import ExecSpec
from instance_manager.agent.runtime.task_protocol import Durable, Kind, Message, TaskRequest
from instance_manager.agent.supervision.exec_task import ExecTask
from instance_manager.common.workloads.variables import OWN_VARIABLES, listing, users_variables

_GPU_LISTS: Final = ("CUDA_VISIBLE_DEVICES", "GIM_GPU_UUIDS")


class DurableTask(ExecTask):
    """It waits for its client for as long as the attempt runs, and shares the attempt's grace
    period, so that it can save a checkpoint."""

    _END_SIGNAL = signal.SIGTERM

    def __init__(self, spec: ExecSpec, command_pid: int, request: TaskRequest) -> None:
        assert request.durable
        variables = _variables_for(spec, request, request.durable)
        self._is_in_grace = False
        spec = spec._replace(variables={}, fallbacks=())
        super().__init__(spec, command_pid, request._replace(variables=variables))

    def stop(self, reason: str) -> None:
        """The supervisor signals the whole attempt. A shell on a terminal would ignore that."""
        self._is_in_grace, self._kill_at = True, math.inf
        if self._interactive.tty:
            self._signal(signal.SIGHUP)

    def end(self, code: int) -> None:
        super().end(code)
        assert self.exit
        reason = (signal.strsignal(-code) or "") if code < 0 else self._reason
        self.exit = Message(Kind.EXIT, self.exit.number, reason.encode(errors="replace"))

    def _signal(self, number: int) -> None:
        """Many programs take a second SIGTERM as an order to skip their checkpoint."""
        if not (self._is_in_grace and number == signal.SIGTERM):
            super()._signal(number)

    def _kill(self) -> None:
        if not self._is_in_grace:
            self.hang_up("")


def _variables_for(spec: ExecSpec, request: TaskRequest, durable: Durable) -> dict[str, str]:
    """Those that were asked for, but with what gim says of this part and of the task's GPUs."""
    users = users_variables(spec.variables)
    own = {
        name: value
        for name, value in spec.variables.items()
        if name.startswith(("GIM_", "CUDA_")) and name not in users and name != OWN_VARIABLES
    }
    for name in _GPU_LISTS:
        gpus = filter(None, spec.variables.get(name, "").split(","))
        own[name] = ",".join(gpu for n, gpu in enumerate(gpus) if n not in durable.hidden_gpus)
    own["GIM_GPU_COUNT"] = str(len(own["GIM_GPU_UUIDS"].replace(",", " ").split()))
    own |= dict.fromkeys(durable.gpu_variables, own["CUDA_VISIBLE_DEVICES"])
    listed = f"{request.variables.get(OWN_VARIABLES, '')} {listing(own.items())}".strip()
    return {"PATH": spec.variables["PATH"], **request.variables, **own, OWN_VARIABLES: listed}
