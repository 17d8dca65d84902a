"""Putting a server together, and taking it down."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import grpc

from instance_manager.common.channels import SERVER_OPTIONS, is_loopback, split_address
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError
from instance_manager.common.files import lock_data_dir, write_private
from instance_manager.common.folders import default_store, remember_store
from instance_manager.common.nodes import joined
from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.provisioner import Provisioner
from instance_manager.controller.tokens import find_token
from instance_manager.scheduler.chain import Scorer
from instance_manager.scheduler.scheduler import Scheduler
from instance_manager.scheduler.scoring import Maxima
from instance_manager.server.addresses import check_can_listen, reachable_hosts
from instance_manager.server.agent_service import AgentService
from instance_manager.server.config import Config
from instance_manager.server.credential_files import credential_files
from instance_manager.server.feed import Feed
from instance_manager.server.fleet_service import FleetService
from instance_manager.server.insight import Insight
from instance_manager.server.instance_service import RAYS_NAME, InstanceManagerService
from instance_manager.server.logs import LogRelay
from instance_manager.server.pool_reports import PoolReports
from instance_manager.server.queue_service import QueueService
from instance_manager.server.reloading import Reloader
from instance_manager.server.rpc import service_handler
from instance_manager.server.sessions import Sessions
from instance_manager.server.tls import Identity, identity_from_cluster, identity_from_files
from instance_manager.server.workload_service import WorkloadService
from instance_manager.state.restored import is_paused
from instance_manager.v1 import (
    agent_pb2,
    fleet_service_pb2,
    instance_service_pb2,
    queue_service_pb2,
    workload_service_pb2,
)
from instance_manager.v1.cluster_pb2 import Token
from storage import open_storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerSettings:
    data_dir: Path
    listen: str
    store: str = field(default="", repr=False)  # it may hold a password
    config: Path | None = None
    scorers: tuple[Scorer, ...] = ()


class Serving(NamedTuple):
    address: str
    uses_tls: bool
    # Ends only if the server breaks.
    failure: Awaitable[None]


@contextlib.asynccontextmanager
async def serve(settings: ServerSettings) -> AsyncIterator[Serving]:
    """Serve for the length of the block. Work goes on running after it."""
    reloader = Reloader(settings.config)
    config = reloader.first
    host, port = split_address(settings.listen)
    identity = None
    if config.tls and settings.config:
        identity = identity_from_files(config.tls, settings.config.parent)

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(lock_data_dir(settings.data_dir, "server"))
        check_can_listen(host, port)
        storage = stack.enter_context(
            open_storage(settings.store or default_store(settings.data_dir))
        )
        remember_store(settings.data_dir, settings.store)
        if is_paused(storage):
            log.warning(
                "this store was restored: no machine is launched or terminated until `gim resume`"
            )
        maxima = Maxima(**config.scoring.model_dump())
        scheduler = Scheduler(scorers=settings.scorers, maxima=maxima)
        loop = ControlLoop(
            storage, scheduler, not_ready_after=config.not_ready_after, lost_after=config.lost_after
        )
        hosts = reachable_hosts(host)
        advertised = [split_address(address)[0] for address in config.advertise]
        if not identity and not all(map(is_loopback, [host, *advertised])):
            local = ["localhost", "127.0.0.1", "::1", socket.gethostname()]
            identity = identity_from_cluster(loop.cluster, [*hosts, *advertised, *local])

        server = grpc.aio.server(options=SERVER_OPTIONS)
        port = _listen(server, joined(host, port), identity)
        addresses = config.advertise or tuple(joined(name, port) for name in hosts)
        ca = identity.ca.decode() if identity else ""
        files = credential_files(loop.cluster, settings.data_dir, addresses, ca)

        loop.configure(config.fleet())
        our_address = Credentials(addresses, "", ca)
        loop.provisioner = Provisioner(loop.cluster, settings.data_dir, our_address, loop.wake)

        feed = Feed(loop.cluster.snapshots)
        pools = PoolReports(loop, reloader)
        insight = Insight(loop, pools, Scheduler(scorers=settings.scorers, maxima=maxima))
        sessions = _add_services(server, loop, feed, config, pools, insight)
        await server.start()
        stack.push_async_callback(server.stop, None)
        # Last, so that a script which waits for these files finds the server answering.
        for path, credentials in files.items():
            write_private(path, credentials.to_yaml().encode())
        delivery = asyncio.create_task(sessions.deliver_forever())
        stack.callback(delivery.cancel)
        # These stop first, so that our own leaving does not mark every node as not ready.
        stack.enter_context(_thread(lambda stop: feed.follow(stop, loop.wake), loop.wake))
        stack.enter_context(_thread(loop.run, loop.wake))
        stack.enter_context(_thread(lambda stop: reloader.follow(stop, loop.configure), loop.wake))
        stack.enter_context(_thread(insight.follow, loop.wake))
        yield Serving(joined(host, port), identity is not None, delivery)


def _listen(server: grpc.aio.Server, address: str, identity: Identity | None) -> int:
    try:
        if identity is None:
            return server.add_insecure_port(address)
        pair = (identity.key, identity.certificate)
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise GimError(
            f"cannot listen on {address}; choose another address with --listen"
        ) from None


def _add_services(
    server: grpc.aio.Server,
    loop: ControlLoop,
    feed: Feed,
    config: Config,
    pools: PoolReports,
    insight: Insight,
) -> Sessions:
    sessions = Sessions(loop, feed)
    logs = LogRelay(loop.cluster.storage, feed, sessions)
    instances = InstanceManagerService(loop.cluster)
    services = (
        (agent_pb2, AgentService(loop, sessions, logs, config.not_ready_after), ""),
        (fleet_service_pb2, FleetService(loop, feed, sessions, pools, instances.instances_of), ""),
        (instance_service_pb2, instances, ""),
        (instance_service_pb2, instances, RAYS_NAME),
        (workload_service_pb2, WorkloadService(loop, feed, logs, insight), ""),
        (queue_service_pb2, QueueService(loop, insight), ""),
    )

    async def lookup(secret: str) -> Token | None:
        # A token made a moment ago may not have come through the feed yet.
        known = find_token(loop.cluster, feed.latest, secret)
        return known or find_token(loop.cluster, await feed.fresh(), secret)

    server.add_generic_rpc_handlers(
        [
            service_handler(service, servicer, lookup, name)
            for module, servicer, name in services
            for service in module.DESCRIPTOR.services_by_name.values()
        ]
    )
    return sessions


@contextlib.contextmanager
def _thread(work: Callable[[threading.Event], None], wake: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=work, args=(stop,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        wake()
        thread.join()
