"""What an attempt is charged, and the spans that a charge adds to the ledger."""

from collections import Counter
from collections.abc import Callable, Mapping

from instance_manager.state.ledger.pages import Span
from instance_manager.state.specs import held_gpu_milli, spec_at
from instance_manager.state.tables import Record
from instance_manager.v1.ledger_pb2 import Charge
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.readings_pb2 import UsageSummary
from instance_manager.v1.workload_pb2 import Part, Replica, Workload

# Gives the readings so far of a part, by its node and its attempt's id, if there are any.
LiveSummary = Callable[[str, str], UsageSummary | None]


def gpu_models_of(node: Node) -> dict[str, str]:
    """By UUID."""
    return {gpu.uuid: gpu.model for gpu in node.inventory.gpus[:]}


def name_models(part: Part, by_uuid: Mapping[str, str]) -> None:
    """Note a new part's models, as its node may be gone by the time that it is charged."""
    models = [by_uuid.get(gpu.uuid, "") for gpu in part.claim.gpus[:]]
    part.gpu_models.extend(models if len(set(models)) > 1 else models[:1])


def charge_for(
    workload: Workload, replica: Replica, now: float, live_summary: LiveSummary | None = None
) -> Charge:
    """The whole attempt counts from its placement until now, even if some parts have ended."""
    spec, parts, charge = spec_at(workload, replica.revision), replica.parts[:], Charge()
    seconds = max(0, now - replica.placed_at)
    if not (gpu_seconds := held_gpu_milli(spec, parts) / 1000 * seconds):
        return charge
    charge.user, charge.project = workload.owner, workload.spec.project
    charge.gpu_seconds, charge.start, charge.end = gpu_seconds, replica.placed_at, now
    by_model: dict[str, Charge.Gpus] = {}
    for part in parts:
        usage = part.usage
        if live_summary and part.state != Part.ENDED:
            usage = live_summary(part.node, replica.attempt_id) or usage
        held, claimed = held_gpu_milli(spec, (part,)) / 1000, part.claim.gpus
        measured = busy = 0.0
        if usage.HasField("mean_gpu_percent"):
            measured = min(usage.gpu_sampled_seconds, seconds)
            # A share may keep its GPU busy for more than that share of the time.
            busy = min(len(claimed) * usage.mean_gpu_percent / 100, held) * measured
        for model, fraction in _fractions(part.gpu_models[:]):
            if not model or (gpus := by_model.get(model)) is None:
                gpus = by_model[model] = charge.gpus.add()
                gpus.model = model
            if not model and claimed:
                gpus.node, gpus.uuid = part.node, claimed[0].uuid
            gpus.held_seconds += fraction * held * seconds
            gpus.measured_seconds += fraction * held * measured
            gpus.busy_seconds += fraction * busy
    return charge


def _fractions(models: list[str]) -> list[tuple[str, float]]:
    if len(models) <= 1:
        return [(models[0] if models else "", 1)]
    return [(model, count / len(models)) for model, count in Counter(models).items()]


def spans_of(charge: Charge, nodes: Mapping[str, Record[Node]]) -> list[Span]:
    return [
        (
            (charge.user, charge.project, gpus.model or _look_up_model(gpus, nodes), "", False),
            charge.start,
            charge.end,
            gpus.held_seconds,
            gpus.measured_seconds,
            gpus.busy_seconds,
        )
        for gpus in charge.gpus[:]
    ]


def _look_up_model(gpus: Charge.Gpus, nodes: Mapping[str, Record[Node]]) -> str:
    node = nodes.get(gpus.node)
    return gpu_models_of(node.value).get(gpus.uuid, "") if node else ""
