"""What each user, project and array is running, for quotas and for fair share."""

import math
from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass

from instance_manager.scheduler.queue.policy import QueuePolicy, QuotaScope, scopes_of
from instance_manager.scheduler.resources.node_table import NodeTable
from instance_manager.state.snapshot import Snapshot, usage_records
from instance_manager.state.specs import held_gpu_milli, spec_at
from instance_manager.state.usage import faded
from instance_manager.state.workload_lifecycle import is_service
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Workload


@dataclass(slots=True)
class WorkloadUsage:
    """What one workload runs. It is in integers, so sums do not depend on the order of adding."""

    scopes: tuple[QuotaScope, ...]
    gpu_milli: int
    # The sum of each part's GPUs times the second at which it was placed.
    gpu_milli_starts: int
    is_service: bool = False


def workload_usage(snapshot: Snapshot, workload: Workload) -> WorkloadUsage | None:
    """None if nothing runs. A lost node's claims block that node, but count against nobody."""
    parts = milli = starts = 0
    for replica in workload.replicas:
        spec = spec_at(workload, replica.revision)
        for part in replica.parts:
            node = snapshot.nodes.get(part.node)
            if part.state != Part.ENDED and not (node and node.value.state == Node.LOST):
                parts += 1
                milli += (each := held_gpu_milli(spec, (part,)))
                starts += each * int(replica.placed_at)
    return (
        WorkloadUsage(scopes_of(workload), milli, starts, is_service(workload)) if parts else None
    )


def steady_job_usage(table: NodeTable, workload: Workload) -> WorkloadUsage | None:
    """The fast path for a job of one part that runs on an open node and cannot be preempted.

    That is the commonest record by far, and its usage is all that a scheduler needs of it. For any
    other workload this returns None.
    """
    if len(replicas := workload.replicas) != 1:
        return None
    spec, replica = workload.spec, replicas[0]
    if spec.kind or spec.preemptible or spec.replicas * spec.nodes != 1 or replica.stop_cause:
        return None
    column = table.columns.get(replica.parts[0].node)
    if column is None or not table.infos[column].is_open:
        return None
    milli = held_gpu_milli(spec, replica.parts)
    return WorkloadUsage(scopes_of(workload), milli, milli * int(replica.placed_at))


class UsageIndex:
    """Running totals for each user, project and array, kept up to date between cycles."""

    def __init__(self) -> None:
        self.by_workload: dict[str, WorkloadUsage] = {}
        # By scope: running workloads, thousandths of GPUs, their starts, and services' GPUs.
        self._totals: dict[QuotaScope, list[int]] = {}

    def add(self, workload_id: str, usage: WorkloadUsage) -> None:
        self.by_workload[workload_id] = usage
        self._count(usage, 1)

    def discard(self, workload_ids: Set[str]) -> None:
        for workload_id in self.by_workload.keys() & workload_ids:
            self._count(self.by_workload.pop(workload_id), -1)

    def _count(self, usage: WorkloadUsage, sign: int) -> None:
        for scope in usage.scopes:
            if not (totals := self._totals.get(scope)):
                totals = self._totals[scope] = [0, 0, 0, 0]
            totals[0] += sign
            totals[1] += sign * usage.gpu_milli
            totals[2] += sign * usage.gpu_milli_starts
            totals[3] += sign * usage.gpu_milli * usage.is_service
            if not totals[0]:
                del self._totals[scope]

    def totals(self, scope: QuotaScope) -> list[int]:
        return self._totals.get(scope) or [0, 0, 0, 0]


class CycleUsage:
    """Usage as one cycle sees it: the index, plus that cycle's own placements."""

    def __init__(
        self, usage_index: UsageIndex, snapshot: Snapshot, policy: QueuePolicy, now: float
    ) -> None:
        self.usage_index, self._snapshot, self._policy, self._now = (
            usage_index,
            snapshot,
            policy,
            now,
        )
        self._jobs: Counter[QuotaScope] = Counter()
        self._gpu_milli: Counter[QuotaScope] = Counter()
        self._past: Counter[str] | None = None
        self._recent: dict[str, float] = {}

    def limited(self, scopes: tuple[QuotaScope, ...]) -> list[QuotaScope]:
        if not self._policy.quotas and not scopes[-1].limit:
            return []
        return [scope for scope in scopes if self._policy.quota_of(scope)]

    def add(self, scopes: Iterable[QuotaScope], jobs: int, gpu_milli: int) -> None:
        for scope in scopes:
            self._jobs[scope] += jobs
            self._gpu_milli[scope] += gpu_milli

    def allowance(self, scope: QuotaScope, replica_milli: int, is_running: bool) -> float:
        """How many more replicas of a workload the scope's quota leaves room for."""
        if not (quota := self._policy.quota_of(scope)):
            return math.inf
        jobs, milli = self._used(scope)
        if not is_running and jobs >= quota.running_jobs:
            return 0
        if not replica_milli or quota.gpu_milli == math.inf:
            return math.inf
        return max(0, (quota.gpu_milli - milli) // replica_milli)

    def jobs_left(self, scope: QuotaScope) -> float:
        quota = self._policy.quota_of(scope)
        return max(0, quota.running_jobs - self._used(scope)[0]) if quota else math.inf

    def gpu_milli_left(self, scope: QuotaScope) -> float:
        quota = self._policy.quota_of(scope)
        return quota.gpu_milli - self._used(scope)[1] if quota else math.inf

    def beside_services(self, scope: QuotaScope) -> float:
        """The thousandths of GPUs that the scope's quota leaves once its jobs have ended."""
        quota = self._policy.quota_of(scope)
        return quota.gpu_milli - self.usage_index.totals(scope)[3] if quota else math.inf

    def describe(self, scope: QuotaScope) -> str:
        quota, (jobs, milli) = self._policy.quota_of(scope), self._used(scope)
        assert quota
        used = (("running", jobs, quota.running_jobs, 1), ("GPUs", milli, quota.gpu_milli, 1000))
        limits = [
            f"{n / k:g} of {most / k:g} {what}" for what, n, most, k in used if most < math.inf
        ]
        return f"the {'limit' if scope.limit else 'quota'} of {scope}: {', '.join(limits)}"

    def recent_gpu_seconds(self, user: str) -> float:
        """Recent GPU-seconds, those of running work included."""
        if (known := self._recent.get(user)) is not None:
            return known
        if self._past is None:
            self._past = Counter()
            for _, (entry, _version) in sorted(usage_records(self._snapshot).items()):
                recent = faded(entry, self._now, self._policy.usage_half_life)
                self._past[entry.user] += int(recent)
        _, milli, starts, _ = self.usage_index.totals(QuotaScope("user", user))
        self._recent[user] = self._past[user] + (milli * int(self._now) - starts) / 1000
        return self._recent[user]

    def _used(self, scope: QuotaScope) -> tuple[int, int]:
        jobs, milli, *_ = self.usage_index.totals(scope)
        return jobs + self._jobs[scope], milli + self._gpu_milli[scope]
