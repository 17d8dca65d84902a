"""Working on a job's files as the job's account, off the event loop."""

import asyncio
import errno
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from instance_manager import syscalls
from instance_manager.agent.runtime import exec_spec
from instance_manager.v1.agent_pb2 import Assignment

# A user, a group and further groups. None is the agent's own account.
Account = tuple[int, int, list[int]] | None

_Result = TypeVar("_Result")


async def account_for(assignment: Assignment) -> Account:
    """Raises PermissionDenied if the owner has no account here."""
    return await asyncio.to_thread(lambda: exec_spec.switch_to(exec_spec.account_of(assignment)))


class AccountThread:
    """A thread with an account's rights and none of root's, for use in `async with`.

    It runs functions one at a time, in order. They must import nothing, and start no process or
    thread. Leaving the block waits for the function that is running, even on cancellation, so the
    caller can then close or delete what that function was using.
    """

    def __init__(self, account: Account) -> None:
        self._account = account
        self._executor = ThreadPoolExecutor(1, "account")

    async def __aenter__(self) -> Self:
        try:
            await self.run(self._switch)
        except BaseException:
            self._executor.shutdown(wait=False)
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        idle = asyncio.wrap_future(self._submit(lambda: None))
        self._executor.shutdown(wait=False)
        cancelled = None
        while not idle.done():
            try:
                await asyncio.shield(idle)
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled

    async def run(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        return await asyncio.wrap_future(self._submit(functools.partial(function, *arguments)))

    def run_later(self, clean_up: Callable[[], object]) -> None:
        """Run a function after those before it, and before the block is left, without waiting."""
        self._submit(clean_up)

    def _submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        try:
            return self._executor.submit(work)
        except RuntimeError as error:  # The machine has no room for another thread.
            raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from error

    def _switch(self) -> None:
        if self._account:
            syscalls.switch_thread(*self._account)
