"""The tables that listings print."""

import shlex
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from instance_manager.cli.output import formatting
from instance_manager.cli.output.attempts import first_failure, print_attempts, run_time
from instance_manager.cli.output.gpus import states_of
from instance_manager.cli.output.held_and_used import idle_note, print_held_and_used
from instance_manager.cli.output.kept_files import kept_facts
from instance_manager.cli.output.render import print_table
from instance_manager.cli.output.serving import serving_facts
from instance_manager.common.amounts import CPU, MEMORY, amounts_of, total
from instance_manager.common.gpu_state import GpuState
from instance_manager.common.nodes import gpu_trouble, pool_of
from instance_manager.common.units import format_duration, format_exit_code, plural
from instance_manager.v1.fleet_service_pb2 import NodeStatus
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.pool_pb2 import PoolStatus
from instance_manager.v1.workload_pb2 import Part, Replica, Workload


def print_queue(workloads: Iterable[Workload]) -> None:
    print_table(
        ("ID", "NAME", "KIND", "OWNER", "STATE", "READY", "GPUS", "AGE", "NODES", "REASON"),
        (
            (
                workload.id,
                formatting.title(workload),
                formatting.enum_field(workload.spec, "kind"),
                workload.owner,
                formatting.enum_field(workload, "state"),
                formatting.ready_count(workload),
                formatting.gpus_asked(workload.spec.resources),
                formatting.age(workload.submitted_at),
                formatting.nodes_used(workload),
                "; ".join(filter(None, (idle_note(workload), workload.reason))),
            )
            for workload in workloads
        ),
    )


def print_workload(workload: Workload) -> None:
    spec, need = workload.spec, workload.spec.resources
    facts = {
        "id": workload.id,
        "name": spec.name,
        "kind": formatting.enum_field(spec, "kind"),
        "owner": workload.owner,
        "project": spec.project,
        "labels": formatting.pairs(spec.labels),
        "state": formatting.enum_field(workload, "state"),
        "reason": workload.reason,
        "flagged": idle_note(workload),
        "exit code": workload.HasField("exit_code") and format_exit_code(workload.exit_code),
        "failed first": first_failure(workload),
        "ready": not (workload.finished_at or workload.members)
        and formatting.ready_count(workload),
        "endpoints": " ".join(workload.endpoints),
        **serving_facts(workload),
        "command": shlex.join(spec.command),
        "image": spec.image,
        "digest": _image_digest(workload),
        "mounts": shlex.join(
            f"{m.source}:{m.target or m.source}{':ro' * m.read_only}" for m in spec.mounts
        ),
        "upload": spec.upload,
        "scratch folder": _scratch_folders(workload),
        **kept_facts(workload),
        "gpus": formatting.gpus_asked(need),
        **{kind.label: n and kind.format(n) for kind, n in amounts_of(need).items()},
        "resources": formatting.pairs(need.named_resources),
        "nodes": spec.nodes > 1 and spec.nodes,
        "takes": spec.exclusive and "each node whole",
        "runs on": spec.lead_only and spec.nodes > 1 and "the lead part only",
        "only on": ",".join(spec.node_names),
        "not on": ",".join(spec.excluded_nodes),
        "priority": spec.priority,
        "time limit": spec.time_limit_seconds and format_duration(spec.time_limit_seconds),
        "by default": formatting.defaults_taken(spec),
        "too long for": " ".join(f"pool {name}" for name in spec.site.excluded_pools),
        "start": spec.start_at and formatting.timestamp(spec.start_at),
        "members": workload.members and f"{workload.members[0]} to {workload.members[-1]}",
        "revision": workload.revision,
        "submitted": formatting.timestamp(workload.submitted_at),
        "finished": workload.finished_at and formatting.timestamp(workload.finished_at),
        "run time": spec.kind != spec.SERVICE and run_time(workload),
    }
    print_table((), ((f"{label}:", fact) for label, fact in facts.items() if fact))
    live = {r.index for r in workload.replicas if r.stop_cause != r.NODE_LOST}
    ended = [r for r in workload.ended if r.index not in live and r.stop_cause != r.SCALED_DOWN]
    rows = [
        (
            f"{replica.index}.{rank}" if len(replica.parts) > 1 else replica.index,
            part.node,
            formatting.part_state(replica, part),
            formatting.gpus_held(part.claim),
            _note(workload, replica, part),
        )
        for replica in sorted((*workload.replicas, *ended), key=lambda replica: replica.index)
        for rank, part in enumerate(replica.parts)
    ]
    if rows:
        print()
        print_table(("REPLICA", "NODE", "STATE", "GPUS", "NOTE"), rows)
    print_held_and_used(workload)
    print_attempts(workload)


def _scratch_folders(workload: Workload) -> str:
    """Those of the live attempts, or else what may be left of the last ones."""
    attempts = workload.replicas or workload.ended
    stored = {(kept.attempt_id, kept.node) for kept in workload.kept if not kept.detail}
    folders = [
        f"{part.scratch_dir} on {part.node}"
        for replica in attempts
        for part in replica.parts
        if part.scratch_dir and (replica.attempt_id, part.node) not in stored  # Such are deleted.
    ]
    listed = ", ".join(folders[:4]) + f" and {len(folders) - 4:,} more" * (len(folders) > 4)
    if not folders or workload.replicas or workload.owed:
        return listed
    # Only the node knows whether anything was written.
    stays = ", which stay for 7 days" * bool(workload.spec.upload)
    return f"{listed} (deleted, except for files that the work wrote there{stays})"


def _image_digest(workload: Workload) -> str:
    current = (r for r in (*workload.replicas, *workload.ended) if r.revision == workload.revision)
    return next((replica.image_digest for replica in current if replica.image_digest), "")


def _note(workload: Workload, replica: Replica, part: Part) -> str:
    is_current, layers = replica.revision == workload.revision, workload.spec.layers
    is_offloaded = replica.HasField("gpu_layers") and replica.gpu_layers < layers
    return (
        part.exit.reason
        or part.detail
        or "over its claim of GPU memory" * part.over_claim
        or f"runs revision {replica.revision}" * (not is_current)
        or f"{replica.gpu_layers} of {layers} layers on GPUs, the rest in RAM" * is_offloaded
    )


def print_nodes(statuses: Collection[NodeStatus]) -> None:
    has_named = any(status.node.inventory.named_resources for status in statuses)
    any_isolates = any(status.node.inventory.isolation for status in statuses)
    any_runtime = any(status.node.inventory.container_runtime for status in statuses)
    header = (
        "NAME",
        "STATE",
        "POOL",
        "GPUS",
        "FREE GPUS",
        "FREE CPUS",
        "FREE MEMORY",
        *["FREE RESOURCES"] * has_named,
        *["ISOLATES"] * any_isolates,
        *["CONTAINERS"] * any_runtime,
        "LABELS",
        "NOTE",
    )
    print_table(
        header, (_node_row(status, has_named, any_isolates, any_runtime) for status in statuses)
    )


def _node_row(
    status: NodeStatus, with_named: bool, with_isolation: bool, with_runtime: bool
) -> tuple[object, ...]:
    inventory, claims = status.node.inventory, [holder.claim for holder in status.holders]
    unusable = [gpu for gpu in inventory.gpus if gpu_trouble(status.node, gpu)]
    # A closed node's GPUs count as free here, because the STATE column says that it is closed.
    free = [
        g for g in inventory.gpus if {*states_of(status, g)} <= {GpuState.FREE, GpuState.CLOSED}
    ]
    out_of_use = f"{plural(len(unusable), 'GPU')} out of use; see `gim gpus`" * bool(unusable)
    trouble = inventory.trouble or inventory.probe_error or inventory.no_gpu_reason
    offered = amounts_of(inventory)
    left = offered.minus(total([amounts_of(claim) for claim in claims]))
    spare = dict(left.named)
    named = {name: f"{spare.get(name, 0)}/{n}" for name, n in inventory.named_resources.items()}
    return (
        status.node.name,
        formatting.node_state(status.node),
        pool_of(inventory),
        formatting.gpus_offered(inventory.gpus),
        f"{len(free)}/{len(inventory.gpus)}",
        f"{CPU.format(left.cpu_milli)}/{CPU.format(offered.cpu_milli)}",
        MEMORY.format(left.memory_bytes),
        *[formatting.pairs(named) or "-"] * with_named,
        *[",".join(inventory.isolation) or "-"] * with_isolation,
        *[inventory.container_runtime or "-"] * with_runtime,
        formatting.pairs(inventory.labels) or "-",
        "; ".join(filter(None, [*_why_closed(status.node), trouble or out_of_use])),
    )


def _why_closed(node: Node) -> Iterator[str]:
    if node.cordoned:
        yield node.cordon_reason
    if node.state != Node.READY and node.last_heard_at:
        yield f"last heard {formatting.age(node.last_heard_at)} ago"
    if node.state != Node.READY and node.last_heard_before:
        yield f"last heard over {formatting.age(node.last_heard_before)} ago"


def print_pools(pools: Collection[PoolStatus]) -> None:
    any_limit = any(pool.max_time_seconds for pool in pools)
    print_table(
        (
            "NAME",
            "PROVIDER",
            "GPUS",
            "MIN",
            "MAX",
            "STARTING",
            "RUNNING",
            "LEAVING",
            "COST/H",
            *["MAX TIME"] * any_limit,
            "ERROR",
        ),
        (
            (
                pool.name,
                pool.provider or ("(removed)" if pool.removed else "-"),
                pool.gpus or "-",
                *((pool.min_machines, pool.max_machines) if pool.provider else "--"),
                pool.starting,
                pool.running,
                pool.leaving,
                f"{pool.cost_per_hour:.2f}",
                *[format_duration(t) if (t := pool.max_time_seconds) else "-"] * any_limit,
                pool.error + _next_try(pool.retry_at),
            )
            for pool in pools
        ),
    )


def print_instances(instances: Iterable[Instance]) -> None:
    def row(instance: Instance) -> tuple[object, ...]:
        last = instance.status_history[-1] if instance.status_history else Instance.StatusHistory()
        has_ended = instance.status in (Instance.TERMINATED, Instance.ALLOCATION_FAILED)
        error = f" (last error: {instance.error})" * (instance.error not in ("", last.details))
        return (
            instance.instance_id,
            instance.instance_type,
            formatting.enum_field(instance, "status"),
            instance.node_id or "-",
            instance.cloud_instance_id
            if instance.cloud_instance_id and not instance.registered
            else "-",
            "-" if has_ended or instance.shutting_down else f"{instance.launch.price_per_hour:.2f}",
            formatting.age(last.timestamp_ns / 1e9) if last.timestamp_ns else "-",
            last.details + error + _next_try(instance.retry_at),
        )

    header = ("ID", "POOL", "STATUS", "NODE", "MACHINE", "COST/H", "SINCE", "WHY")
    print_table(header, map(row, instances))


def print_histories(instances: Sequence[Instance]) -> None:
    for instance in instances:
        print_instances([instance])
        print()
        print_table(
            ("WHEN", "STATUS", "WHY"),
            (
                (
                    formatting.timestamp(e.timestamp_ns / 1e9),
                    formatting.enum_field(e, "instance_status"),
                    e.details,
                )
                for e in instance.status_history
            ),
        )


def _next_try(at: float) -> str:
    return f"; next try in {format_duration(at - time.time())}" if at > time.time() else ""
