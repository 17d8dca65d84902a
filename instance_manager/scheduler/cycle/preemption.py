"""Making room by stopping attempts: others' in a preemption, or a service's own in a roll-out."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from instance_manager.scheduler.cycle.admission import Admitter
from instance_manager.scheduler.cycle.backfill import Backfill
from instance_manager.scheduler.cycle.cache import SchedulerCache
from instance_manager.scheduler.cycle.start_estimate import (
    ReservedCapacity,
    assuming_free,
    free_after_placing,
    free_without,
)
from instance_manager.scheduler.cycle.victims import (
    Victim,
    allowed_victims,
    fewest_victims,
    is_terminating,
    victims_in,
)
from instance_manager.scheduler.placement.filters import NodeFit
from instance_manager.scheduler.placement.offload import smallest_request
from instance_manager.scheduler.plan import Decision, Placement
from instance_manager.scheduler.queue.pending import PendingWorkload
from instance_manager.scheduler.queue.policy import scopes_of
from instance_manager.scheduler.queue.quota import QuotaChecker
from instance_manager.scheduler.queue.usage import CycleUsage
from instance_manager.state.limits.maxima import MAX_GPUS_PER_NODE
from instance_manager.state.limits.records import victims_at_once
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import spec_at
from instance_manager.state.tables import copy_of
from instance_manager.v1.workload_pb2 import Part, Replica, Workload


class Preemptor:
    """Decides, during one cycle, which attempts to stop so that a workload can start.

    It places nothing. The workload is nominated to the nodes, and starts there in a later cycle.
    """

    def __init__(
        self,
        cache: SchedulerCache,
        snapshot: Snapshot,
        usage: CycleUsage,
        quotas: QuotaChecker,
        backfill: Backfill,
        admitter: Admitter,
    ) -> None:
        self._cache, self._table, self._snapshot = cache, cache.table, snapshot
        self._usage, self._quotas = usage, quotas
        self._backfill, self._admitter = backfill, admitter

    def preemption(self, pending: PendingWorkload, victims: Sequence[Victim]) -> Decision:
        """The decision that stops the victims and nominates their nodes."""
        reserved = self._admitter.reserved_against(pending)
        placed = self._trial_without(pending, victims, reserved, pending.diff.at_least)
        first = victims[: victims_at_once([victim.workload for victim in victims])]
        stopped = tuple(sorted((v.workload.id, v.replica.attempt_id) for v in first))
        return Decision(pending.workload.id, preempt=stopped, promised_nodes=_nodes_of(placed))

    def replace_in_place(self, pending: PendingWorkload, old: Replica) -> Decision | None:
        """Stop an old replica before its successor starts, and nominate the nodes that it leaves.

        None if the successor can start beside the old replica with no fewer layers on GPUs, or
        could not start even in its place.
        """
        workload, reserved = pending.workload, self._admitter.reserved_against(pending)
        if workload.promised_nodes:
            return None  # The last one's successor has yet to start.
        (terminating,) = (victim for victim in victims_in([workload]) if victim.replica == old)
        others = copy_of(workload)
        others.replicas.remove(old)
        instead = self._trial_without(replace(pending, workload=others), [terminating], reserved, 1)
        with self._admitter.excluding(reserved):
            beside = (
                self._admitter.trial(pending, [0], 1)
                if self._quotas.allowed_replicas(pending)
                else ()
            )
        if not instead or (beside and not _loses_layers(workload, old, beside[0], instead[0])):
            return None
        stop = ((old.attempt_id, Replica.REPLACED),)
        return Decision(workload.id, stop=stop, promised_nodes=_nodes_of(instead))

    def victims_for(self, pending: PendingWorkload, is_settled: bool) -> list[Victim]:
        """The fewest attempts to preempt for the workload; none if preempting would not help.

        `is_settled` says that this cycle has decided nothing yet, so a refusal can be remembered.
        """
        workload, count, cache = pending.workload, pending.diff.at_least, self._cache
        occasion = workload.spec.priority, self._snapshot.version
        # Requests are waiting for an autoscaled service, so it preempts for all its replicas at
        # once, and for more if its count rises while those victims stop.
        is_burst = workload.spec.HasField("autoscale")
        if cache.preemption_futile_at.get(pending.fit_key) == occasion or (
            not is_burst and (self.victims_remain(workload) or self._awaits_others(workload))
        ):
            return []
        lower = (w for w in cache.preemptible.values() if w.spec.priority < occasion[0])
        if not (victims := victims_in(lower)):
            return []
        request, reserved = (
            smallest_request(pending.request, workload.spec),
            self._admitter.reserved_against(pending),
        )
        if is_burst:
            count = max(count, self._most_replicas_without(pending, victims, reserved))
        if cache.terminating and self._trial_without(pending, [], reserved, count):
            return []  # Attempts that are terminating will free enough already.
        free = NodeFit(self._table, request).free_gpus.sum(axis=0)
        with self._as_if_gone(victims, reserved):
            columns = np.flatnonzero(NodeFit(self._table, request).nodes).tolist()
        if not columns:
            is_lasting = is_settled and not reserved and workload.id in self._snapshot.workloads
            if is_lasting and cache.remembers_refusals:
                cache.preemption_futile_at[pending.fit_key] = occasion
            return []
        # Exclusive work needs every victim on a node gone, however many GPUs are free there.
        needed = MAX_GPUS_PER_NODE + 1 if workload.spec.exclusive else request.gpus
        return fewest_victims(
            victims,
            {self._table.names[c]: 1000 * (needed - int(free[c])) for c in columns},
            self._quotas.exceeded(pending),
            count * workload.spec.nodes == 1,
            lambda some: bool(self._trial_without(pending, some, reserved, count)),
        )

    def victims_remain(self, workload: Workload) -> bool:
        """Whether any attempt that the workload has preempted is still stopping."""
        return any(
            replica.attempt_id in workload.victims
            for victim_id in set(workload.victims.values())
            if (record := self._snapshot.workloads.get(victim_id))
            for replica in record.value.replicas
            if replica.stop_cause != Replica.NODE_LOST
        )

    def _awaits_others(self, workload: Workload) -> bool:
        """Whether it has preempted before, and any attempt is still stopping on its nodes.

        It could not start before those have ended. Placing a gang is greedy, so its nomination may
        not cover the room that it made, and it would preempt whatever started there without end.
        """
        nodes = set(workload.promised_nodes)
        return bool(nodes) and any(
            part.node in nodes and part.state != Part.ENDED
            for victim in victims_in(self._cache.terminating.values(), is_terminating)
            for part in victim.replica.parts
        )

    def _most_replicas_without(
        self, pending: PendingWorkload, gone: Sequence[Victim], reserved: Sequence[ReservedCapacity]
    ) -> int:
        with self._as_if_gone(allowed_victims(gone), reserved):
            most = int(min(len(pending.diff.missing), self._quotas.allowed_replicas(pending)))
            return len(self._admitter.trial(pending, range(most), 1)) if most else 0

    def _trial_without(
        self,
        pending: PendingWorkload,
        gone: Sequence[Victim],
        reserved: Sequence[ReservedCapacity],
        count: int,
    ) -> tuple[Placement, ...]:
        with self._as_if_gone(gone, reserved):
            is_allowed = self._quotas.allowed_replicas(pending) >= count
            return self._admitter.trial(pending, range(count), count) if is_allowed else ()

    @contextlib.contextmanager
    def _as_if_gone(
        self, victims: Sequence[Victim], reserved: Sequence[ReservedCapacity]
    ) -> Iterator[None]:
        """Within the block, these attempts and all that are terminating count as ended."""
        table = self._table
        gone = [*victims, *victims_in(self._cache.terminating.values(), is_terminating)]
        # A nomination takes its own parts and no more, so others can preempt beside it.
        nominated = [one for one in reserved if one.is_nomination]
        with contextlib.ExitStack() as undo:
            for workload, _, gpu_milli in gone:
                scopes, is_last = scopes_of(workload), len(workload.replicas) == 1
                self._usage.add(scopes, -is_last, -gpu_milli)
                undo.callback(self._usage.add, scopes, is_last, gpu_milli)
            freed = free_without(table, self._backfill.claims_on, [v.replica for v in gone])
            undo.enter_context(assuming_free(table, freed))
            undo.enter_context(
                assuming_free(table, free_after_placing(table, table.free, nominated))
            )
            undo.enter_context(
                self._admitter.excluding([one for one in reserved if not one.is_nomination])
            )
            yield


def _nodes_of(placed: Sequence[Placement]) -> tuple[str, ...]:
    return tuple(sorted({part.node for one in placed for part in one.parts}))


def _loses_layers(workload: Workload, old: Replica, beside: Placement, instead: Placement) -> bool:
    """Whether starting beside the old replica would needlessly cost it layers on GPUs."""
    layers, had = workload.spec.layers, spec_at(workload, old.revision).layers
    as_before = layers * old.gpu_layers // had if had else layers
    return (beside.gpu_layers or 0) < min(as_before, instead.gpu_layers or 0)
