"""What becomes of an attempt when the trouble is its node's, and not its own."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final, TypeVar

from instance_manager.agent.attempts.dependencies import AttemptDependencies
from instance_manager.agent.node_health import NodeHealth, describe
from instance_manager.agent.runtime.state_dir import SHORTAGES
from instance_manager.agent.runtime.supervisor_protocol import CANNOT_START, ExitRecord
from instance_manager.common.errors import GimError

RETRY_SECONDS: Final = 0.5

_Subject = TypeVar("_Subject")
_Result = TypeVar("_Result")


class GpuUnavailable(GimError):
    """An attempt was assigned a GPU before the server knew that it was closed or gone."""


async def despite_shortages(health: NodeHealth, step: Callable[[], Awaitable[_Result]]) -> _Result:
    """Run the step. While it fails for lack of descriptors or memory, close the node and retry."""
    while True:
        try:
            return await step()
        except OSError as error:
            if error.errno not in SHORTAGES:
                raise
            health.close(error)
        await asyncio.sleep(RETRY_SECONDS)


async def call_despite_shortages(
    health: NodeHealth, call: Callable[[_Subject], _Result], subject: _Subject
) -> _Result:
    """The same for a plain function that is quick enough for the event loop."""

    async def step() -> _Result:
        return call(subject)

    return await despite_shortages(health, step)


def start_failure(dependencies: AttemptDependencies, error: Exception) -> ExitRecord:
    """Close the node, and return the exit record of an attempt that this error kept from starting.

    Nothing that the agent does before the command runs depends on what the job asked for, so such
    an error is always the node's. The job's own errors come later, in exec.py.
    """
    cause = describe(error)
    dependencies.health.close(OSError(f"cannot start work: {cause}"))
    reason = f"its node cannot start it: {cause}"
    return ExitRecord(dependencies.clock.time(), CANNOT_START, reason, node_fault=True)
