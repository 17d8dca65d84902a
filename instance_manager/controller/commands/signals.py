"""Deciding which parts a signal is for, and what to say of those that it did not reach."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

from instance_manager.common.capabilities import SIGNALS, SIGNALS_SUPERVISOR
from instance_manager.common.errors import NotFound, WrongState
from instance_manager.common.units import plural
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.workload_lifecycle import FINAL_STATES
from instance_manager.v1.stream_service_pb2 import SendSignalRequest
from instance_manager.v1.workload_pb2 import Part, Signal, Workload, WorkloadSpec

_MOST_NAMED: Final = 5


def chosen_parts(
    workloads: Iterable[Workload], request: SendSignalRequest, state: Part.State.ValueType
) -> Iterator[tuple[str, Part]]:
    """Those in this state that the request names, each with its attempt's id."""
    for workload in workloads:
        only_lead = workload.spec.lead_only and request.signal.to == Signal.COMMAND
        for replica in workload.replicas:
            if request.HasField("replica") and replica.index != request.replica:
                continue
            for rank, part in enumerate(replica.parts[:1] if only_lead else replica.parts):
                if part.state == state and (not request.HasField("part") or rank == request.part):
                    yield replica.attempt_id, part


def check_not_lease(workload: Workload) -> None:
    if workload.spec.kind == WorkloadSpec.LEASE:
        raise WrongState(f"workload {workload.id} is a lease, which runs nothing")


def nothing_runs(workload: Workload, request: SendSignalRequest) -> Exception:
    spec, name = workload.spec, f"workload {workload.id}"
    if workload.state in FINAL_STATES:
        return WrongState(f"{name} has ended, so it got no signal")
    if request.HasField("replica") and request.replica >= spec.replicas:
        return NotFound(f"{name} has no replica {request.replica}; `gim show` lists them")
    if request.part >= spec.nodes:
        return NotFound(f"{name} spans {plural(spec.nodes, 'node')}, counted from 0")
    if request.part and spec.lead_only and request.signal.to == Signal.COMMAND:
        return WrongState(f"the command of {name} runs only on its lead part")
    which = "that part of " * (request.HasField("replica") or request.HasField("part"))
    return WrongState(f"{which}{name} is not running, so it got no signal; see `gim show`")


def obstacle(snapshot: Snapshot, part: Part) -> str:
    record = snapshot.nodes.get(part.node)
    if record and SIGNALS not in record.value.inventory.capabilities:
        return "its agent is too old to pass signals on; upgrade it"
    if part.supervisor_version < SIGNALS_SUPERVISOR:
        return "the attempt began before its agent was upgraded, so its supervisor is too old"
    return ""


def shortfall(name: str, delivered: int, failures: Mapping[str, Sequence[str]]) -> WrongState:
    """`failures` has, by node, a cause for each of the parts there that did not confirm it."""
    count = delivered + sum(map(len, failures.values()))
    named = [f"on node {node}, {failures[node][0]}" for node in sorted(failures)]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"and on {plural(len(named) - _MOST_NAMED, 'more node')}"]
    return WrongState(
        f"SIG{name} was delivered to {delivered} of {plural(count, 'part')}: {'; '.join(named)}"
    )
