"""A lease expires only after its holder has stopped renewing it for the lease's whole time."""

from instance_manager.v1.workload_pb2 import WorkloadSpec


class Leases:
    def __init__(self, world):
        self._world, self._timeline = world, world.timeline

    def committed(self, before):
        for lease in self._world.records.changed:
            old = before.workloads.get(lease.id)
            is_news = old and not old.HasField("outcome") and lease.reason.startswith("expired")
            if lease.spec.kind == WorkloadSpec.LEASE and is_news:
                self._check_expiry(lease.spec)

    def _check_expiry(self, spec):
        holder = self._world.users.holders[spec.name]
        self._timeline.note("lease expired", spec.name)
        if holder.is_renewing or self._timeline.now < holder.renewed_at + spec.lease_seconds:
            self._timeline.fail(f"{spec.name} expired though its holder renewed it")
