"""What a scheduler keeps between cycles."""

from collections.abc import Callable, Hashable, Iterable

from instance_manager.scheduler.cycle.room import RoomIndex
from instance_manager.scheduler.cycle.screening import Parking
from instance_manager.scheduler.cycle.start_estimate import StartEstimator
from instance_manager.scheduler.placement.scorer import ChainedScorer
from instance_manager.scheduler.placement.scoring import Maxima, Scoring
from instance_manager.scheduler.placement.user_filters import Filter, FilterChain
from instance_manager.scheduler.queue.pending import PendingQueue
from instance_manager.scheduler.queue.usage import UsageIndex
from instance_manager.scheduler.queue.waits import Wait
from instance_manager.scheduler.resources.node_table import NodeTable
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Workload


class SchedulerCache:
    """Indexes of the latest snapshot, and what earlier cycles found out about it.

    A fast path is a quicker way to an answer that the general code would give too. With
    `fast_paths` off none is taken, which lets a test check that they change no plan.
    """

    def __init__(
        self,
        maxima: Maxima,
        scorers: tuple[ChainedScorer, ...] = (),
        keeping: tuple[ChainedScorer, ...] = (),
        filters: Iterable[Filter] = (),
        fast_paths: bool = True,
    ) -> None:
        self.fast_paths = fast_paths
        self.table = NodeTable(fast_paths=fast_paths)
        # What the pools' new machines would be.
        self.launchable: Callable[[Snapshot], Iterable[Node]] = lambda snapshot: ()
        self.filters = FilterChain(filters)
        self.table.names_holders = bool(scorers or keeping or self.filters)
        # Without filters, what finds no room will find none until something is freed. A filter may
        # accept a node because work has come to it.
        self.remembers_refusals = fast_paths and not self.filters
        # A strategy's fast paths know nothing of users' filters.
        self.scoring = Scoring(maxima, scorers, fast_paths and not self.filters, keeping)
        self.estimator = StartEstimator(self.table, self.scoring)
        self.queue = PendingQueue()
        # The workloads that wait outside the queue, as room would not help them.
        self.delayed: dict[str, Wait] = {}
        # For `QueueOrder`: the workloads read since it last asked. None stands for all of them.
        self.reread: set[str] | None = None
        # With more different requests than this waiting, it pays to screen them.
        self.screens_above = 200
        self.parking = Parking(self.table)
        self.rooms = RoomIndex(self.table)
        self.usage_index = UsageIndex()
        # The workloads that have replicas which may be preempted.
        self.preemptible: dict[str, Workload] = {}
        # The workloads that have replicas which are being stopped.
        self.terminating: dict[str, Workload] = {}
        # By fit key: the node table's `freed_count` when such work last found no room.
        self.unschedulable_at: dict[Hashable, int] = {}
        # By fit key: the priority, and the snapshot's version, at which preemption could not help.
        self.preemption_futile_at: dict[Hashable, tuple[int, int]] = {}
