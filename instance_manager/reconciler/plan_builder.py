"""Collects one pass's changes to instances, with their effects on nodes and pools."""

from gim_storage import ABSENT
from instance_manager.common.amounts import amounts_of
from instance_manager.common.capabilities import AGENT_CAPABILITIES
from instance_manager.reconciler.backoff import note_early_failure, note_failure, note_join
from instance_manager.reconciler.config import FleetConfig, Pool
from instance_manager.reconciler.launched import Transition
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.instances.lifecycle import (
    DRAINING,
    FINAL,
    HISTORY_LENGTH,
    apply_event,
    status_name,
)
from instance_manager.state.ledger.machines import launch_time, machine_spans
from instance_manager.state.ledger.pages import post
from instance_manager.state.node_transactions import evict_excess, remove_node, save_node
from instance_manager.state.snapshot import Snapshot, claims_on, scaling_of
from instance_manager.state.tables import (
    MAX_TEXT,
    NODES,
    SCALING,
    SCALING_KEY,
    InstanceTable,
    copy_of,
    version_of,
)
from instance_manager.state.transactions import Transaction, merged
from instance_manager.v1.instance_pb2 import WORKER, Instance, InstanceUpdateEvent, LaunchSettings
from instance_manager.v1.node_pb2 import Gpu, Inventory, Node
from instance_manager.v1.pool_pb2 import PoolMemory, Scaling


def pool_state(snapshot: Snapshot, pool: Pool) -> PoolMemory:
    """The pool's stored failures, back-off and sample machine. Do not modify the result.

    What was learned under earlier launch settings is left out.
    """
    record = scaling_of(snapshot)
    known = (record.value.pools.get(pool.name) if record else None) or PoolMemory()
    if known.launch_config_hash == pool.launch_hash:
        return known
    return PoolMemory(
        launch_config_hash=pool.launch_hash, requested_machines=known.requested_machines
    )


def may_launch(snapshot: Snapshot, pool: Pool, now: float) -> bool:
    is_held = pool.facts.closed or pool.facts.awaits_shape
    return not is_held and now >= pool_state(snapshot, pool).retry_at


def minimum_of(snapshot: Snapshot, pool: Pool) -> int:
    wanted = max(pool.min_machines, pool_state(snapshot, pool).requested_machines)
    return min(wanted, pool.max_machines)


class PlanBuilder:
    """Turns the decisions of one reconciler pass into transactions.

    Changes that create an instance or alter a pool's state commit together with the `scaling`
    record. That keeps two controllers from both launching into the same room under a limit.
    """

    def __init__(self, snapshot: Snapshot, config: FleetConfig, now: float) -> None:
        self.snapshot, self.config, self.now = snapshot, config, now
        self._table = InstanceTable(snapshot.cluster_id)
        self._transactions: list[Transaction] = []
        # These land together with the scaling record, or not at all.
        self._guarded: list[Transaction] = []
        self._pool_states: dict[str, PoolMemory] = {}
        self._workloads: set[str] = set()
        self.touched: set[str] = set()
        # Whether any instance is created, changes its status or stops counting towards limits.
        self.has_transitions = False

    def transactions(self) -> list[Transaction]:
        if not self._guarded:
            return self._transactions
        record = scaling_of(self.snapshot)
        scaling = copy_of(record.value) if record else Scaling()
        for name, state in self._pool_states.items():
            scaling.pools[name].CopyFrom(state)
        guard = SCALING.put(SCALING_KEY, scaling), SCALING.at(SCALING_KEY, version_of(record))
        return [
            *self._transactions,
            merged([*self._guarded, Transaction((guard[0],), (guard[1],))]),
        ]

    def add(self, instance_id: str, *transactions: Transaction, guarded: bool = False) -> None:
        self.touched.add(instance_id)
        (self._guarded if guarded else self._transactions).append(merged(transactions))

    def put(self, instance: Instance) -> Transaction:
        key = instance.instance_id
        before, writes = self.snapshot.instances.get(key), [self._table.put(key, instance)]
        # A registered machine's events are those of its node.
        if not instance.registered and not (before and before.value.status == instance.status):
            status, why = status_name(instance.status).lower(), instance.status_history[-1].details
            writes += event(self.now, SYSTEM, "instance", key, status, why).writes
        return Transaction(tuple(writes), (self._table.at(key, version_of(before)),))

    def delete(self, instance: Instance) -> None:
        key = instance.instance_id
        writes = (self._table.delete(key), *post(machine_spans(instance, self.now), key))
        self.add(key, Transaction(writes, (self._table.at(key, instance.version),)))

    def create(
        self,
        instance_id: str,
        pool: str,
        launch: LaunchSettings,
        launch_hash: str,
        transition: Transition,
        tag: str = "",
    ) -> None:
        """Create an instance. `tag` is the instance id that its machine is tagged with, if that
        is not its own."""
        blank = Instance(instance_id=instance_id, instance_type=pool, launch_request_id=tag)
        instance = apply_event(None, _event(blank, transition, upsert=True), int(self.now * 1e9))
        instance.launch.CopyFrom(launch)
        instance.launch_config_hash = launch_hash
        self.has_transitions = True
        self.add(instance_id, self.put(instance), guarded=True)

    def apply(self, instance: Instance, transition: Transition) -> None:
        """Change the instance's status, and update its node and its pool's state to match."""
        name, self.has_transitions = instance.instance_id, True
        record = self.snapshot.nodes.get(name)
        node = record.value if record else None
        if transition.status in FINAL and not self._prepare_removal(name):
            return
        after = apply_event(instance, _event(instance, transition), int(self.now * 1e9))
        after.retry_at = transition.retry_at
        if len(after.status_history) == HISTORY_LENGTH:  # Its oldest entries are being dropped.
            after.launched_at = launch_time(instance)
        after.failed_launches += transition.launch_failed
        if transition.retry_at or transition.back_off:
            after.error = transition.why[:MAX_TEXT]
        elif transition.status == Instance.ALLOCATED:
            after.error = ""
        if node and transition.status == Instance.RUNNING:
            after.error, after.internal_ip = "", node.inventory.address
        changes_pool = self._update_pool_state(instance, transition, node)
        self.add(
            name,
            self.put(after),
            self._node_transaction(instance, node, transition),
            guarded=changes_pool,
        )

    def write_off(self, instance: Instance) -> None:
        """Give up the node and the work of a machine that is shutting down. Its record stays."""
        name, self.has_transitions = instance.instance_id, True
        if self._prepare_removal(name):
            after = copy_of(instance)
            after.shutting_down, after.error = True, ""
            self.add(name, self.put(after), self._node_removal(name))

    def _prepare_removal(self, name: str) -> bool:
        """Returns whether the node can be removed now. If not, a later pass decides again."""
        if not self._may_evict(name):
            self.touched.add(name)
            return False
        if excess := evict_excess(self.snapshot, name, self.now):
            self.add(name, excess)
        return not excess

    def _node_removal(self, name: str) -> Transaction:
        if name in self.snapshot.nodes:
            return remove_node(self.snapshot, name, self.now)
        return Transaction((), (NODES.at(name, ABSENT),))

    def _may_evict(self, name: str) -> bool:
        """Two transactions of one plan must not rewrite the same workload, so the second waits for
        the next pass."""
        held = {claim.workload_id for claim in claims_on(self.snapshot, name)}
        is_free, self._workloads = self._workloads.isdisjoint(held), self._workloads | held
        return is_free

    def _node_transaction(
        self, instance: Instance, node: Node | None, transition: Transition
    ) -> Transaction:
        """The change to the instance's node, which is cordoned unless the instance is RUNNING.

        Cordoning compares the node's guard. A placement therefore either commits first and is seen
        by the next pass, or does not commit.
        """
        if node is None or transition.status in FINAL:
            return self._node_removal(instance.instance_id)
        after = copy_of(node)
        if transition.status == Instance.RUNNING and instance.status == Instance.STOP_REQUESTED:
            after.ClearField("drain")
        elif transition.status in DRAINING and not after.drain.HasField("deadline"):
            after.drain.deadline = self.now + self.config.timeouts.drain
        # An operator may have drained it while it was starting.
        after.cordoned = transition.status != Instance.RUNNING or after.HasField("drain")
        return save_node(self.snapshot, after)

    def _update_pool_state(
        self, instance: Instance, transition: Transition, node: Node | None
    ) -> bool:
        """Note the pool's failure or success. Returns whether that changes anything."""
        pool = self.config.pools.get(instance.instance_type)
        if not pool or pool.launch_hash != instance.launch_config_hash:
            return False
        stored = pool_state(self.snapshot, pool)
        state = copy_of(self._pool_states.get(pool.name, stored))
        if transition.back_off:
            note_failure(state, transition.why[:MAX_TEXT], transition.back_off, self.now)
        elif transition.failed_early:
            note_early_failure(state, self.snapshot, instance, transition.why[:MAX_TEXT], self.now)
        elif (
            node and transition.status == Instance.RUNNING and instance.status == Instance.ALLOCATED
        ):
            state.sample.CopyFrom(_sample(node.inventory))
            state.lacking_capabilities[:] = sorted(
                AGENT_CAPABILITIES.keys() - node.inventory.capabilities[:]
            )
            note_join(state, self.now)
        if state == stored:
            return False
        self._pool_states[pool.name] = state
        return True


def _sample(inventory: Inventory) -> Inventory:
    """The inventory without what is particular to this machine, such as its GPUs' UUIDs."""
    sample = Inventory(
        admins_only=inventory.admins_only,
        allowed_mounts=inventory.allowed_mounts,
        gpus=[
            Gpu(
                memory_bytes=g.memory_bytes,
                model=g.model,
                unified_memory=g.unified_memory,
                mig_parent="a card" * bool(g.mig_parent),
            )
            for g in inventory.gpus
        ],
    )
    amounts_of(inventory).write_to(sample)
    return sample


def _event(instance: Instance, transition: Transition, upsert: bool = False) -> InstanceUpdateEvent:
    name = instance.instance_id
    return InstanceUpdateEvent(
        instance_id=name,
        new_instance_status=transition.status,
        details=transition.why[:MAX_TEXT],
        upsert=upsert,
        instance_type=instance.instance_type,
        cloud_instance_id=transition.machine_id or instance.cloud_instance_id,
        node_kind=WORKER,
        launch_request_id=instance.launch_request_id or name,
        ray_node_id=name if transition.status == Instance.RUNNING else "",
    )
