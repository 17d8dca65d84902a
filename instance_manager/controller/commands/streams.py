"""Deciding where a stream into a workload leads, and whether it may be opened."""

import re
from typing import NamedTuple

from instance_manager.common.capabilities import STREAMS
from instance_manager.common.errors import InvalidInput, NotFound, WrongState
from instance_manager.common.units import plural
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.workload_lifecycle import FINAL_STATES
from instance_manager.v1.stream_service_pb2 import OpenStream
from instance_manager.v1.workload_pb2 import Part, Workload, WorkloadSpec


class Place(NamedTuple):
    """A running part of an attempt."""

    attempt_id: str
    node: str


def check_target(request: OpenStream) -> None:
    task = request.task
    if not (request.HasField("task") or request.port.port):
        raise InvalidInput("a stream needs a task, or a port from 1 to 65535")
    if not re.fullmatch(r"[A-Za-z0-9-]*", task.task_id) or (task.command and not task.task_id):
        raise InvalidInput("a command needs a task id, made of letters, digits and dashes")
    if task.command and not task.command[0]:
        raise InvalidInput("there is no command; give the program to run")
    if "\0" in "".join([*task.command, *task.variables, *task.variables.values()]):
        raise InvalidInput("the command or a variable holds a NUL character")
    if not all(name and "=" not in name for name in task.variables):
        raise InvalidInput("a variable's name is empty, or holds an equals sign")


def place_of(workload: Workload, request: OpenStream) -> Place | None:
    """None if the part does not run yet. Raises if the stream can never be opened."""
    spec, name = workload.spec, f"workload {workload.id}"
    if workload.members:
        raise InvalidInput(
            f"{workload.id} is an array; name a member, such as {workload.members[0]}"
        )
    if spec.kind == WorkloadSpec.LEASE:
        raise WrongState(f"{name} is a lease, which runs nothing; use a job")
    if workload.state in FINAL_STATES:
        raise WrongState(f"{name} has ended; `gim logs {workload.id}` has its output")
    if request.task.HasField("durable") and not spec.job_token:
        raise WrongState(f"{name} takes no durable tasks; submit it with sbatch or --job-token")
    if request.HasField("task") and not (request.task.task_id or spec.HasField("interactive")):
        raise WrongState(
            f"{name} was not started with -i or -t; use `gim logs -f {workload.id}`, or "
            f"`gim exec -it {workload.id} -- bash`"
        )
    attempts = [
        replica
        for replica in workload.replicas
        if replica.index == request.replica and request.attempt_id in ("", replica.attempt_id)
    ]
    if not attempts and request.attempt_id:
        raise WrongState(f"attempt {request.attempt_id} of {name} has ended")
    if not attempts and request.replica >= spec.replicas:
        raise NotFound(f"{name} has no replica {request.replica}; `gim show` lists them")
    latest = max(attempts, key=lambda replica: replica.placed_at, default=None)
    if request.part >= (nodes := len(latest.parts) if latest else spec.nodes):
        raise NotFound(f"{name} spans {plural(nodes, 'node')}, counted from 0")
    if not latest or (part := latest.parts[request.part]).state == Part.ASSIGNED:
        return None
    if part.state == Part.ENDED:
        raise WrongState(f"part {request.part} of {name} has ended")
    return Place(latest.attempt_id, part.node)


def not_started(workload: Workload) -> WrongState:
    state = Workload.State.Name(workload.state).lower()
    return WrongState(
        f"workload {workload.id} is {state}, and this part of it does not run yet; "
        f"`gim wait --running {workload.id}` waits for it"
    )


def check_agent(snapshot: Snapshot, node: str) -> None:
    record = snapshot.nodes.get(node)
    if record and STREAMS not in record.value.inventory.capabilities:
        raise WrongState(f"the agent of node {node} does not support {STREAMS}; upgrade it")


def describe_use(request: OpenStream) -> str:
    """For the event. Every reader sees it, so it has no word of the command."""
    if request.HasField("port"):
        return f"forwarded port {request.port.port}"
    if request.task.task_id and request.task.HasField("durable"):
        return "ran tasks"
    if request.task.command:
        return "exec on a terminal" if request.task.interactive.tty else "exec"
    return "attached to an exec" if request.task.task_id else "attached"
