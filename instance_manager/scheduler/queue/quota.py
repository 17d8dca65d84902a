"""What quotas leave each waiting workload in one cycle."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from instance_manager.scheduler.plan import Placement
from instance_manager.scheduler.queue.pending import PendingWorkload, QueueKey, UsageOf
from instance_manager.scheduler.queue.policy import QuotaScope
from instance_manager.scheduler.queue.usage import CycleUsage
from instance_manager.scheduler.resources.request import Request
from instance_manager.state.specs import replica_milli_of
from instance_manager.v1.workload_pb2 import Replica


class QuotaChecker:
    """Applies quotas during one cycle, counting what the cycle itself places."""

    def __init__(
        self, usage: CycleUsage, usage_of: UsageOf, fewest_gpus: Callable[[Request], int]
    ) -> None:
        """`fewest_gpus` gives the GPUs of the smallest node that could take an exclusive part."""
        self._usage, self._usage_of, self._fewest_gpus = usage, usage_of, fewest_gpus
        # By scope: the position and id of the first workload that needs more quota than is left.
        # What is left is saved up for it, or smaller work of the scope would starve it.
        self._saved_for: dict[QuotaScope, tuple[QueueKey, str]] = {}

    def allowed_replicas(self, pending: PendingWorkload) -> float:
        """How many more of its replicas its quotas allow."""
        return min(self._within(pending, scope) for scope in pending.scopes)

    def exceeded(self, pending: PendingWorkload) -> list[QuotaScope]:
        if not self._usage.limited(pending.scopes):
            return []
        at_least = pending.diff.at_least
        return [a for a in pending.scopes if self._within(pending, a) < at_least]

    def replica_milli(self, pending: PendingWorkload) -> int:
        """The least that one replica counts as."""
        spec = pending.workload.spec
        if spec.exclusive and self._usage.limited(pending.scopes):
            return 1000 * self._fewest_gpus(pending.request) * spec.nodes
        return replica_milli_of(spec)

    def fitted(self, pending: PendingWorkload, replicas: int) -> PendingWorkload:
        """Exclusive work under a quota of GPUs, kept off the nodes that have more than each part's
        share of what is left. Any other work is returned as it is."""
        request = pending.request
        if not request.constraints.exclusive:
            return pending
        if (left := min(map(self._usage.gpu_milli_left, pending.scopes))) == math.inf:
            return pending
        most = max(0, left) // (1000 * max(1, replicas) * pending.workload.spec.nodes)
        constraints = request.constraints._replace(most_gpus=most)
        return replace(pending, request=request._replace(constraints=constraints))

    def charge(
        self, pending: PendingWorkload, replicas: int, placed: Sequence[Placement] = ()
    ) -> None:
        milli = replicas * self.replica_milli(pending)
        if placed and pending.request.constraints.exclusive:
            milli = 1000 * sum(len(part.gpus) for one in placed for part in one.parts)
        is_new = pending.workload.id not in self._usage.usage_index.by_workload
        self._usage.add(pending.scopes, is_new, milli)

    def save_up(
        self, pending: PendingWorkload, could_ever_fit: Callable[[PendingWorkload], bool]
    ) -> None:
        """Make later GPU work of the same user or project wait behind this workload.

        Nothing is saved for one that could not start even when all running jobs have ended.
        """
        workload, usage = pending.workload, self._usage
        needed = pending.diff.at_least * self.replica_milli(pending)
        short = [
            scope
            for scope in (self.exceeded(pending) if needed and not workload.replicas else ())
            if scope not in self._saved_for and usage.beside_services(scope) < math.inf
        ]
        is_allowed = short and all(needed <= usage.beside_services(a) for a in pending.scopes)
        if is_allowed and could_ever_fit(pending):
            self._saved_for |= dict.fromkeys(
                short, (pending.queue_key(self._usage_of), workload.id)
            )

    def saved_from(self, pending: PendingWorkload, scope: QuotaScope) -> str:
        """The workload ahead of it for which the scope's GPUs are being saved, if any."""
        saved = self._saved_for.get(scope) if pending.request.may_take_gpus else None
        return saved[1] if saved and saved[0] < pending.queue_key(self._usage_of) else ""

    def _within(self, pending: PendingWorkload, scope: QuotaScope) -> float:
        if self._saved_for and self.saved_from(pending, scope):
            return 0
        workload = pending.workload
        # A job gave up its place in the quota when its node was lost. If the node returns, the
        # attempt that is being stopped there does not win that place back.
        is_running = workload.id in self._usage.usage_index.by_workload and any(
            replica.stop_cause != Replica.NODE_LOST for replica in workload.replicas
        )
        return self._usage.allowance(scope, self.replica_milli(pending), is_running)
