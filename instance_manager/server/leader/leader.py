"""All that a server runs only while it leads. It is built anew for each term."""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Final, NamedTuple

from gim_storage import StorageError
from instance_manager.common.clock import Clock
from instance_manager.common.credentials import Credentials
from instance_manager.common.tasks import first_of
from instance_manager.controller.commands.feasibility import SubmitFeasibility
from instance_manager.controller.commands.job_tokens import running_attempt
from instance_manager.controller.commands.tokens import find_token
from instance_manager.controller.election import FencedStorage
from instance_manager.controller.loop import PASS_SIZE, ControlLoop
from instance_manager.controller.provisioner import Provisioner
from instance_manager.providers.registry import make_provider
from instance_manager.server.agents.log_relay import LogRelay
from instance_manager.server.agents.sessions import Sessions
from instance_manager.server.agents.stream_relay import StreamRelay
from instance_manager.server.auth.authorizer import Authorizer, attempt_ended, unknown_token
from instance_manager.server.config.plugins import Plugins
from instance_manager.server.config.reload import Reloader
from instance_manager.server.files.audit import file_findings
from instance_manager.server.files.references import ReferenceReader
from instance_manager.server.files.sharing import Sharing
from instance_manager.server.files.store import FileStore
from instance_manager.server.files.submits import check_files
from instance_manager.server.files.sweeper import Sweeper
from instance_manager.server.files.trees import Trees
from instance_manager.server.gateways.publisher import Publisher
from instance_manager.server.logs.archive import LogArchive
from instance_manager.server.logs.intake import LogIntake
from instance_manager.server.logs.reading import LogSources
from instance_manager.server.logs.retention import LogRetention
from instance_manager.server.metrics import Metrics
from instance_manager.server.queries.pools import PoolQueries
from instance_manager.server.queries.queue import QueueQueries
from instance_manager.server.services.agent import AgentService
from instance_manager.server.services.cluster import ClusterService
from instance_manager.server.services.files import FileService
from instance_manager.server.services.fleet import FleetService
from instance_manager.server.services.gateway import GatewayService
from instance_manager.server.services.instance import InstanceManagerService
from instance_manager.server.services.queue import QueueService
from instance_manager.server.services.stream import StreamService
from instance_manager.server.services.workload import WorkloadService
from instance_manager.server.snapshot_watcher import SnapshotWatcher
from instance_manager.server.threads import in_thread
from instance_manager.server.transport.watch import Watches
from instance_manager.state.snapshot import tokens_of
from instance_manager.v1.cluster_pb2 import Token

# Open calls are checked against ended attempts at most this often, however busy the store is.
_JOB_CHECK_SECONDS: Final = 0.25


class LeaderDependencies(NamedTuple):
    """What a server hands to each new `Leader`. These outlast a term."""

    reloader: Reloader
    plugins: Plugins
    provider_dir: Path
    contact: Callable[[], Credentials]
    metrics: Metrics
    clock: Clock
    file_store: FileStore
    server_name: str


class Leader:
    """The control loop and the gRPC services for one term, all on that term's fenced store."""

    def __init__(
        self,
        term: FencedStorage,
        dependencies: LeaderDependencies,
        event_loop: asyncio.AbstractEventLoop,
    ) -> None:
        """Blocks while it reads the store."""
        self.term, self._dependencies, config = term, dependencies, dependencies.reloader.first
        plugins, maxima = dependencies.plugins, config.scoring.built_in()
        self.loop = loop = ControlLoop(
            term,
            plugins.scheduler(maxima),
            dependencies.clock,
            not_ready_after=config.not_ready_after,
            lost_after=config.lost_after,
            pass_size=PASS_SIZE,
        )
        for subject, problem in plugins.broken:
            loop.set_aside.note_plugin(subject, problem, math.inf)
        loop.configure(dependencies.reloader.applied)
        loop.workloads.feasibility = SubmitFeasibility(
            loop.cluster, lambda: loop.config, dependencies.reloader.newest
        )
        loop.provisioner = Provisioner(
            loop.cluster,
            dependencies.provider_dir,
            dependencies.contact,
            loop.wake,
            make=functools.partial(make_provider, given=dependencies.reloader.given.providers),
        )
        self.file_store = store = dependencies.file_store
        self.trees = Trees(store, Sharing(term, store, dependencies.server_name), config.files)
        loop.workloads.check_files = functools.partial(check_files, self.trees)
        references = ReferenceReader(term)
        self._sweeper = sweeper = Sweeper(loop.cluster, self.trees, references)
        check_store = functools.partial(file_findings, loop.cluster, store, references, sweeper)
        self.watcher = watcher = SnapshotWatcher(loop.cluster.snapshots, event_loop)
        self._watches = watches = Watches(term, watcher)
        self._sessions = sessions = Sessions(loop, watcher)
        self.pools = pools = PoolQueries(loop, dependencies.reloader)
        archive = LogArchive(store, config.logs)
        logs = LogSources(LogRelay(watcher, sessions), archive, term)
        self._log_retention = retention = LogRetention(
            term, archive, dependencies.clock, lambda: loop.config.queue.keep_finished
        )
        intake = LogIntake(loop.cluster, archive, retention.wake)
        self.queue_queries = QueueQueries(loop, pools, plugins.scheduler(maxima))
        instances = InstanceManagerService(loop.cluster)
        streams = StreamRelay(sessions)
        self._publisher = Publisher(watcher, loop.gateways, self.queue_queries, dependencies.clock)
        servicers = (
            AgentService(loop, watcher, sessions, logs.nodes, streams, intake),
            ClusterService(loop, loop.provisioner, sessions, dependencies.contact, check_store),
            FileService(loop.cluster, self.trees),
            FleetService(loop, watches, sessions, pools, instances.instances_of),
            GatewayService(loop, self._publisher),
            instances,
            QueueService(loop, self.queue_queries),
            StreamService(loop.cluster, watcher, streams),
            WorkloadService(loop, watcher, watches, logs, self.queue_queries),
        )
        # Each class has the name of the service that it answers.
        self.servicers = {type(servicer).__name__: servicer for servicer in servicers}

    async def token(self, secret: str) -> Token | None:
        # A token made a moment ago may not have come through the feed yet.
        known = find_token(self.loop.cluster, self.watcher.latest, secret)
        return known or find_token(self.loop.cluster, await self.watcher.fresh(), secret)

    @contextlib.asynccontextmanager
    async def running(self, authorizer: Authorizer) -> AsyncIterator[asyncio.Task[None]]:
        """Yields a task that ends only if something breaks."""
        loop, timed = self.loop, self._dependencies.metrics.passes.time
        async with (
            in_thread(lambda stop: self.watcher.follow(stop, loop.wake)),
            in_thread(lambda stop: loop.run(stop, timed), loop.wake),
            in_thread(lambda stop: self._dependencies.reloader.follow(stop, loop.configure)),
            in_thread(self.queue_queries.follow),
            in_thread(self._sweeper.run),
            in_thread(self._log_retention.run, self._log_retention.wake),
        ):
            background = first_of(
                self._sessions.deliver_forever(),
                self._watches.read_forever(),
                self._publisher.run_forever(),
                self._end_revoked_calls(authorizer),
                self._end_calls_of_ended_attempts(authorizer),
            )
            task = asyncio.create_task(background)
            try:
                yield task
            finally:
                task.cancel()
                await asyncio.wait([task])

    async def _end_calls_of_ended_attempts(self, authorizer: Authorizer) -> None:
        while True:
            snapshot = self.watcher.latest
            ended = {
                s
                for s in authorizer.job_secrets()
                if not running_attempt(snapshot.workloads.get, s)
            }
            if ended:
                # An attempt may be newer than the snapshot.
                with contextlib.suppress(StorageError):
                    fresh = await asyncio.to_thread(self.loop.cluster.snapshots.get)
                    ended = {s for s in ended if not running_attempt(fresh.workloads.get, s)}
                    authorizer.end_calls(attempt_ended(), ended.__contains__)
            await asyncio.sleep(_JOB_CHECK_SECONDS)
            await self.watcher.after(snapshot.version)

    async def _end_revoked_calls(self, authorizer: Authorizer) -> None:
        def is_revoked(secret: str) -> bool:
            # One that neither snapshot knows may be newer than both.
            was_known = find_token(self.loop.cluster, before, secret)
            return bool(was_known and not find_token(self.loop.cluster, snapshot, secret))

        snapshot = self.watcher.latest
        while True:
            before, snapshot = snapshot, await self.watcher.after(snapshot.version)
            if tokens_of(before) is not tokens_of(snapshot):
                authorizer.end_calls(unknown_token(), is_revoked)
