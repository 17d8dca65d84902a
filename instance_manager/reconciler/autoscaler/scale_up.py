"""Which machines the waiting work needs: some that exist or are on their way, and new ones."""

from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Final, NamedTuple

from instance_manager.common.amounts import KINDS
from instance_manager.common.capabilities import AGENT_CAPABILITIES
from instance_manager.common.fake_gpus import fake_gpus
from instance_manager.reconciler.autoscaler.refused_pools import RefusedPools
from instance_manager.reconciler.config import FleetConfig, FleetSize, Pool, size_of
from instance_manager.reconciler.instance_counts import InstanceCounts, total
from instance_manager.reconciler.plan_builder import may_launch, pool_state
from instance_manager.scheduler.demand import Demand, PendingDemand, WhatIf, pools_that_fit
from instance_manager.state.instances.lifecycle import STARTING
from instance_manager.state.limits.maxima import MAX_AMOUNT
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import copy_of
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Inventory, Node

# Bounds on one forecast's work. The next one goes on from where its launches leave the fleet.
_MAX_REPLICAS: Final = 5_000
_NEW_MACHINES: Final = 64


class Forecast(NamedTuple):
    """The machines that the waiting work needs, as far as the limits allow."""

    # The nodes and starting instances that waiting work would use.
    wanted: frozenset[str] = frozenset()
    # How many new machines to launch, by pool.
    launches: tuple[tuple[str, int], ...] = ()


def template_node(snapshot: Snapshot, pool: Pool) -> Node:
    """The node that a new machine of the pool is expected to be.

    It copies the last machine that joined, or else has the pool's shape. CPU or RAM that this
    does not state is taken to be enough, and any container to be welcome, until the first machine
    shows otherwise.
    """
    state, launch = pool_state(snapshot, pool), pool.launch
    promised = Inventory(
        gpus=fake_gpus(pool.shape.gpus or "none", ""),
        named_resources=launch.named_resources,
        allowed_mounts=["/"],
    )
    for kind in KINDS:
        setattr(promised, kind.field, getattr(pool.shape, kind.field, 0) or MAX_AMOUNT)
    inventory = state.sample if state.HasField("sample") else promised
    # No real node has a space in its name, so work that names its nodes never fits this one.
    node = Node(name=f"pool {pool.name}", state=Node.READY, inventory=inventory)
    node.inventory.pool = pool.name
    # A machine that joined before an upgrade says nothing of the capabilities added since.
    node.inventory.capabilities[:] = sorted(
        AGENT_CAPABILITIES.keys() - state.lacking_capabilities[:]
    )
    node.inventory.labels.update(launch.labels)
    for slot, gpu in enumerate(node.inventory.gpus):
        gpu.uuid = f"virtual {slot}"
    return node


def launchable_nodes(config: FleetConfig, snapshot: Snapshot) -> Iterator[Node]:
    """The template of each pool that may have a machine."""
    pools = (pool for pool in config.pools.values() if pool.max_machines and not pool.facts.closed)
    return (template_node(snapshot, pool) for pool in pools)


def room_to_grow(counts: InstanceCounts, pool: Pool, fleet: FleetSize, config: FleetConfig) -> int:
    """How many more machines the pool may have. Those that are leaving still cost money, so they
    count towards the limits."""
    in_pool = pool.max_machines - counts.sizes[pool.name].machines
    return int(max(0, min(in_pool, fleet.room_for(size_of(pool.launch), config.limits))))


class ScaleUpEstimator:
    """Works out which machines to launch, by placing the waiting work on the real nodes plus
    virtual ones under the scheduler's own rules."""

    def __init__(self, pending: PendingDemand) -> None:
        self._pending, self._what_if = pending, WhatIf(pending.filters)
        self._refused = RefusedPools()

    def forecast(
        self, snapshot: Snapshot, counts: InstanceCounts, config: FleetConfig, now: float
    ) -> Forecast:
        by_price = sorted(config.pools.values(), key=lambda pool: pool.launch.price_per_hour)
        # A pool whose shape is on its way may yet hold the work, so the dearer ones wait with it.
        known = takewhile(lambda pool: pool.facts.closed or not pool.facts.awaits_shape, by_price)
        available = [pool for pool in known if may_launch(snapshot, pool, now)]
        if self._pending.filters:
            self._add_virtual_nodes(snapshot, counts, config, available)
            self._give_up_refused_pools(snapshot, config)
        forecast = self._within_limits(snapshot, counts, config, available)
        if len(available) == len(by_price):
            return forecast
        # A gang keeps the machines that it has while the pool of its other machines backs off.
        still_open = [pool for pool in by_price if not pool.facts.closed]
        later = self._within_limits(snapshot, counts, config, still_open)
        return forecast._replace(wanted=forecast.wanted | later.wanted)

    def _give_up_refused_pools(self, snapshot: Snapshot, config: FleetConfig) -> None:
        demands: list[Demand] = []

        def collect(demand: Demand) -> bool:
            demands.append(demand)
            return False

        self._pending.offer(collect)
        templates, workloads = (
            list(launchable_nodes(config, snapshot)),
            (d.workload for d in demands),
        )
        promising = pools_that_fit(snapshot, templates, workloads, self._pending.filters)
        given_up = {}
        for demand, pools in zip(demands, promising, strict=True):
            filtering = demand.request.filtering
            if pools:
                self._refused.note(
                    snapshot, filtering, pools, self._what_if.idle_but_refused(demand)
                )
            given_up[filtering] = self._refused.given_up(filtering, config)
        self._refused.keep_only(given_up.keys())
        self._pending.filters.given_up = given_up

    def _within_limits(
        self, snapshot: Snapshot, counts: InstanceCounts, config: FleetConfig, growing: list[Pool]
    ) -> Forecast:
        """If the cheapest pool's machines would exceed a limit of the fleet, try without that pool:
        the work may fit on fewer machines of a more expensive one."""
        wanted: frozenset[str] = frozenset()
        while True:
            new = self._add_virtual_nodes(snapshot, counts, config, growing)
            forecast, met_limit = self._fill(new, total(counts.sizes.values()), config)
            wanted, growing = wanted | forecast.wanted, growing[1:]
            if forecast.launches or not met_limit or not growing:
                return forecast._replace(wanted=wanted)

    def _add_virtual_nodes(
        self, snapshot: Snapshot, counts: InstanceCounts, config: FleetConfig, growing: list[Pool]
    ) -> dict[str, Pool]:
        """Add a virtual node for each machine that is starting, and spare ones for `growing`.

        Starting machines are filled first, then queued ones, then the spare ones in the order of
        `growing`. Returns the pool of each spare node, by name.
        """
        fleet = total(counts.sizes.values())
        virtual: dict[str, Node] = {}
        node_ranks: dict[str, int] = {}
        new: dict[str, Pool] = {}
        widest = self._widest_gang()
        pool_ranks = {pool.name: rank for rank, pool in enumerate(growing, 3)}
        for pool in config.pools.values():
            rank = pool_ranks.get(pool.name, 0)
            room = room_to_grow(counts, pool, fleet, config) if rank else 0
            # No real node has a space in its name.
            spare = [
                f"new {pool.name} {n:05}" for n in range(min(room, max(_NEW_MACHINES, widest)))
            ]
            new |= dict.fromkeys(spare, pool)
            ranks = dict.fromkeys(counts.ids(pool.name, *STARTING), 1) | dict.fromkeys(spare, rank)
            ranks |= dict.fromkeys(counts.ids(pool.name, Instance.QUEUED), 2)
            node_ranks |= ranks
            template = template_node(snapshot, pool) if ranks else Node()
            for name in ranks:
                virtual[name] = copy_of(template)
                virtual[name].name = name
        self._what_if.begin(snapshot, virtual, node_ranks, launchable_nodes(config, snapshot))
        return new

    def _widest_gang(self) -> int:
        widest = 0

        def measure(demand: Demand) -> bool:
            nonlocal widest
            widest = max(widest, demand.at_least * demand.workload.spec.nodes)
            return False

        self._pending.offer(measure)
        return widest

    def _fill(
        self, new: dict[str, Pool], fleet: FleetSize, config: FleetConfig
    ) -> tuple[Forecast, bool]:
        """Place the waiting work. Also returns whether the fleet's limits ruled out a placement."""
        used: set[str] = set()
        unused, replicas, met_limit = dict(new), 0, False

        def accept(names: set[str]) -> bool:
            nonlocal fleet, met_limit
            if added := names & unused.keys():
                grown = fleet.plus(total(size_of(new[name].launch) for name in added))
                if grown.exceeds(config.limits):
                    met_limit = True
                    return False
                fleet = grown
                over_limit = {
                    pool.name
                    for pool in config.pools.values()
                    if not fleet.room_for(size_of(pool.launch), config.limits)
                }
                self._what_if.close(
                    name
                    for name, pool in unused.items()
                    if pool.name in over_limit and name not in added
                )
                for name in added:
                    del unused[name]
            used.update(names)
            return True

        def take(demand: Demand) -> bool:
            nonlocal replicas
            placed = replicas < _MAX_REPLICAS and self._what_if.place(demand, accept)
            replicas += placed
            return bool(placed)

        self._pending.offer(take)
        launches = Counter(new[name].name for name in used & new.keys())
        return Forecast(frozenset(used - new.keys()), tuple(sorted(launches.items()))), met_limit
