"""A leaving replica finishes its requests, and an old version restarts with what it asked for."""

from instance_manager.state.tables import GATEWAYS
from instance_manager.v1.workload_pb2 import Part, Replica, WorkloadSpec
from tests.chaos.config import MAX_GRACE
from tests.chaos.timeline import MOST_SKEW

_UNPLANNED = (Replica.NOT_STOPPED, Replica.FAILURE, Replica.NODE_LOST)


class Services:
    def __init__(self, world):
        self._world, self._records, self._timeline = world, world.records, world.timeline
        self._deadlines = {}  # by attempt

    def committed(self, before):
        for workload, replica in self._records.placed:
            if replica.revision != workload.revision:
                self._check_old_version(workload, replica)
        for workload in self._records.changed:
            if workload.spec.kind == WorkloadSpec.SERVICE:
                for replica in workload.replicas:
                    self._follow(replica)

    def signalled(self, process):
        """A failover may lose a commit, and a clock that jumps moves a deadline."""
        world, now = self._world, self._timeline.now
        if not process.is_supervised:  # Its agent stops it at once, leaving or not.
            return
        if (deadline := self._deadlines.get(process.attempt_id)) is None:
            return
        is_busy = world.gateways.has_request_on(process.attempt_id)
        self._timeline.note(f"replica drained {'until its deadline' if is_busy else 'fully'}")
        is_excused = any(self._timeline.counts[k] for k in ("store failover", "clock jumped ahead"))
        if is_busy and now + MOST_SKEW < deadline and not is_excused:
            self._timeline.fail(f"{process.name} got its signal with a request in flight")

    def _follow(self, replica):
        is_whole = not replica.killed and all(p.state == Part.RUNNING for p in replica.parts)
        has_gateway = self._world.store.tables[GATEWAYS.name]
        if replica.stop_cause in _UNPLANNED or not is_whole or not has_gateway:
            self._deadlines.pop(replica.attempt_id, None)
        elif replica.drain_deadline:
            self._deadlines[replica.attempt_id] = replica.draining_since + MAX_GRACE

    def _check_old_version(self, workload, replica):
        self._timeline.note("old version restarted", workload.spec.name)
        if not (spec := workload.earlier_specs.get(replica.revision)):
            self._timeline.fail(f"{workload.spec.name} restarted a version that it has forgotten")
        elif bool(replica.parts[0].claim.gpus[0].memory_bytes) != bool(
            spec.resources.gpu_share_milli
        ):
            self._timeline.fail(f"{workload.spec.name} restarted with another version's claim")
