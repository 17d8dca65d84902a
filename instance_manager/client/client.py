"""The client: everything that the `gim` command does, from Python.

Its methods are written in calls/, and are shared with `AsyncClient`.
"""

import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Iterator
from pathlib import Path
from types import GenericAlias
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, get_args

from instance_manager.client.calls.every import AllCalls
from instance_manager.client.connection import Connection
from instance_manager.client.driver import BlockingDriver, finish
from instance_manager.client.lease import Lease
from instance_manager.client.options import Reference, WorkloadOptions
from instance_manager.client.stream import Stream
from instance_manager.common.credentials import client_credentials
from instance_manager.v1 import queue_service_pb2 as queue_api
from instance_manager.v1.workload_pb2 import Workload

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    call: Callable[Concatenate[AllCalls, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    """A coroutine as a plain method, with the same parameters and help."""

    @functools.wraps(call)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(call(self._calls, *args, **kwargs))

    method.__module__, method.__qualname__ = __name__, f"Client.{call.__name__}"
    return method


def _iterating(
    call: Callable[Concatenate[AllCalls, P], Stream[T]],
) -> Callable[Concatenate["Client", P], Iterator[T]]:
    """A stream as a generator, with the same parameters and help."""

    @functools.wraps(call)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        stream = call(self._calls, *args, **kwargs)
        try:
            while True:
                yield finish(stream.__anext__())
        except StopAsyncIteration:
            return
        finally:
            finish(stream.aclose())

    returns = GenericAlias(Iterator, get_args(call.__annotations__["return"]))
    vars(method)["__signature__"] = inspect.signature(call).replace(return_annotation=returns)
    method.__annotations__ = {**call.__annotations__, "return": returns}
    method.__module__, method.__qualname__ = __name__, f"Client.{call.__name__}"
    return method


class _Iterated(Stream[T]):
    """An iterator as a stream. Dropping it closes a generator, and so ends that one's call."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = iter(items)

    async def _next(self) -> T | None:
        return next(self._items, None)

    def _hang_up(self) -> None:
        self._items = iter(())


class _CallsOfClient(AllCalls):
    """Where one call uses another, it goes through the client, so that an override is obeyed."""

    def __init__(self, connection: Connection, client: "Client") -> None:
        super().__init__(connection)
        # A cycle would keep a dropped client's channels open until the next collection.
        self._client: Client = weakref.proxy(client)

    async def show(self, workload: Reference) -> Workload:
        return self._client.show(workload)

    async def wait(self, workload: Reference, **options: Any) -> Workload:
        return self._client.wait(workload, **options)

    async def cancel(self, workload: Reference, **options: Any) -> Workload:
        return self._client.cancel(workload, **options)

    def logs(self, workload: Reference, **options: Any) -> Stream[bytes]:
        return _Iterated(self._client.logs(workload, **options))


class Client:
    """Talks to a server. Errors are subclasses of GimError. Safe to share between threads.

    `credentials` is a file; the default is the one that GIM_CREDENTIALS names, or else the
    local server's.
    """

    def __init__(self, credentials: str | os.PathLike[str] | None = None) -> None:
        loaded = client_credentials(credentials)
        self._driver = BlockingDriver(*loaded)
        self._calls = _CallsOfClient(Connection(self._driver, *loaded), self)

    def close(self) -> None:
        finish(self._driver.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def lease(
        self,
        *,
        timeout: float | None = None,
        expires_after: float = 30,
        **options: Unpack[WorkloadOptions],
    ) -> Iterator[Lease]:
        """Wait for GPUs, and hold them for the length of the `with` block.

        Options are those of `submit` that say what to claim. The lease renews itself, and ends
        `expires_after` seconds after this process dies. Raises TimeoutError after `timeout`.
        """
        renewal = finish(self._calls._take_lease(timeout, expires_after, options))
        try:
            yield renewal.held_as(Lease)
        finally:
            finish(self._calls._end_lease(renewal))

    submit = _blocking(AllCalls.submit)
    dry_run = _blocking(AllCalls.dry_run)
    apply = _blocking(AllCalls.apply)
    run = _blocking(AllCalls.run)
    resubmit = _blocking(AllCalls.resubmit)

    show = _blocking(AllCalls.show)
    wait = _blocking(AllCalls.wait)
    cancel = _blocking(AllCalls.cancel)
    cancel_all = _blocking(AllCalls.cancel_all)
    restart = _blocking(AllCalls.restart)
    rollback = _blocking(AllCalls.rollback)
    requeue = _blocking(AllCalls.requeue)
    scale = _blocking(AllCalls.scale)
    logs = _iterating(AllCalls.logs)
    download = _blocking(AllCalls.download)
    exec = _blocking(AllCalls.exec)
    signal = _blocking(AllCalls.signal)
    run_task = _blocking(AllCalls.run_task)
    queue = _blocking(AllCalls.queue)
    watch_workloads = _iterating(AllCalls.watch_workloads)
    hold = _blocking(AllCalls.hold)
    release = _blocking(AllCalls.release)
    update = _blocking(AllCalls.update)

    why = _blocking(AllCalls.why)
    pressure = _blocking(AllCalls.pressure)
    history = _blocking(AllCalls.history)
    usage = _blocking(AllCalls.usage)
    usage_report = _blocking(AllCalls.usage_report)
    reserve = _blocking(AllCalls.reserve)
    reservations = _blocking(AllCalls.reservations)
    unreserve = _blocking(AllCalls.unreserve)

    nodes = _blocking(AllCalls.nodes)
    watch_nodes = _iterating(AllCalls.watch_nodes)
    instances = _blocking(AllCalls.instances)
    watch_instances = _iterating(AllCalls.watch_instances)
    pools = _blocking(AllCalls.pools)
    readings = _blocking(AllCalls.readings)
    top = _blocking(AllCalls.top)
    request_capacity = _blocking(AllCalls.request_capacity)
    cordon = _blocking(AllCalls.cordon)
    uncordon = _blocking(AllCalls.uncordon)
    drain = _blocking(AllCalls.drain)
    remove_node = _blocking(AllCalls.remove_node)
    clear_gpu = _blocking(AllCalls.clear_gpu)
    resume = _blocking(AllCalls.resume)

    instance_state = _blocking(AllCalls.instance_state)
    update_instances = _blocking(AllCalls.update_instances)
    delete_instances = _blocking(AllCalls.delete_instances)

    create_token = _blocking(AllCalls.create_token)
    tokens = _blocking(AllCalls.tokens)
    whoami = _blocking(AllCalls.whoami)
    revoke_token = _blocking(AllCalls.revoke_token)
    create_api_key = _blocking(AllCalls.create_api_key)
    api_keys = _blocking(AllCalls.api_keys)
    revoke_api_key = _blocking(AllCalls.revoke_api_key)
    events = _blocking(AllCalls.events)
    check = _blocking(AllCalls.check)
    prune = _blocking(AllCalls.prune)

    _submit = _blocking(AllCalls._submit)
    _upload = _blocking(AllCalls._upload)
    _explain = _blocking(AllCalls._explain)
    _copy_output = _blocking(AllCalls._copy_output)


def dry_run_file(
    client: Client, path: Path, overrides: dict[str, object]
) -> Iterator[queue_api.Explanation]:
    """What `dry_run` would say of each workload in the file. It is for the command line."""
    from instance_manager.client.request import submissions_in

    submissions = client._upload(submissions_in(path, overrides), dry_run=True)
    names: set[str] = set()
    for position, submission in enumerate(submissions):
        needs_earlier = any(needed.workload in names for needed in submission.spec.dependencies)
        earlier = submissions[:position] if needs_earlier else ()
        yield client._explain(dry_run=submission, earlier=earlier)
        names.add(submission.spec.name)
