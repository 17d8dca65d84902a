"""Starting a server from its parts, and shutting it down."""

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from gim_storage import open_storage
from instance_manager.common.channels import SERVER_OPTIONS, is_loopback, split_address
from instance_manager.common.clock import SteadyClock
from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError, InvalidInput, WrongState
from instance_manager.common.files import lock_data_dir
from instance_manager.common.nodes import joined
from instance_manager.common.paths import default_store, remember_store
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.election import DEFAULT_TIMERS, ElectionTimers
from instance_manager.controller.provisioner import provider_folder
from instance_manager.server.auth.credential_files import CredentialFiles
from instance_manager.server.auth.renewal import RenewedIdentity
from instance_manager.server.auth.tls import Identity, identity_from_cluster
from instance_manager.server.config.given import NOTHING_GIVEN, Given
from instance_manager.server.config.plugins import NO_PLUGINS, Plugins, with_installed
from instance_manager.server.config.reload import Reloader
from instance_manager.server.files.sharing import announce
from instance_manager.server.files.store import FileStore
from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.leader.leader import LeaderDependencies
from instance_manager.server.metrics import Metrics, ObservedStorage
from instance_manager.server.peers import Peers
from instance_manager.server.services.instance import RAYS_NAME
from instance_manager.server.threads import in_thread
from instance_manager.server.transport.addresses import check_can_listen, reachable_hosts
from instance_manager.server.transport.dispatch import service_handler
from instance_manager.server.transport.health import Health
from instance_manager.state.instances.lifecycle import ACTIVE
from instance_manager.state.instances.storage import InstanceStorage
from instance_manager.state.restore_pause import is_paused
from instance_manager.v1 import (
    agent_pb2,
    cluster_service_pb2,
    election_service_pb2,
    file_service_pb2,
    fleet_service_pb2,
    gateway_service_pb2,
    instance_service_pb2,
    queue_service_pb2,
    stream_service_pb2,
    workload_service_pb2,
)

if TYPE_CHECKING:
    from instance_manager.server.web.site import Site

log = logging.getLogger(__name__)

_SERVICES: Final = {
    service.name: service
    for module in (
        agent_pb2,
        cluster_service_pb2,
        file_service_pb2,
        fleet_service_pb2,
        gateway_service_pb2,
        instance_service_pb2,
        queue_service_pb2,
        stream_service_pb2,
        workload_service_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
}


@dataclass(frozen=True)
class ServerSettings:
    """What a server is started with. Settings that can be reloaded are in the config file."""

    data_dir: Path
    listen: str
    store: str = field(default="", repr=False)  # The URL may hold a password.
    config: Path | None = None
    plugins: Plugins = NO_PLUGINS  # those passed in code
    web: str = ""  # The address for the web page and the metrics. Empty turns them off.
    election_timers: ElectionTimers = DEFAULT_TIMERS  # There is no flag: only tests change them.
    given: Given = NOTHING_GIVEN
    metrics: str = ""  # An address for the metrics alone.


class Serving(NamedTuple):
    """A running server's addresses, and a way to wait for it to fail."""

    address: str
    uses_tls: bool
    # This finishes only if the server breaks.
    failure: Awaitable[None]
    web_url: str
    metrics_url: str


@contextlib.asynccontextmanager
async def serve(settings: ServerSettings) -> AsyncIterator[Serving]:
    """Run a server, as leader or standby, for the length of the block. Workloads outlive it."""
    reloader = Reloader(settings.config, settings.given)
    metrics, folder = Metrics(), settings.data_dir
    config = reloader.first
    plugins = with_installed(settings.plugins, config.scoring.installed(), config.filters)
    host, port = split_address(settings.listen)
    configured = None
    if config.tls and settings.config:
        configured = RenewedIdentity(config.tls, settings.config.parent)

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(lock_data_dir(folder, "server"))
        check_can_listen(host, port)
        sites = {
            flag: stack.enter_context(_site(address, folder, flag))
            for flag, address in (("--web", settings.web), ("--metrics", settings.metrics))
            if address
        }
        storage = stack.enter_context(open_storage(settings.store or default_store(folder)))
        remember_store(folder, settings.store)
        if is_paused(storage):
            log.warning(
                "this store was restored: no machine is launched or terminated until `gim resume`"
            )
        cluster = Cluster(ObservedStorage(storage, metrics), SteadyClock())
        if not settings.config and settings.given.pools is None:
            _check_no_pools(cluster)
        hosts = reachable_hosts(host)
        advertised = [split_address(address)[0] for address in config.advertise]

        def identity_for(names: list[str]) -> Callable[[], Identity]:
            if configured:
                return lambda: configured.current
            local = ["localhost", "127.0.0.1", "::1", socket.gethostname()]
            issued = identity_from_cluster(cluster, [*names, *advertised, *local])
            return lambda: issued

        is_local = all(map(is_loopback, [host, *advertised]))
        identity = None if is_local and not configured else identity_for(hosts)
        server = grpc.aio.server(options=SERVER_OPTIONS)
        port = _listen(server, joined(host, port), identity, is_renewed=bool(configured))
        addresses = config.advertise or tuple(joined(name, port) for name in hosts)
        own = Credentials(addresses, "", identity().ca.decode() if identity else "")
        # The lock on the folder keeps any other live server from having this name.
        name = f"{socket.gethostname()}:{folder}".encode(errors="replace").decode()
        peers = Peers(cluster, name, own, is_complete=bool(config.advertise))
        files = CredentialFiles(cluster, folder, peers)

        shared = provider_folder(cluster, folder)
        file_store = FileStore(
            config.files.location(folder),
            cluster.id,
            config.files.min_free,
            metrics.file_store_errors.inc,
        )
        dependencies = LeaderDependencies(
            reloader,
            plugins,
            shared,
            lambda: peers.contact,
            metrics,
            cluster.clock,
            file_store,
            name,
        )
        election_loop = ElectionLoop(cluster, name, dependencies, settings.election_timers)
        metrics.registry.register(election_loop)  # type: ignore[arg-type, unused-ignore]
        _add_services(server, election_loop)
        stack.push_async_callback(server.stop, None)
        failure = await stack.enter_async_context(election_loop.running())
        await server.start()
        urls: dict[str, str] = {}
        if sites:
            from instance_manager.server.web.site import serve_sites

            http = serve_sites(sites, election_loop, cluster, metrics.registry, identity_for)
            urls = await stack.enter_async_context(http)
        stack.callback(peers.leave)
        # These files are written last, so a script that waits for them finds the server ready.
        files.write()
        await stack.enter_async_context(in_thread(files.follow))
        mark = functools.partial(announce, file_store, name, lambda: peers.names)
        await stack.enter_async_context(in_thread(mark))
        if configured:
            await stack.enter_async_context(in_thread(configured.follow))
        yield Serving(
            joined(host, port),
            identity is not None,
            asyncio.shield(failure),
            urls.get("--web", ""),
            urls.get("--metrics", ""),
        )


def _site(address: str, folder: Path, flag: str) -> "contextlib.closing[Site]":
    # A server without a page or metrics should not carry aiohttp in its memory.
    from instance_manager.server.web.site import Site

    return contextlib.closing(Site(address, folder, flag))


def _check_no_pools(cluster: Cluster) -> None:
    """Refuse to start without a config file while a pool has machines.

    With no config there are no pools, so forgetting `--config` would terminate every machine.
    """
    # A damaged record is reported, and left alone, once the server runs.
    with contextlib.suppress(WrongState):
        found, _ = InstanceStorage(cluster.id, cluster.storage).get_instances(status_filter=ACTIVE)
        if pools := sorted({i.instance_type for i in found.values() if i.HasField("launch")}):
            raise InvalidInput(
                f"pool {pools[0]} has launched machines, and there is no --config; give the config "
                "file, or one with `pools: []` to terminate them"
            )


def _listen(
    server: grpc.aio.Server, address: str, identity: Callable[[], Identity] | None, is_renewed: bool
) -> int:
    try:
        if identity is None:
            return server.add_insecure_port(address)
        if is_renewed:
            return server.add_secure_port(address, _renewed_credentials(identity))
        pair = (identity().key, identity().certificate)
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise GimError(
            f"cannot listen on {address}; choose another address with --listen"
        ) from None


def _renewed_credentials(identity: Callable[[], Identity]) -> grpc.ServerCredentials:
    served = identity()

    def configuration() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([(served.key, served.certificate)])

    def if_renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this before each handshake."""
        nonlocal served
        before, served = served, identity()
        return None if served is before else configuration()

    # The stubs do not know that None means no change.
    return grpc.dynamic_ssl_server_credentials(configuration(), if_renewed)  # type: ignore[arg-type]


def _add_services(server: grpc.aio.Server, election_loop: ElectionLoop) -> None:
    def of_leader(name: str) -> object:
        return election_loop.leader().servicers[name]

    (health,) = health_pb2.DESCRIPTOR.services_by_name.values()
    (reflection_api,) = reflection_pb2.DESCRIPTOR.services_by_name.values()
    (election,) = election_service_pb2.DESCRIPTOR.services_by_name.values()
    ours = [service.full_name for service in _SERVICES.values()]
    checker = Health(
        {**dict.fromkeys(["", *ours], election_loop.is_serving), "store": election_loop.has_store}
    )
    reflector = reflection.aio.ReflectionServicer(
        [*ours, election.full_name, health.full_name, reflection_api.full_name]
    )
    instances = _SERVICES["InstanceManagerService"]
    served: list[tuple[Any, Callable[[], object], str]] = [
        *((service, functools.partial(of_leader, name), "") for name, service in _SERVICES.items()),
        (instances, functools.partial(of_leader, instances.name), RAYS_NAME),
        (election, lambda: election_loop.service, ""),
        (health, lambda: checker, ""),
        (reflection_api, lambda: reflector, ""),
    ]
    server.add_generic_rpc_handlers(
        [
            service_handler(service, servicer, election_loop.authorizer, name)
            for service, servicer, name in served
        ]
    )
