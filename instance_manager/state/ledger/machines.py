"""For how long a launched machine has run, and what that has cost.

A report reads this from the instance's record. It joins the ledger when that record is deleted.
"""

from typing import Final

from instance_manager.state.instances.lifecycle import FINAL
from instance_manager.state.ledger.pages import Span
from instance_manager.state.tables import HOUR_SECONDS
from instance_manager.v1.instance_pb2 import Instance

_WITHOUT_MACHINE: Final = (Instance.QUEUED, Instance.REQUESTED, *FINAL)


def launch_time(instance: Instance) -> float:
    """When its machine was made or found, or 0 if it has had none."""
    entries = (e for e in instance.status_history if e.instance_status not in _WITHOUT_MACHINE)
    return instance.launched_at or next((entry.timestamp_ns / 1e9 for entry in entries), 0.0)


def machine_spans(instance: Instance, now: float) -> list[Span]:
    """One span, or none if gim launched no machine for the instance."""
    if not instance.HasField("launch") or not (start := launch_time(instance)):
        return []
    end = instance.status_history[-1].timestamp_ns / 1e9 if instance.status in FINAL else now
    if (seconds := end - start) <= 0:
        return []
    # A pool that states no price has the price 0.
    subject, price = ("", "", "", instance.instance_type, True), instance.launch.price_per_hour
    return [(subject, start, end, seconds, seconds if price else 0, price * seconds / HOUR_SECONDS)]
