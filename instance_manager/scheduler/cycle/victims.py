"""Choosing the fewest attempts to stop, so that more urgent work can start."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from instance_manager.scheduler.queue.policy import QuotaScope, scopes_of
from instance_manager.state.specs import held_gpu_milli, spec_at
from instance_manager.state.workload_lifecycle import is_active, is_service
from instance_manager.v1.workload_pb2 import Replica, Workload

# For work on one node, this many of the likeliest nodes are each tried in full.
_NODES_TRIED: Final = 8


class Victim(NamedTuple):
    """A running replica that could be preempted, and the thousandths of GPUs that it holds."""

    workload: Workload
    replica: Replica
    gpu_milli: int

    @property
    def cost(self) -> tuple[int, int, float, str]:
        """The least urgent, the smallest and the youngest are the cheapest to stop."""
        replica = self.replica
        return self.workload.spec.priority, self.gpu_milli, -replica.placed_at, replica.attempt_id


def spare_replicas(workload: Workload) -> int:
    """How many of its replicas may be preempted."""
    spec = workload.spec
    if not spec.preemptible and not (spec.min_replicas and is_service(workload)):
        return 0
    active = {replica.index for replica in workload.replicas if is_active(replica)}
    return len(active) if spec.preemptible else max(0, len(active) - spec.min_replicas)


def victims_in(
    workloads: Iterable[Workload], counts: Callable[[Replica], bool] = is_active
) -> list[Victim]:
    return [
        Victim(w, replica, held_gpu_milli(spec_at(w, replica.revision), replica.parts))
        for w in workloads
        for replica in w.replicas
        if counts(replica)
    ]


def is_terminating(replica: Replica) -> bool:
    """Whether it is being stopped and will free its claims, which a lost node's may never do."""
    return replica.stop_cause not in (Replica.NOT_STOPPED, Replica.NODE_LOST)


def fewest_victims(
    victims: Sequence[Victim],
    shortfalls: dict[str, int],
    over_quota: Collection[QuotaScope],
    is_one_part: bool,
    suffices: Callable[[Sequence[Victim]], bool],
) -> list[Victim]:
    """The smallest set of victims found that `suffices`; empty if there is none.

    `shortfalls` holds the nodes where a part would fit with all of the victims gone, each with the
    thousandths of GPUs that it lacks now.
    """
    by_node: defaultdict[str, list[Victim]] = defaultdict(list)
    for victim in sorted(victims, key=lambda victim: (-victim.gpu_milli, victim.cost)):
        for part in victim.replica.parts:
            by_node[part.node].append(victim)

    def guess(node: str) -> tuple[int, int, str]:
        count, lacking = 0, shortfalls[node]
        while lacking > 0 and count < len(by_node[node]):
            lacking, count = lacking - by_node[node][count].gpu_milli, count + 1
        return count, min((v.cost[0] for v in by_node[node]), default=0), node

    nodes = sorted((node for node in shortfalls if by_node[node]), key=guess)
    same_scope = [v for v in victims if not set(scopes_of(v.workload)).isdisjoint(over_quota)]

    def attempts() -> Iterator[list[Victim]]:
        yield same_scope
        for node in nodes[:_NODES_TRIED] if is_one_part else ():
            yield by_node[node] + same_scope

    found = [least for some in attempts() if (least := _minimal(allowed_victims(some), suffices))]
    count = 1
    while not found and count < 2 * len(nodes):
        some = [victim for node in nodes[:count] for victim in by_node[node]]
        found = [least] if (least := _minimal(allowed_victims(some + same_scope), suffices)) else []
        count *= 2
    return min(found, key=lambda some: (len(some), max(v.cost for v in some)), default=[])


def allowed_victims(victims: Iterable[Victim]) -> list[Victim]:
    """The victims without repeats, and without those that take a service below its minimum."""
    chosen: dict[str, Victim] = {}
    taken: Counter[str] = Counter()
    spare: dict[str, int] = {}
    for victim in victims:
        key = victim.workload.id
        if key not in spare:
            spare[key] = spare_replicas(victim.workload)
        if victim.replica.attempt_id not in chosen and taken[key] < spare[key]:
            chosen[victim.replica.attempt_id] = victim
            taken[key] += 1
    return list(chosen.values())


def _minimal(victims: list[Victim], suffices: Callable[[Sequence[Victim]], bool]) -> list[Victim]:
    """A subset that still suffices, and from which no victim can be spared; else empty."""
    if not victims or not suffices(victims):
        return []
    by_cost = sorted(victims, key=lambda victim: victim.cost)
    if one := next((victim for victim in by_cost if suffices([victim])), None):
        return [one]
    # Sparing the small ones first leaves the few large ones. Among equals, the urgent and the old.
    for victim in sorted(
        victims, key=lambda v: (v.gpu_milli, -v.cost[0], v.replica.placed_at, v.cost)
    ):
        if suffices(rest := [other for other in victims if other is not victim]):
            victims = rest
    return victims
