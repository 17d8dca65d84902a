"""What callers are told about pools."""

from collections.abc import Sequence

from instance_manager.common.cancellation import FairLock
from instance_manager.controller.loop import ControlLoop
from instance_manager.reconciler.autoscaler.status import PoolStatusReader
from instance_manager.server.config.reload import Reloader
from instance_manager.state.restore_pause import is_paused
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.fleet_service_pb2 import ListPoolsReply
from instance_manager.v1.workload_pb2 import Workload


class PoolQueries:
    """Answers `gim pools`, and says what the pools are doing for a workload that waits.

    Its methods block, and are safe from any thread.
    """

    def __init__(self, loop: ControlLoop, reloader: Reloader) -> None:
        self._loop, self._reloader = loop, reloader
        self._watcher, self._lock = PoolStatusReader(), FairLock()

    def listing(self) -> ListPoolsReply:
        loop = self._loop
        errors = loop.provisioner.listing_errors if loop.provisioner else {}
        with self._lock:
            pools = self._watcher.statuses(loop.cluster.snapshots.get(), loop.config, errors)
        for pool in pools:
            pool.max_time_seconds = loop.workloads.policy.terms_of(pool.name).max_time
        paused = is_paused(loop.cluster.storage)
        return ListPoolsReply(pools=pools, config_error=self._reloader.error, paused=paused)

    def outlooks(self, snapshot: Snapshot, workloads: Sequence[Workload], now: float) -> list[str]:
        if not workloads or not self._loop.config.pools:
            return [""] * len(workloads)
        if is_paused(self._loop.cluster.storage):
            return ["no machine is launched until `gim resume`"] * len(workloads)
        with self._lock:
            return self._watcher.outlooks(
                snapshot, self._loop.config, workloads, now, self._loop.filters
            )
