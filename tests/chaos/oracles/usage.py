"""A report on usage counts each attempt and each machine once, whatever has failed or been purged.

The check keeps its own account, from the commits, and takes out of it those that a failover loses.
"""

import itertools
import math
from collections import Counter, defaultdict

from instance_manager.controller.cluster import Cluster
from instance_manager.state.ledger.report import usage_report
from instance_manager.state.tables import CHARGES, LEDGER_INDEX
from instance_manager.state.usage import usage_so_far
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.ledger_pb2 import Charge
from instance_manager.v1.queue_service_pb2 import GetUsageReportRequest
from instance_manager.v1.workload_pb2 import Replica
from tests.chaos.records import ENDED, spec_of
from tests.chaos.timeline import MOST_SKEW

_NO_MACHINE = (Instance.QUEUED, Instance.REQUESTED, *ENDED)


class Usage:
    def __init__(self, world):
        self._world, self._records, self._store = world, world.records, world.store
        self._timeline, self._fail = world.timeline, world.timeline.fail
        self._gpus = {}  # by attempt
        # By the version of the commit: the accounts and GPU-seconds of the attempts that it ended,
        # and the instances that it deleted.
        self._ended, self._deleted = defaultdict(list), defaultdict(list)

    def committed(self, before):
        records, version = self._records, self._store.version
        for workload, replica in records.placed:
            spec = spec_of(workload, replica)
            claimed = sum(len(part.claim.gpus) for part in replica.parts)
            share = 1000 if spec.exclusive else spec.resources.gpu_share_milli or 1000
            self._gpus[replica.attempt_id] = claimed * share / 1000
        for workload in records.changed:
            if old := before.workloads.get(workload.id):
                going_on = {replica.attempt_id for replica in _counted(workload)}
                for replica in _counted(old):
                    if replica.attempt_id not in going_on and self._gpus[replica.attempt_id]:
                        held = self._held(replica, self._end_of(workload, replica))
                        self._ended[version].append((_account(workload), held))
        for key in sorted(before.instances.keys() - records.instances.keys()):
            self._deleted[version].append(before.instances[key])

    def lost(self, versions):
        for version in versions:
            self._deleted.pop(version, None)
            if self._ended.pop(version, None):
                self._timeline.note("charge lost in a failover")
        self.check_report()

    def check_report(self):
        # No server's clock is later than this, so the report cuts nothing off.
        now, storage = self._timeline.now + MOST_SKEW, self._store.storage
        snapshot = Cluster(storage).snapshots.get()
        report = usage_report(storage, lambda: snapshot, now, GetUsageReportRequest())
        held = list(itertools.chain(*self._ended.values()))
        for workload in self._records.workloads.values():
            held += [(_account(workload), self._held(r, now)) for r in _counted(workload)]
        listed = [((row.user, row.project), row.held_gpu_seconds) for row in report.gpus]
        charged = [((u.user, u.project), u.gpu_seconds) for u in usage_so_far(snapshot, now, 1)]
        self._compare("GPU-seconds in the report", listed, held)
        self._compare("GPU-seconds in the accounts", charged, held)
        machines = [(row.pool, row.machine_seconds) for row in report.machines]
        self._compare("machine-seconds in the report", machines, self._machine_seconds(now))
        self._timeline.note("usage reported")
        if self._store.tables[LEDGER_INDEX.name]:
            self._timeline.note("usage reported from merged pages")

    def _held(self, replica, until):
        return self._gpus[replica.attempt_id] * max(0, until - replica.placed_at)

    def _end_of(self, workload, replica):
        """The server's time, which must lie between the attempt's last exit and this commit."""
        entry = self._store.tables[CHARGES.name].get(replica.attempt_id)
        end = Charge.FromString(entry.value).end if entry else replica.placed_at
        attempts = (*workload.replicas, *workload.ended, *workload.earlier)
        same = [each for each in attempts if each.attempt_id == replica.attempt_id]
        ends = [max(each.lost_at, part.exit.at) for each in same for part in each.parts]
        if not max(ends, default=0) - 2 * MOST_SKEW <= end <= self._timeline.now + MOST_SKEW:
            self._fail(f"{workload.spec.name} was not charged until its end")
        return end

    def _machine_seconds(self, now):
        deleted, counted_until = list(itertools.chain(*self._deleted.values())), {}
        spans = (_span(each, now) for each in (*deleted, *self._records.instances.values()))
        for start, end, machine, pool in sorted(filter(None, spans)):
            if start < self._world.cloud.made_at[machine] - MOST_SKEW:
                self._fail(f"machine {machine[0]} counts from before it was made")
            if start < counted_until.get(machine, 0) - 2 * MOST_SKEW:
                self._fail(f"machine {machine[0]} counts twice at once")
            counted_until[machine] = end
            yield pool, max(0, end - start)
        if any(_span(instance, now) for instance in deleted):
            self._timeline.note("deleted machine reported")

    def _compare(self, what, found, expected):
        found, expected = _totals(found), _totals(expected)
        for key in sorted(found | expected):
            if not math.isclose(found[key], expected[key], abs_tol=1e-4):
                self._fail(f"{key} has {found[key]} {what}, and used {expected[key]}")


def _counted(workload):
    return [replica for replica in workload.replicas if replica.stop_cause != Replica.NODE_LOST]


def _account(workload):
    return workload.owner, workload.spec.project


def _span(instance, now):
    """From when until when a launched instance had a machine, with that machine and its pool."""
    times = [(e.instance_status, e.timestamp_ns / 1e9) for e in instance.status_history]
    starts = [at for status, at in times if status not in _NO_MACHINE]
    if not instance.HasField("launch") or not starts:
        return None
    end = times[-1][1] if instance.status in ENDED else now
    machine = instance.cloud_instance_id, instance.launch_request_id
    return starts[0], end, machine, instance.instance_type


def _totals(amounts):
    totals = Counter()
    for key, amount in amounts:
        totals[key] += amount
    return totals
