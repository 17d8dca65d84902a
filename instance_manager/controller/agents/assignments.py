"""What each node should be running, worked out from stored state alone."""

import functools
from collections.abc import Iterable, Set
from functools import partial
from typing import Final

from gim_storage import Storage
from instance_manager.common.isolate import WORKLOAD, Isolate, unisolated
from instance_manager.common.nodes import joined, pool_of, quarantine_of
from instance_manager.controller.agents.image_pins import ImagePins
from instance_manager.controller.agents.outputs_and_warnings import add_lead_timer, add_output_files
from instance_manager.controller.cluster import IDENTITY_KEY
from instance_manager.controller.commands.job_tokens import job_token
from instance_manager.controller.holding import hold_only
from instance_manager.reconciler.config import FleetConfig
from instance_manager.scheduler.queue.turns import by_turns
from instance_manager.state.draining import LINGER_SECONDS
from instance_manager.state.snapshot import Snapshot, claims_on, is_frozen, owed_by
from instance_manager.state.specs import needs_preparing, spec_at
from instance_manager.state.tables import CLUSTER, ENVIRONMENTS
from instance_manager.state.workload_lifecycle import environment_key_of, is_active, is_grace_capped
from instance_manager.v1.agent_pb2 import Assignment, Assignments
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Replica, Workload, WorkloadSpec

# Of commands and environments in one set, which then fits gRPC's default limit on a message.
_START_BYTES: Final = 2 * 2**20
_DEFAULTS: Final = FleetConfig()
_UNSTARTED: Final = (Assignment.START, Assignment.WAIT)
_LINGERING_CAUSES: Final = (Replica.REPLACED, Replica.SCALED_DOWN)


def assignments_for(
    storage: Storage,
    snapshot: Snapshot,
    nodes: Iterable[str],
    config: FleetConfig = _DEFAULTS,
    isolate: Isolate = unisolated,
    leaving_out: Set[str] = frozenset(),
) -> dict[str, Assignments]:
    """The set of attempts that each of these nodes should be running, but for those of the
    workloads in `leaving_out`.

    A frozen node, which a damaged workload record may have claims on, gets no set. The damaged
    workload's attempt would be missing from it, and the agent would stop that attempt.
    """
    sets = {n: Assignments(version=snapshot.version) for n in nodes if not is_frozen(snapshot, n)}
    strict = {
        name
        for name in sets
        if (record := snapshot.nodes.get(name))
        and pool_of(record.value.inventory) in config.strict_pools
    }
    for name, wanted in sets.items():
        if (record := snapshot.nodes.get(name)) and record.value.quarantines:
            uuids = (gpu.uuid for gpu in record.value.inventory.gpus)
            wanted.quarantined_gpus.extend(u for u in uuids if quarantine_of(record.value, u))
    starting: list[tuple[Assignment, Workload, Replica, int, str]] = []
    # Each `assignments` is wrapped once, rather than for each attempt.
    lists = {node: each.assignments for node, each in sets.items()}
    holders = {claim.workload_id for node in sets for claim in claims_on(snapshot, node)}
    for workload_id in sorted(holders - leaving_out):
        workload = snapshot.workloads[workload_id].value
        for replica in workload.replicas[:]:
            parts = replica.parts[:]
            for rank, part in enumerate(parts):
                if (node := part.node) in sets and part.state != Part.ENDED:
                    assignment = lists[node].add()
                    assignment.attempt_id, assignment.workload_id = replica.attempt_id, workload_id
                    is_lead_only = len(parts) > 1 and workload.spec.lead_only
                    assignment.action = action = (
                        _lead_only_action(replica, rank)
                        if is_lead_only
                        else _action(replica, part, parts[0] if rank else None)
                    )
                    if node in strict:
                        assignment.stop_over_claim = True
                    assignment.claim.CopyFrom(part.claim)
                    if rank and action != Assignment.STOP:
                        add_lead_timer(assignment, spec_at(workload, replica.revision), parts[0])
                    if replica.HasField("changed_time_limit_seconds"):
                        assignment.time_limit_changed = True
                        _add_limits(assignment, workload.spec, rank, config.queue.max_grace)
                    if len(parts) > 1 and action in _UNSTARTED and _pulls(workload, replica):
                        # All parts pull side by side, and the lead starts once the others have.
                        if not rank and not all(other.prepared_at for other in parts[1:]):
                            assignment.action = Assignment.WAIT
                        starting.append((assignment, workload, replica, rank, node))
                    elif action == Assignment.START:
                        starting.append((assignment, workload, replica, rank, node))
                    elif action == Assignment.STOP:
                        is_draining = _is_draining(snapshot, node)
                        _add_stop(
                            assignment, workload, replica, is_draining, config.queue.max_grace
                        )
    for node, listed in lists.items():
        for workload_id, attempt_id in sorted(owed_by(snapshot, node)):
            listed.add(attempt_id=attempt_id, action=Assignment.COLLECT, workload_id=workload_id)

    starting = by_turns(starting, lambda each: (each[4], each[1].owner))
    keys = [
        environment_key_of(workload, replica.revision) for _, workload, replica, _, _ in starting
    ]
    stored = storage.read({ENVIRONMENTS.name: set(keys)})[0][ENVIRONMENTS.name] if keys else {}
    sent = dict.fromkeys(sets, 0)
    # Jobs that were submitted together mostly have the same.
    decoded = functools.lru_cache(8)(ENVIRONMENTS.decode)
    pins = ImagePins(storage) if keys else None
    identity = functools.cache(partial(CLUSTER.get, storage, IDENTITY_KEY))

    def start(
        key: str, assignment: Assignment, workload: Workload, replica: Replica, rank: int
    ) -> int:
        if entry := stored.get(key):
            assignment.environment.CopyFrom(decoded(entry.value, 0).value)
        _add_launch(assignment, snapshot, workload, replica, rank, config.queue.max_grace)
        if pins and assignment.image:
            assignment.image_digest = pins.digest_for(workload, replica)
        if workload.spec.job_token and (cluster := identity()):
            assignment.job_token = job_token(cluster.value.secret, workload, replica.attempt_id)
        return assignment.ByteSize()

    for key, (assignment, workload, replica, rank, node) in zip(keys, starting, strict=True):
        work = partial(start, key, assignment, workload, replica, rank)
        # Those that do not fit this set get their turn in the ones that follow as these start.
        if sent[node] <= _START_BYTES and (size := isolate(WORKLOAD, workload.id, work)):
            sent[node] += size
        else:
            assignment.action = Assignment.WAIT
    return sets


def _pulls(workload: Workload, replica: Replica) -> bool:
    return needs_preparing(spec_at(workload, replica.revision))


def _is_draining(snapshot: Snapshot, node: str) -> bool:
    record = snapshot.nodes.get(node)
    return record is not None and record.value.HasField("drain")


def _add_stop(
    assignment: Assignment, workload: Workload, replica: Replica, is_draining: bool, cap: float
) -> None:
    """`cap` is the site's `max_grace`."""
    if replica.killed:
        assignment.max_grace_seconds = 0
        return
    spec = spec_at(workload, replica.revision)
    if cap < spec.grace_seconds and (is_draining or is_grace_capped(spec, replica.stop_cause)):
        assignment.max_grace_seconds = cap
    if (
        replica.stop_cause in _LINGERING_CAUSES
        and spec.port
        and not replica.draining_since
        and replica.parts[0].state == Part.RUNNING
    ):
        assignment.linger_seconds = LINGER_SECONDS


def _action(replica: Replica, part: Part, follows: Part | None) -> Assignment.Action.ValueType:
    if not is_active(replica):
        return Assignment.KEEP if replica.drain_deadline else Assignment.STOP
    if part.state == Part.RUNNING:
        return Assignment.KEEP
    return Assignment.WAIT if follows and follows.state == Part.ASSIGNED else Assignment.START


def _lead_only_action(replica: Replica, rank: int) -> Assignment.Action.ValueType:
    """The order is the other way round: the lead starts last, and the others stop when it ends."""
    parts = replica.parts
    if rank and parts[0].state == Part.ENDED:
        return Assignment.STOP
    unstarted = None if rank else next((p for p in parts[1:] if p.state == Part.ASSIGNED), None)
    return _action(replica, parts[rank], unstarted)


def _add_limits(assignment: Assignment, spec: WorkloadSpec, rank: int, max_grace: float) -> None:
    if not (rank and spec.lead_only):  # Such a part starts first, and ends with its lead.
        assignment.time_limit_seconds = spec.time_limit_seconds
    assignment.grace_seconds = spec.grace_seconds
    # The supervisor enforces the time limit by itself, so it must know the cap from the start.
    if max_grace < spec.grace_seconds and is_grace_capped(spec):
        assignment.grace_seconds = max_grace


def _add_launch(
    assignment: Assignment,
    snapshot: Snapshot,
    workload: Workload,
    replica: Replica,
    rank: int,
    max_grace: float,
) -> None:
    spec, parts = spec_at(workload, replica.revision), replica.parts
    assignment.command.extend(spec.command[:])
    if spec.image:
        assignment.image = spec.image
        assignment.mounts.extend(spec.mounts)
    if spec.upload:
        assignment.upload = spec.upload
    if spec.keep:
        trees = {kept.rank: kept.tree_id for kept in workload.kept if kept.index == replica.index}
        assignment.keep.extend(spec.keep)
        assignment.kept_trees.extend(trees.get(each, "") for each in range(len(parts)))
        assignment.rank = rank
    if spec.HasField("interactive"):
        assignment.interactive.CopyFrom(spec.interactive)
    assignment.owner, assignment.owner_is_admin = workload.owner, workload.owner_is_admin
    _add_limits(assignment, spec, rank, max_grace)
    if spec.output or spec.error:
        add_output_files(assignment, spec, workload, replica, rank)
    if spec.HasField("warn_signal"):
        assignment.warn_signal.CopyFrom(spec.warn_signal)
    if rank and spec.lead_only:
        hold_only(assignment)
    assignment.gpu_indexes = spec.gpu_indexes
    if spec.port and not rank:
        assignment.port_variables.append("PORT")
        if spec.HasField("readiness"):
            assignment.readiness.CopyFrom(spec.readiness)
    if (len(parts) > 1 or spec.rendezvous_port) and not rank:
        assignment.port_variables.append("MASTER_PORT PET_MASTER_PORT")
    variables: dict[str, object] = {
        "GIM_WORKLOAD_ID": workload.id,
        "GIM_WORKLOAD_NAME": spec.name,
        "GIM_REPLICA_INDEX": replica.index,
        "GIM_ATTEMPT_ID": replica.attempt_id,
        "GIM_RESTART_COUNT": replica.restarts,
        "GIM_NODE": parts[rank].node,
        "GIM_GPU_COUNT": len(gpus := assignment.claim.gpus[:]),
        # CUDA_VISIBLE_DEVICES may hold indexes, and some launchers rewrite it.
        "GIM_GPU_UUIDS": ",".join([gpu.uuid for gpu in gpus]),
    }
    if workload.array_id:
        variables |= {"GIM_ARRAY_ID": workload.array_id, "GIM_ARRAY_INDEX": workload.array_index}
    if spec.lead_only and not rank:  # Its command starts the tasks, so it must know where.
        variables["GIM_NODES"] = ",".join(part.node for part in parts)
        if record := snapshot.nodes.get(parts[0].node):
            variables["GIM_POOL"] = pool_of(record.value.inventory)
    if replica.HasField("gpu_layers"):
        variables["GIM_GPU_LAYERS"] = replica.gpu_layers
        assignment.offloaded_bytes = assignment.claim.memory_bytes - spec.resources.memory_bytes
    if len(parts) > 1:
        lead = parts[0]
        node = snapshot.nodes.get(lead.node)
        address = node.value.inventory.address if node else ""
        gang = {"MASTER_ADDR": address or lead.node, "NODE_RANK": rank, "NNODES": spec.nodes}
        if rank and lead.ports:
            gang["MASTER_PORT"] = lead.ports[-1]
        # torchrun takes the defaults of its flags from variables with this prefix.
        variables |= gang | {f"PET_{name}": value for name, value in gang.items()}
    given = assignment.environment.variables
    for name, value in variables.items():
        given[name] = str(value)
    assignment.own_variables.extend(list(variables))


def endpoints_of(snapshot: Snapshot, workload: Workload) -> list[str]:
    """Where the replicas that can take requests listen."""
    leads = (
        replica.parts[0]
        for replica in sorted(workload.replicas, key=lambda replica: replica.index)
        if replica.ready_at and spec_at(workload, replica.revision).port
    )
    return [
        joined(node.value.inventory.address or lead.node, lead.ports[0])
        for lead in leads
        if lead.ports and (node := snapshot.nodes.get(lead.node)) and node.value.state == Node.READY
    ]
