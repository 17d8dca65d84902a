"""Ending the calls that wait on a frozen leader, once another server has taken over."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import grpc

from instance_manager.client.driver import ClientDriver
from instance_manager.client.rpc import Rpc
from instance_manager.common.channels import ASK_STANDBY_AGAIN_SECONDS

# The other servers are asked only about a call that has waited this long, which few do.
_PATIENCE_SECONDS: Final = 0.5


@dataclass(eq=False)
class PendingReply:
    """One wait for a reply."""

    call: Any = None
    began_at: float = field(default_factory=time.monotonic)
    is_cut_short: bool = False

    def begin(self, call: Any) -> None:
        self.call = call


class TakeoverWatch:
    """Cancels the calls that wait on one server, if one of the others takes over from it.

    It runs in the background, and only while some call waits.
    """

    def __init__(self, driver: ClientDriver, others: Sequence[str], metadata: object) -> None:
        self._driver, self._others, self._metadata = driver, others, metadata
        self._heard_at = time.monotonic()
        self._lock = threading.Lock()
        self._waits: set[PendingReply] = set()
        self._cancel: Callable[[], object] | None = None

    def note_reply(self) -> None:
        """The server has just answered, so only a later takeover can have replaced it."""
        self._heard_at = time.monotonic()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[PendingReply]:
        with self._lock:
            self._waits.add(wait := PendingReply())
            self._cancel = self._cancel or self._driver.spawn(self._run(), "gim-takeover-watch")
        try:
            yield wait
        finally:
            with self._lock:
                self._waits.remove(wait)

    def stop(self) -> None:
        if cancel := self._cancel:
            cancel()

    async def _run(self) -> None:
        answers = self._driver.new_queue()
        # By address: the open call, and when a call that failed may be made again.
        asked: dict[str, Any] = {}
        retry_at = dict.fromkeys(self._others, 0.0)
        try:
            while True:
                answered = await self._driver.get(answers, _PATIENCE_SECONDS)
                with self._lock:
                    if not (waits := list(self._waits)):
                        self._cancel = None
                        return
                now = time.monotonic()
                overdue = [w for w in waits if w.call and now - w.began_at >= _PATIENCE_SECONDS]
                if answered and await self._has_taken_over(asked.pop(answered)):
                    for wait in overdue:
                        wait.is_cut_short = True
                        wait.call.cancel()
                elif answered:
                    retry_at[answered] = now + ASK_STANDBY_AGAIN_SECONDS
                elif overdue:
                    due = [a for a in self._others if a not in asked and retry_at[a] <= now]
                    asked |= {address: self._ask(address, answers) for address in due}
        except ValueError:
            pass  # The client has been closed.
        finally:
            for call in asked.values():
                call.cancel()

    def _ask(self, address: str, answers: Any) -> Any:
        """The address is put in `answers` when the call ends."""
        from instance_manager.v1 import election_service_pb2 as api  # Few commands get this far.

        method = Rpc(api, "WaitForTakeover").bind(self._driver.channel(address).unary_unary)
        request = api.WaitForTakeoverRequest(within_seconds=time.monotonic() - self._heard_at)
        call = self._driver.start(method, request, metadata=self._metadata, wait_for_ready=True)
        call.add_done_callback(lambda _: answers.put_nowait(address))
        return call

    async def _has_taken_over(self, call: Any) -> bool:
        with contextlib.suppress(grpc.RpcError):
            await self._driver.result(call)
            return True
        return False
