"""Answering why a workload waits, and what its owner could do about it."""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Final

from instance_manager.common.amounts import total
from instance_manager.scheduler.cycle.cycle import Cycle
from instance_manager.scheduler.explain.order import ArrayLimits, QueueOrder
from instance_manager.scheduler.explain.reasons import shortfall, trouble_with_parts
from instance_manager.scheduler.placement.placer import Placer
from instance_manager.scheduler.plan import PlacedPart, Placement, add_replica
from instance_manager.scheduler.queue.pending import PendingWorkload, pending_of
from instance_manager.scheduler.queue.policy import QuotaScope
from instance_manager.scheduler.queue.replicas import ReplicaDiff, diff_replicas
from instance_manager.scheduler.resources.node import FreeResources, NodeInfo
from instance_manager.state.claims import ClaimEntry
from instance_manager.state.specs import replica_milli_of
from instance_manager.state.tables import copy_of
from instance_manager.v1.queue_service_pb2 import Explanation
from instance_manager.v1.workload_pb2 import Workload

_SHOWN: Final = 10


class Explainer:
    """Explains why workloads wait, from a finished cycle. They need not be in its snapshot."""

    def __init__(self, finished: Cycle, now: float) -> None:
        self._cycle, self._now = finished, now
        self._snapshot, self._cache = finished.snapshot, finished.cache
        self._placed = {decision.workload_id: decision.place for decision in finished.decisions}
        self._known: dict[Hashable, list[str]] = {}
        self._limits = ArrayLimits(finished)

    def lacks_room(self, workload: Workload) -> bool:
        """Whether more machines would help."""
        pending = self._pending(workload, diff_replicas(self._snapshot, workload, self._now))
        if not pending or self._cycle.quotas.exceeded(pending) or self._limits.holds_back(pending):
            return False
        return bool(self.causes(workload))

    def causes(self, workload: Workload) -> list[str]:
        diff = diff_replicas(self._snapshot, workload, self._now)
        if diff.note or not (pending := self._pending(workload, diff)):
            return list(filter(None, [diff.note or trouble_with_parts(self._snapshot, workload)]))
        if workload.promised_nodes and self._cycle.preemptor.victims_remain(workload):
            return [
                f"the work that it preempted on {', '.join(workload.promised_nodes)} is stopping"
            ]
        if scopes := self._cycle.quotas.exceeded(pending):
            return [self._quota_reason(pending, scope) for scope in scopes]
        if self._limits.holds_back(pending):
            limit = self._cycle.usage.describe(pending.scopes[-1])
            return [f"over {limit}, and earlier members are next"]
        reserved = self._cycle.admitter.reserved_against(pending)
        fitted = self._cycle.quotas.fitted(pending, diff.at_least)
        key = pending.fit_key, fitted.request.constraints.most_gpus, *reserved
        if key not in self._known:
            self._known[key] = self._lack_of_room(fitted)
        causes = list(self._known[key])
        if causes and diff.restore:
            causes[0] = f"no room to restart an old replica: {causes[0]}"
        elif causes and diff.replace:
            causes[0] = f"no room for the next new replica: {causes[0]}"
            causes.append("the old replicas keep running; free some room, or scale it down")
        return causes

    def explanation(self, workload: Workload) -> Explanation:
        reply = Explanation(workload=workload, causes=self.causes(workload))
        pending = self._pending(workload, diff_replicas(self._snapshot, workload, self._now))
        is_left_out = self._limits.holds_back
        if not pending or is_left_out(pending):
            return reply
        if not reply.causes:
            for placement in self._start_now(pending):
                add_replica(reply.preview, placement)
            return reply
        if victims := self._cycle.preemptor.victims_for(pending, is_settled=False):
            ids = ", ".join(sorted({victim.workload.id for victim in victims}))
            reply.causes[:] = [f"it preempts workload {ids}, and starts once that has stopped"]
            return reply
        usage_of, queue_key = self._cycle.usage_of, pending.queue_key(self._cycle.usage_of)
        count, ahead = self._cache.queue.ahead_of(queue_key, usage_of, _SHOWN, is_left_out)
        reply.position = count + 1
        for other in ahead:
            _describe(reply.ahead.add(), other.workload, other.diff.at_least)
        if not self._cycle.quotas.exceeded(pending):
            self._add_estimate(reply, pending)
        self._add_smaller(reply, pending)
        return reply

    def order(self) -> QueueOrder:
        return QueueOrder(self._cycle, self._limits)

    def _quota_reason(self, pending: PendingWorkload, scope: QuotaScope) -> str:
        if other := self._cycle.quotas.saved_from(pending, scope):
            return f"what is left of the quota of {scope} is saved for workload {other}"
        needed = self._cycle.quotas.replica_milli(pending) * pending.diff.at_least / 1000
        more = f", and it needs {needed:g}" * bool(needed and not scope.limit)
        return f"over {self._cycle.usage.describe(scope)}{more}"

    def _pending(self, workload: Workload, diff: ReplicaDiff) -> PendingWorkload | None:
        is_waiting = diff.needs_room and not self._placed.get(workload.id)
        return pending_of(workload, diff, self._cache.filters) if is_waiting else None

    def _start_now(self, pending: PendingWorkload) -> tuple[Placement, ...]:
        admitter, at_least = self._cycle.admitter, pending.diff.at_least
        indexes = pending.diff.missing or [0]
        indexes = indexes[: int(min(self._cycle.quotas.allowed_replicas(pending), len(indexes)))]
        placed = admitter.trial(pending, indexes, at_least)
        return admitter.around(
            admitter.reserved_against(pending), pending, placed, indexes, at_least
        )

    def _lack_of_room(self, pending: PendingWorkload) -> list[str]:
        table, spec, at_least = self._cache.table, pending.workload.spec, pending.diff.at_least
        screen = self._cycle.admitter.screen
        may_fit = not screen or screen.may_fit(pending, at_least)
        if may_fit and self._start_now(pending):
            return []
        if may_fit and (placed := self._cycle.admitter.trial(pending, range(at_least), at_least)):
            used = {table.columns[part.node] for one in placed for part in one.parts}
            reserved = [
                one
                for one in self._cycle.admitter.reserved_against(pending)
                if used & one.caps.keys()
            ]
            return [
                one.reason + _advice(one.needed_at - self._now, spec.grace_seconds)
                for one in reserved
            ]
        placer = Placer(table, pending.workload, pending.request, self._cache.scoring)
        fit_count = placer.most_replicas(at_least)
        reserved = self._cycle.admitter.reserved_against(pending)
        return shortfall(
            self._snapshot, table, pending.request, spec, fit_count, at_least, reserved
        )

    def _add_estimate(self, reply: Explanation, pending: PendingWorkload) -> None:
        backfill, queue_key = self._cycle.backfill, pending.queue_key(self._cycle.usage_of)
        # Even if every node is reserved for others, it helps to know who is in the way.
        clear = backfill.estimate(pending, queue_key)
        if not (planned := clear or backfill.estimate(pending, (False, -(2**32), 0, 0, 0))):
            return
        if clear and self._now <= planned.needed_at < math.inf:
            reply.estimated_start = planned.needed_at
        table, parts = self._cache.table, defaultdict[int, list[PlacedPart]](list)
        for part in (part for placement in planned.placed for part in placement.parts):
            parts[table.columns[part.node]].append(part)
        ends = {
            claim.workload_id: claim.ends_by
            for column in sorted(parts)
            for claim in backfill.claims_on(column)
            if not claim.is_service
            and _is_in_the_way(claim, parts[column], table.infos[column], table.free[column])
        }
        ends.pop(pending.workload.id, None)
        for workload_id, ends_by in sorted(ends.items(), key=lambda item: item[1])[:_SHOWN]:
            holder = self._snapshot.workloads[workload_id].value
            _describe(other := reply.holders.add(), holder, len(holder.replicas) or 1)
            other.ends_by = ends_by if ends_by < math.inf else 0

    def _add_smaller(self, reply: Explanation, pending: PendingWorkload) -> None:
        """Suggest the largest smaller request that could start now."""
        spec = pending.workload.spec
        gpus, nodes = spec.resources.gpus, spec.nodes
        best = 0

        def fails(fewer_gpus: int, fewer_nodes: int) -> bool:
            smaller = copy_of(pending.workload)
            smaller.spec.resources.gpus, smaller.spec.nodes = fewer_gpus, fewer_nodes
            return not self._start_now(pending_of(smaller, pending.diff, self._cache.filters))

        for fewer in range(gpus, 0, -1):
            if fewer * nodes > best:
                most = bisect.bisect_left(range(1, nodes + 1), True, key=partial(fails, fewer))
                if fewer * most > best:
                    best, reply.smaller_gpus, reply.smaller_nodes = fewer * most, fewer, most


def _is_in_the_way(
    claim: ClaimEntry, parts: Sequence[PlacedPart], info: NodeInfo, free: FreeResources
) -> bool:
    """Whether the claim holds some of what the parts that are planned for its node lack there."""
    if claim.is_exclusive or any(part.is_exclusive for part in parts):
        return True
    wanted = [(info.slots[uuid], size) for part in parts for uuid, size in part.gpus]
    if claim.gpus and any(
        free.gpu_free[slot] < size if size else not free.gpu_idle[slot] for slot, size in wanted
    ):
        return True
    lacking = total(part.amounts for part in parts).minus(free.amounts)
    return lacking.minus(claim.amounts) != lacking


def _describe(other: Explanation.Other, workload: Workload, replicas: int) -> None:
    spec = workload.spec
    other.id, other.name, other.owner = workload.id, spec.name, workload.owner
    other.gpus = replica_milli_of(spec) * replicas / 1000


def _advice(seconds_left: float, grace: float) -> str:
    """A hint at the longest time limit that backfill would let start now, or an empty string.

    It is rounded down by a minute or more, so that it still holds when the user follows it.
    """
    minutes = (seconds_left - grace) // 60 - 1 if seconds_left < math.inf else 0
    return f", and a --time of at most {minutes:.0f}m would fit before it" if minutes > 0 else ""
