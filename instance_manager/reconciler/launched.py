"""The next transition of a launched machine, by its status. No status can last for ever
because a call or an agent does not answer."""

import math
from collections.abc import Callable, Mapping
from typing import Final, NamedTuple

from instance_manager.common.gpu_state import why_unusable
from instance_manager.common.units import format_duration
from instance_manager.reconciler.backoff import (
    AFTER_BAD_MACHINE,
    AFTER_REFUSAL,
    EARLY_FAILURE_SECONDS,
)
from instance_manager.reconciler.config import Timeouts
from instance_manager.reconciler.observations import Absence, CallResult, Shutdown
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node

_LAUNCH_TRIES: Final = 3
# A cloud that is still unavailable after this many has been so for four minutes.
_TRANSIENT_LAUNCH_TRIES: Final = 12
_MAX_LAUNCH_PAUSE: Final = 30.0
_MAX_RETRY_PAUSE: Final = 300.0
# A machine with GPUs can take 20 minutes.
_LONGEST_SHUTDOWN: Final = 3_600.0
# No record changes when a node has sent its logs, so a machine that waits is looked at this often.
_OWED_POLL_SECONDS: Final = 1.0


class UnhealthySince(NamedTuple):
    """When this server first saw each problem of a node. It is infinite if there is no problem."""

    silent: float = math.inf
    lost: float = math.inf
    falls_short: float = math.inf


def unhealthy_since(
    instance: Instance, node: Node, before: UnhealthySince, now: float
) -> UnhealthySince:
    holds = (node.state != Node.READY, node.state == Node.LOST, bool(shortfall(instance, node)))
    return UnhealthySince(
        *(min(t, now) if h else math.inf for t, h in zip(before, holds, strict=True))
    )


def shortfall(instance: Instance, node: Node) -> str:
    """Describes how the node falls short of what its pool promises, or returns "".

    It must take work, and a GPU counts only if work could be given the whole of it.
    """
    if trouble := node.inventory.trouble:
        return f"its node has closed itself ({trouble})"
    gpus, promised = node.inventory.gpus, instance.launch.gpu_count
    causes = [why_unusable(node, gpu) for gpu in gpus]
    if (usable := causes.count("")) >= promised:
        return ""
    cause = next((f" as usable ({cause})" for cause in causes if cause), "")
    return f"its agent reports {usable} of the {promised} GPUs promised{cause}"


class InstanceView(NamedTuple):
    """Everything that decides one instance's next transition. Times are on the server's clock."""

    instance: Instance
    node: Node | None
    is_busy: bool
    now: float
    # When it took its status, or when this server began to watch, if that is later.
    since: float
    timeouts: Timeouts
    # The result of the provider call that its status asks for, once that call has finished.
    call_result: CallResult | None
    # The id of a listed machine that is tagged with this instance, if its record names no machine.
    found: str
    missing: Absence | None
    unhealthy: UnhealthySince
    shutdown: Shutdown | None = None
    # Whether its node has yet to send these of attempts that have ended.
    owes_files: bool = False
    owes_logs: bool = False


class Transition(NamedTuple):
    """A change of an instance's status, with its reason and its effect on the pool."""

    status: Instance.InstanceStatus.ValueType
    why: str
    machine_id: str = ""
    # If set, the pool has failed, and launches nothing for this long, doubling each time.
    back_off: float = 0
    # If set, `why` is a provider's error, and the call is made again at this time.
    retry_at: float = 0
    # The machine joined, and failed soon after.
    failed_early: bool = False
    # A launch call failed, and counts as one of the instance's tries.
    launch_failed: bool = False


# Either a transition, or the time at which to look again even if nothing has changed.
Next = Transition | float


def next_transition(view: InstanceView) -> Next:
    if view.instance.status in _MAY_VANISH and (why := _why_gone(view)):
        # If the listing is wrong, terminating makes it right, and nothing is leaked.
        if view.instance.status == Instance.ALLOCATED:
            return Transition(Instance.TERMINATING, why, back_off=AFTER_BAD_MACHINE)
        at = min(view.unhealthy.silent, view.now)
        return _machine_failed(view, Instance.TERMINATING, why, at)
    return _BY_STATUS.get(view.instance.status, lambda view: math.inf)(view)


def may_write_off(view: InstanceView) -> bool:
    """Whether to stop waiting for a machine that can never come back, though it is still listed.

    Its processes may live on for a moment, so it keeps its work until its agent has gone silent.
    """
    instance, shutdown = view.instance, view.shutdown
    if instance.status != Instance.TERMINATING or instance.shutting_down:
        return False
    return bool(shutdown and shutdown.is_final) and (not view.is_busy or _is_off(view))


def _why_gone(view: InstanceView) -> str:
    if view.shutdown and view.shutdown.is_final:
        return "the provider is shutting its machine down"
    if _is_off(view):
        return "its machine has been stopped"
    return "its machine is not at the provider" if _has_vanished(view) else ""


def _is_off(view: InstanceView) -> bool:
    """Whether the listings and its agent's silence have agreed on that for long enough."""
    if not (shutdown := view.shutdown):
        return False
    since = max(shutdown.first, view.unhealthy.silent) if view.node else shutdown.first
    return shutdown.latest - since >= view.timeouts.vanished


def _has_vanished(view: InstanceView) -> bool:
    """Whether the machine has been missing from the listings for long enough to count as gone.

    It never has while its agent answers, and a new machine gets extra time to be listed.
    """
    if not (missing := view.missing):
        return False
    patience, lag = view.timeouts.vanished, view.timeouts.listing_lag
    if not missing.was_listed:
        if missing.latest < status_time(view.instance, Instance.ALLOCATED) + lag:
            return False
        if not view.node:
            patience = min(patience, lag)
    unseen_since = max(missing.first, view.unhealthy.silent) if view.node else missing.first
    return missing.latest - unseen_since >= patience


def status_time(instance: Instance, *statuses: int) -> float:
    """When it last took one of these statuses, or 0."""
    entries = (e for e in reversed(instance.status_history) if e.instance_status in statuses)
    return next((entry.timestamp_ns / 1e9 for entry in entries), 0.0)


def _machine_failed(
    view: InstanceView, status: Instance.InstanceStatus.ValueType, why: str, at: float
) -> Transition:
    return Transition(
        status,
        why,
        failed_early=bool(view.node and at < view.node.joined_at + EARLY_FAILURE_SECONDS),
    )


def _at(view: InstanceView, due: float, transition: Transition) -> Next:
    return transition if view.now >= due else due


def _retry(view: InstanceView, status: Instance.InstanceStatus.ValueType, why: str) -> Transition:
    longest = _MAX_LAUNCH_PAUSE if status == Instance.QUEUED else _MAX_RETRY_PAUSE
    pause = min(2.0 ** min(_tries(view.instance), 16), longest)
    return Transition(status, why, retry_at=view.now + pause)


def _tries(instance: Instance) -> int:
    return sum(entry.instance_status == instance.status for entry in instance.status_history)


def _queued(view: InstanceView) -> Next:
    """The autoscaler's rate limit decides when to launch. Meanwhile, an earlier try may turn out
    to have made a machine."""
    if view.found:
        return Transition(Instance.REQUESTED, "an earlier try has made its machine")
    return view.instance.retry_at if view.instance.retry_at > view.now else math.inf


def _requested(view: InstanceView) -> Next:
    call_result = view.call_result
    if machine_id := view.found or (call_result.machine_id if call_result else ""):
        return Transition(Instance.ALLOCATED, f"the provider made machine {machine_id}", machine_id)
    if not call_result and view.now < (due := view.since + view.timeouts.launch):
        return due
    error = call_result.error if call_result else "the provider did not answer the launch"
    # While it is queued it keeps its work from other pools, and its id is the idempotency key.
    again = _retry(view, Instance.QUEUED, error)
    if call_result and call_result.throttled:
        return again
    tries = _TRANSIENT_LAUNCH_TRIES if call_result and call_result.transient else _LAUNCH_TRIES
    if (call_result and call_result.refused) or view.instance.failed_launches + 1 >= tries:
        return Transition(Instance.ALLOCATION_FAILED, error, back_off=AFTER_REFUSAL)
    return again._replace(launch_failed=True)


def _allocated(view: InstanceView) -> Next:
    node, timeouts = view.node, view.timeouts
    if not node:
        why = f"its agent did not join within {format_duration(timeouts.join)}"
        due = view.since + timeouts.join
    elif why := shortfall(view.instance, node):
        due = max(view.since, node.joined_at) + timeouts.gpus
    else:
        return Transition(Instance.RUNNING, "its agent has joined")
    return _at(view, due, Transition(Instance.ALLOCATION_TIMEOUT, why, back_off=AFTER_BAD_MACHINE))


def _running(view: InstanceView) -> Next:
    since = view.unhealthy.falls_short
    if since == math.inf or view.is_busy or not view.node:
        return _unless_lost(view)
    transition = _machine_failed(
        view, Instance.STOP_REQUESTED, shortfall(view.instance, view.node), since
    )
    return _at(view, since + view.timeouts.gpus, transition)


def _unless_lost(view: InstanceView) -> Next:
    if not view.node:
        return Transition(Instance.TERMINATING, "its node was removed")
    if view.now < (due := view.unhealthy.lost + view.timeouts.lost):
        return due
    why = f"its node has been lost for {format_duration(view.timeouts.lost)}"
    return _machine_failed(view, Instance.TERMINATING, why, view.unhealthy.silent)


def _stop_requested(view: InstanceView) -> Next:
    """A busy machine stays here for a while, as only from here can it go back to RUNNING."""
    if not view.is_busy:
        return Transition(Instance.STOPPED, "it is closed and empty")
    transition = Transition(Instance.STOPPING, "waiting for its work to finish or move")
    if view.unhealthy.lost < math.inf or _why_gone(view):
        return transition
    return _at(
        view, status_time(view.instance, Instance.STOP_REQUESTED) + view.timeouts.move, transition
    )


def _stopping(view: InstanceView) -> Next:
    """Its node's drain has a deadline, which empties it if nothing else does."""
    return _unless_lost(view) if view.is_busy else Transition(Instance.STOPPED, "its work has gone")


def _stopped(view: InstanceView) -> Next:
    """Every machine that leaves by choice passes through here, so this is where it waits to hand
    over what it owes. Kept files have deadlines of their own, in their workloads' records."""
    has_logs = view.owes_logs and view.now < view.since + view.timeouts.collect
    is_reachable = view.node and view.node.state != Node.LOST and not _why_gone(view)
    if is_reachable and (view.owes_files or has_logs):
        return view.now + _OWED_POLL_SECONDS
    return _no_longer_needed(view)


def _terminating(view: InstanceView) -> Next:
    call_result = view.call_result
    is_going = view.instance.shutting_down or (view.shutdown and view.shutdown.is_final)
    why = "the provider has not shown that it is gone"
    if call_result and call_result.error and not is_going:
        why = call_result.error
        if not call_result.transient:  # The provisioner repeats the others by itself.
            return _retry(view, Instance.TERMINATION_FAILED, why)
    # Only a listing that began after the call finished can show that the call worked.
    elif call_result and view.missing and view.missing.latest >= call_result.finished_at:
        return Transition(Instance.TERMINATED, "the provider no longer lists it")
    due = view.since + max(view.timeouts.terminate, _LONGEST_SHUTDOWN if is_going else 0)
    return _at(view, due, _retry(view, Instance.TERMINATION_FAILED, why))


def _termination_failed(view: InstanceView) -> Next:
    if _has_vanished(view):
        return Transition(Instance.TERMINATED, "the provider no longer lists it")
    if view.shutdown and view.shutdown.is_final and not view.instance.shutting_down:
        return Transition(Instance.TERMINATING, _why_gone(view))
    return _at(view, view.instance.retry_at, Transition(Instance.TERMINATING, "trying again"))


def _no_longer_needed(view: InstanceView) -> Next:
    return Transition(Instance.TERMINATING, "it is no longer needed")


_MAY_VANISH: Final = (Instance.ALLOCATED, Instance.RUNNING, Instance.STOPPING)
_BY_STATUS: Final[Mapping[int, Callable[[InstanceView], Next]]] = {
    Instance.QUEUED: _queued,
    Instance.REQUESTED: _requested,
    Instance.ALLOCATED: _allocated,
    Instance.ALLOCATION_TIMEOUT: _no_longer_needed,
    Instance.RUNNING: _running,
    Instance.STOP_REQUESTED: _stop_requested,
    Instance.STOPPING: _stopping,
    Instance.STOPPED: _stopped,
    Instance.TERMINATING: _terminating,
    Instance.TERMINATION_FAILED: _termination_failed,
}
