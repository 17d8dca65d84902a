"""The next step of a launched machine, by its status. Every status has a way out."""

import math
from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

from instance_manager.common.units import format_duration
from instance_manager.reconciler.pools import Timeouts
from instance_manager.reconciler.sightings import Outcome
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node

_LAUNCH_TRIES: Final = 3
# The first pause after a pool's failure. A machine that never works has cost money; a refusal not.
_AFTER_REFUSAL: Final = 5.0
_AFTER_BAD_MACHINE: Final = 60.0
_MAX_RETRY_PAUSE: Final = 300.0


class Facts(NamedTuple):
    """All that decides one instance's next step. Times are on the controller's clock."""

    instance: Instance
    node: Node | None
    is_busy: bool
    now: float
    # When it took its status, or when this server began to watch, if that is later.
    since: float
    timeouts: Timeouts
    # Of the call that its status asks for.
    outcome: Outcome | None
    # A listed machine that bears its id, while its record names none.
    found: str
    # When the first and the latest of an unbroken run of listings without its machine began.
    missing: tuple[float, float] | None
    was_listed: bool
    lost_since: float


class Move(NamedTuple):
    status: Instance.InstanceStatus.ValueType
    why: str
    machine_id: str = ""
    # If set, the pool has failed, and launches nothing for this long, doubling each time.
    back_off: float = 0
    # If set, `why` is a provider's error, and the call is made again at this time.
    retry_at: float = 0


# A move, or else when to look again even if nothing has changed.
Next = Move | float


def next_step(facts: Facts) -> Next:
    if facts.instance.status in _MAY_VANISH and _has_vanished(facts):
        never_worked = facts.instance.status == Instance.ALLOCATED
        # If the listing is wrong, terminating makes it right, and nothing is leaked.
        why = "its machine is not at the provider"
        return Move(Instance.TERMINATING, why, back_off=_AFTER_BAD_MACHINE * never_worked)
    return _STEPS.get(facts.instance.status, lambda facts: math.inf)(facts)


def _has_vanished(facts: Facts) -> bool:
    """An agent that answers outweighs any listing, and a new machine may not be listed yet."""
    if not facts.missing or (facts.node and facts.node.state == Node.READY):
        return False
    first, latest = facts.missing
    is_new = facts.instance.status == Instance.ALLOCATED and not (facts.node or facts.was_listed)
    patience = facts.timeouts.listing_lag if is_new else facts.timeouts.vanished
    return latest > first and latest - first >= patience


def _at(facts: Facts, due: float, move: Move) -> Next:
    return move if facts.now >= due else due


def _retry(facts: Facts, status: Instance.InstanceStatus.ValueType, why: str) -> Move:
    pause = min(2.0 ** min(_tries(facts.instance), 16), _MAX_RETRY_PAUSE)
    return Move(status, why, retry_at=facts.now + pause)


def _tries(instance: Instance) -> int:
    return sum(entry.instance_status == instance.status for entry in instance.status_history)


def _queued(facts: Facts) -> Next:
    """Pacing takes it further. An earlier try may have made a machine after all."""
    if facts.found:
        return Move(Instance.REQUESTED, "an earlier try has made its machine")
    return facts.instance.retry_at if facts.instance.retry_at > facts.now else math.inf


def _requested(facts: Facts) -> Next:
    outcome = facts.outcome
    if machine_id := facts.found or (outcome.machine_id if outcome else ""):
        return Move(Instance.ALLOCATED, f"the provider made machine {machine_id}", machine_id)
    if not outcome and facts.now < (due := facts.since + facts.timeouts.launch):
        return due
    error = outcome.error if outcome else "the provider did not answer the launch"
    if (outcome and outcome.refused) or _tries(facts.instance) >= _LAUNCH_TRIES:
        return Move(Instance.ALLOCATION_FAILED, error, back_off=_AFTER_REFUSAL)
    return _retry(facts, Instance.QUEUED, error)


def _allocated(facts: Facts) -> Next:
    node, timeouts, promised = facts.node, facts.timeouts, facts.instance.launch.gpu_count
    if not node:
        why = f"its agent did not join within {format_duration(timeouts.join)}"
        due = facts.since + timeouts.join
    elif (found := sum(not gpu.unavailable for gpu in node.inventory.gpus)) < promised:
        why = f"its agent reports {found} of the {promised} GPUs promised"
        due = max(facts.since, node.joined_at) + timeouts.gpus
    else:
        return Move(Instance.RUNNING, "its agent has joined")
    return _at(facts, due, Move(Instance.ALLOCATION_TIMEOUT, why, back_off=_AFTER_BAD_MACHINE))


def _running(facts: Facts) -> Next:
    if not facts.node:
        return Move(Instance.TERMINATING, "its node was removed")
    why = f"its node has been lost for {format_duration(facts.timeouts.lost)}"
    return _at(facts, facts.lost_since + facts.timeouts.lost, Move(Instance.TERMINATING, why))


def _stop_requested(facts: Facts) -> Next:
    if facts.is_busy:
        return Move(Instance.STOPPING, "waiting for its work to finish or move")
    return Move(Instance.STOPPED, "it is closed and empty")


def _stopping(facts: Facts) -> Next:
    """Its node's drain has a deadline, which empties it if nothing else does."""
    return _running(facts) if facts.is_busy else Move(Instance.STOPPED, "its work has gone")


def _terminating(facts: Facts) -> Next:
    outcome = facts.outcome
    if outcome and outcome.error:
        return _retry(facts, Instance.TERMINATION_FAILED, outcome.error)
    if outcome and facts.missing and facts.missing[1] >= outcome.finished_at:
        return Move(Instance.TERMINATED, "the provider no longer lists it")
    why = "the provider has not shown that it is gone"
    due = facts.since + facts.timeouts.terminate
    return _at(facts, due, _retry(facts, Instance.TERMINATION_FAILED, why))


def _termination_failed(facts: Facts) -> Next:
    if _has_vanished(facts):
        return Move(Instance.TERMINATED, "the provider no longer lists it")
    return _at(facts, facts.instance.retry_at, Move(Instance.TERMINATING, "trying again"))


def _finished_with(facts: Facts) -> Next:
    return Move(Instance.TERMINATING, "it is no longer needed")


_MAY_VANISH: Final = (Instance.ALLOCATED, Instance.RUNNING, Instance.STOPPING)
_STEPS: Final[Mapping[int, Callable[[Facts], Next]]] = {
    Instance.QUEUED: _queued,
    Instance.REQUESTED: _requested,
    Instance.ALLOCATED: _allocated,
    Instance.ALLOCATION_TIMEOUT: _finished_with,
    Instance.RUNNING: _running,
    Instance.STOP_REQUESTED: _stop_requested,
    Instance.STOPPING: _stopping,
    Instance.STOPPED: _finished_with,
    Instance.TERMINATING: _terminating,
    Instance.TERMINATION_FAILED: _termination_failed,
}
