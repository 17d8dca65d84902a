"""Sending calls to whichever server leads."""

import contextlib
import logging
import random
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Final, TypeVar

import grpc

from instance_manager.client.driver import ClientDriver
from instance_manager.client.failures import (
    MAY_BE_STORED,
    NoEffect,
    NotLeading,
    StoreDown,
    Unanswered,
    no_answer,
    translate_error,
)
from instance_manager.client.leader_search import LeaderSearch
from instance_manager.client.rpc import Rpc
from instance_manager.client.takeover import PendingReply, TakeoverWatch
from instance_manager.common.capabilities import server_capabilities_for
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import Unavailable, WrongState
from instance_manager.common.units import in_words
from instance_manager.v1 import cluster_service_pb2 as cluster_api

log = logging.getLogger(__name__)

T = TypeVar("T")

CALL_SECONDS: Final = 60.0
_REPEAT_SECONDS: Final = 30.0
# This is longer than a standby takes to notice that the leader has gone.
_FAILOVER_SECONDS: Final = 15.0
_LONGEST_PAUSE_SECONDS: Final = 2.0
_JOBS_CALLS: Final = frozenset({"CancelWorkload", "GetWorkload", "RequeueWorkload", "SendSignal"})


class Connection:
    """A client's calls to a cluster's servers. It finds the leader and follows a failover."""

    def __init__(
        self, driver: ClientDriver, credentials: Credentials, jobs: Credentials | None = None
    ) -> None:
        """`jobs` is a job's own credential, which is used for all that it allows."""
        self.driver = driver
        self._by_job = {jobs.job: Connection(driver, jobs)} if jobs else {}
        self._addresses = credentials.addresses
        self._where = " or ".join(credentials.addresses)
        self._metadata = call_metadata(credentials)
        self._leader: str | None = None
        self._methods: dict[tuple[str, Rpc], Any] = {}
        self._watches = {
            address: TakeoverWatch(driver, others, self._metadata)
            for address in self._addresses
            if (others := [each for each in self._addresses if each != address])
        }
        self._stream_addresses: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    async def stop_watching(self) -> None:
        """End the background tasks of a client that has been closed."""
        for connection in (self, *self._by_job.values()):
            for watch in connection._watches.values():
                watch.stop()
        await self.driver.sleep(0)

    def for_exec_in(self, workload: str) -> "Connection":
        return self._by_job.get(workload, self)

    async def call(self, rpc: Rpc, request: Any, timeout: float | None = CALL_SECONDS) -> Any:
        """Make one unary call. If its reply is lost, only a call that reads is sent again."""
        if rpc.name in _JOBS_CALLS and (own := self._by_job.get(request.workload)):
            return await own.call(rpc, request, timeout)

        async def attempt(address: str) -> Any:
            await self._check_capabilities(address, request)
            return await self._send(address, rpc, request, timeout)

        if len(self._addresses) > 1 and rpc.name.startswith(("Get", "List", "Explain", "Check")):
            with contextlib.suppress(Unanswered):
                return await self._on_leader(attempt)
        return await self._on_leader(attempt)

    async def call_until_answered(self, rpc: Rpc, request: Any) -> Any:
        """Make a call that is safe to repeat, and retry it for a while if its reply is lost."""
        try:
            return await self.call(rpc, request)
        except Unanswered:
            deadline, backoff = time.monotonic() + _REPEAT_SECONDS, Backoff(self.driver)
            while time.monotonic() < deadline:
                await backoff.wait()
                try:
                    return await self.call(rpc, request)
                except StoreDown as down:  # An outage may be long, so it is not waited out.
                    raise Unavailable(f"{MAY_BE_STORED}: {down}") from None
                except Unavailable:
                    continue
            raise

    async def open_stream(self, rpc: Rpc, request: Any) -> tuple[Any, Any]:
        """Start a streaming call. Returns the call and its first reply."""

        async def attempt(address: str) -> tuple[Any, Any]:
            await self._check_capabilities(address, request)
            method = rpc.bind(self.driver.channel(address).unary_stream)
            call = method(request, metadata=self._metadata)
            try:
                return call, await self._read_first(address, call)
            except BaseException:
                call.cancel()
                raise

        return await self._on_leader(attempt)

    async def send_stream(self, rpc: Rpc, next_message: Callable[[], Awaitable[Any]]) -> None:
        """Send messages until there is none, to the server that answered last. They cannot be sent
        again, so the caller must begin anew if that one no longer leads."""
        if (address := self._leader) is None:
            raise no_answer(self._where)
        method = rpc.bind(self.driver.channel(address).stream_unary)
        try:
            with self._waiting_on(address) as wait:
                await self.driver.send(method, next_message, wait.begin, metadata=self._metadata)
        except grpc.RpcError as error:
            self._leader = None
            raise translate_error(error, self._where) from None

    async def check_capabilities(self, request: Any) -> None:
        """Raise now what sending this request would, if the leader is too old for it."""
        await self._on_leader(lambda address: self._check_capabilities(address, request))

    async def open_two_way(self, rpc: Rpc, requests: Callable[[], Any]) -> tuple[Any, Any]:
        """As `open_stream`. Each server that is tried gets a new iterator from `requests`."""

        async def attempt(address: str) -> tuple[Any, Any]:
            method = rpc.bind(self.driver.channel(address).stream_stream)
            call = method(requests(), metadata=self._metadata)
            try:
                if first := await self._read_first(address, call):
                    return call, first
                raise Unavailable("the stream was broken off; try again")
            except BaseException:
                call.cancel()
                raise

        return await self._on_leader(attempt)

    async def read(self, call: Any) -> Any:
        """A streaming call's next reply, or None after its last."""
        try:
            return await self._read(call)
        except grpc.RpcError as error:
            self._leader = None
            raise translate_error(error, self._where) from None

    def forget_leader(self) -> None:
        """Make the next call look for the leader, as the one that we knew may be frozen."""
        self._leader = None

    async def _check_capabilities(self, address: str, request: Any) -> None:
        """Refuse to send an option that this server would ignore.

        The answer is not kept: after any reconnection another release may be at the address. Only
        the calls that use a newer option pay for asking.
        """
        if not (needed := server_capabilities_for(request)):
            return
        ask, question = Rpc(cluster_api, "GetCapabilities"), cluster_api.GetCapabilitiesRequest()
        try:
            reply = await self._send(address, ask, question, CALL_SECONDS)
            needed.difference_update(reply.capabilities)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
        if needed:
            raise WrongState(
                f"the server at {self._where} does not support "
                f"{in_words(sorted(needed), 'or')}, so "
                "nothing was sent; upgrade the server"
            )

    async def _send(self, address: str, rpc: Rpc, request: Any, timeout: float | None) -> Any:
        method = self._method(address, rpc)
        options = {"metadata": self._metadata, "timeout": timeout}
        if not self._watches:  # A blocking call that nothing need cancel is quicker this way.
            return await self.driver.call(method, request, **options)
        with self._waiting_on(address) as wait:
            wait.begin(call := self.driver.start(method, request, **options))
            try:
                reply = await self.driver.result(call)
            finally:
                call.cancel()
        self._watches[address].note_reply()
        return reply

    async def _read_first(self, address: str, call: Any) -> Any:
        self._stream_addresses[call] = address
        return await self._read(call)

    async def _read(self, call: Any) -> Any:
        with self._waiting_on(self._stream_addresses[call]) as wait:
            wait.begin(call)
            return await self.driver.read(call)

    @contextlib.contextmanager
    def _waiting_on(self, address: str) -> Iterator[PendingReply]:
        """If another server takes over meanwhile, the call ends as if its connection had broken."""
        watch = self._watches.get(address)
        with watch.waiting() if watch else contextlib.nullcontext(PendingReply()) as wait:
            try:
                yield wait
            except BaseException as error:
                if not (wait.is_cut_short and self.driver.is_cancellation(error)):
                    raise
                self._leader = None
                raise Unanswered(
                    f"the server at {address} was replaced before it answered; {MAY_BE_STORED}"
                ) from None

    def _method(self, address: str, rpc: Rpc) -> Any:
        channel = self.driver.channel(address)
        if (key := (address, rpc)) not in self._methods:
            self._methods[key] = rpc.bind(channel.unary_unary)
        return self._methods[key]

    async def _on_leader(self, attempt: Callable[[str], Awaitable[T]]) -> T:
        """Run `attempt` on the leader. If only standbys answer, wait for one to take over."""
        deadline, backoff = time.monotonic() + _FAILOVER_SECONDS, Backoff(self.driver, longest=0.5)
        while True:
            refusals = []
            search = LeaderSearch(self.driver, self._method, self._addresses, self._leader)
            while address := await search.next_candidate():
                if address != self._leader and self._watches:
                    self._watches[address].note_reply()  # It has answered the search.
                try:
                    self._leader = address
                    return await attempt(address)
                except grpc.RpcError as failure:
                    error = translate_error(failure, self._where)
                if isinstance(error, Unavailable):
                    self._leader = None
                if not isinstance(error, NoEffect):
                    raise error
                refusals.append(error)
            refusal = max(refusals, key=lambda each: each.rank, default=no_answer(self._where))
            if not isinstance(refusal, NotLeading) or time.monotonic() > deadline:
                raise refusal
            await backoff.wait()


class Replies:
    """The replies to a streaming request. A read with no call open sends the request as it is then,
    so a reader that keeps its position in the request can hang up and resume."""

    def __init__(self, connection: Connection, rpc: Rpc, request: Any) -> None:
        self._connection, self._rpc, self.request = connection, rpc, request
        self._call: Any = None

    async def read(self) -> Any:
        """The next reply, or None after the last."""
        if self._call is not None:
            return await self._connection.read(self._call)
        self._call, first = await self._connection.open_stream(self._rpc, self.request)
        return first

    def hang_up(self) -> None:
        if self._call is not None:
            self._call.cancel()
        self._call = None

    # Leaving an `async for` tells the iterator nothing, and grpc.aio would keep the call open.
    __del__ = hang_up


class Backoff:
    """Exponential back-off with jitter, for retrying while a server or a node is unreachable."""

    def __init__(self, driver: ClientDriver, longest: float = _LONGEST_PAUSE_SECONDS) -> None:
        self._driver, self._pause, self._longest = driver, 0.0, longest

    def reset(self) -> None:
        self._pause = 0.0

    async def wait(self) -> None:
        longer = min(max(self._pause * 2, 0.05), self._longest)
        if self._pause < longer == _LONGEST_PAUSE_SECONDS:
            log.warning("the server or the node is away; waiting for it to come back")
        self._pause = longer
        await self._driver.sleep(longer * random.uniform(0.5, 1))
