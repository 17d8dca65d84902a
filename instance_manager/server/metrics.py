"""What Prometheus is told, and the log line for each event."""

import logging
import time
from collections import Counter as Counts
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from gim_storage import CommitResult, Storage, StorageError
from gim_storage.wrapped import WrappedStorage, Writes
from instance_manager.common.gpu_state import GpuState
from instance_manager.common.isolate import KINDS
from instance_manager.common.nodes import has_closed_itself, pool_of
from instance_manager.controller.gateways import Gateways
from instance_manager.controller.set_aside import SetAside
from instance_manager.state.gpus import reserved_gpus, states_on
from instance_manager.state.instances.lifecycle import status_name
from instance_manager.state.snapshot import Snapshot, unreadable_records
from instance_manager.state.tables import EVENTS
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.queue_service_pb2 import Pressure

log = logging.getLogger("instance_manager.events")

T = TypeVar("T")

_SECONDS: Final = (0.0002, 0.001, 0.005, 0.02, 0.1, 0.5, 2, 10)
# These all count under the label `unavailable`.
_UNUSABLE: Final = (GpuState.QUARANTINED, GpuState.UNAVAILABLE, GpuState.FOREIGN, GpuState.CLOSED)


class Metrics:
    """One server's Prometheus registry. Several servers may live in one process."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.passes = Histogram(
            "gim_loop_seconds", "A pass of the control loop.", buckets=_SECONDS, registry=registry
        )
        self.store_calls = Histogram(
            "gim_store_seconds",
            "A call to the store.",
            ["operation"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.store_errors = Counter("gim_store_errors", "Calls that failed.", registry=registry)
        self.file_store_errors = Counter(
            "gim_file_store_errors", "Uses of the file store that failed.", registry=registry
        )
        self.conflicts = Counter(
            "gim_conflicts", "Commits that a version check refused.", registry=registry
        )


class ObservedStorage(WrappedStorage):
    """A store that times its calls, counts its conflicts, and logs each event that it commits."""

    def __init__(self, inner: Storage, metrics: Metrics) -> None:
        super().__init__(inner)
        self._metrics = metrics
        self._timers = {o: metrics.store_calls.labels(o) for o in ("commit", "read", "changes")}

    def around_call(self, operation: str, method: Callable[..., T], *arguments: Any) -> T:
        began = time.perf_counter()
        try:
            return method(*arguments)
        except StorageError:
            self._metrics.store_errors.inc()
            raise
        finally:
            self._timers[operation].observe(time.perf_counter() - began)

    def after_commit(self, writes: Writes, result: CommitResult) -> None:
        if not result.success:
            self._metrics.conflicts.inc()
            return
        for value in [value for table, _, value in writes if table == EVENTS.name and value]:
            entry = EVENTS.decode(value, result.version).value
            fields = {
                key: getattr(entry, key) for key in ("actor", "kind", "name", "action", "reason")
            }
            words = f"{entry.kind} {entry.name}: {entry.action}, by {entry.actor}"
            log.info(
                "%s%s", words, f": {entry.reason}" * bool(entry.reason), extra={"event": fields}
            )


def gauge(name: str, help: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"gim_{name}", help, value)


def fleet_gauges(snapshot: Snapshot, pressure: Pressure, now: float) -> Iterator[GaugeMetricFamily]:
    nodes = [record.value for record in snapshot.nodes.values()]
    yield gauge("store_version", "The version that these gauges are of.", snapshot.version)
    yield gauge(
        "queue_requested_gpus", "What queued workloads ask for.", pressure.queued_requested_gpus
    )
    jobs = {
        "running": pressure.running_jobs,
        "queued": pressure.queued_jobs,
        "held": pressure.held_jobs,
    }
    yield _counted(
        "workloads", "Unfinished workloads.", ["state"], {(k,): n for k, n in jobs.items()}
    )
    reasons = {(reason,): count for reason, count in pressure.blocked_reasons.items()}
    yield _counted("queue_blocked", "Waiting workloads.", ["reason"], reasons)
    states = ((pool_of(node.inventory), _node_state(node)) for node in nodes)
    yield _counted("nodes", "Nodes.", ["pool", "state"], states)
    gpus = _gpu_labels(snapshot, now)
    yield _counted("gpus", "GPUs.", ["pool", "model", "state"], gpus)
    records = (record.value for record in snapshot.instances.values())
    statuses = ((i.instance_type, status_name(i.status).lower()) for i in records)
    yield _counted("instances", "Machines' records.", ["pool", "status"], statuses)


def file_store_gauge(totals: Mapping[Any, int]) -> GaugeMetricFamily:
    counts = {(owner,): total for owner, total in totals.items()}
    return _counted("file_store_bytes", "Uploads and kept files.", ["owner"], counts)


def autoscaling_gauges(
    snapshot: Snapshot, ids: Iterable[str], gateways: Gateways
) -> Iterator[GaugeMetricFamily]:
    replicas: dict[Any, int] = {}
    requests: dict[Any, int] = {}
    for service in (record.value for key in ids if (record := snapshot.workloads.get(key))):
        name, load = service.spec.name, gateways.load(service.id)
        replicas[name, "wanted"] = service.spec.replicas
        replicas[name, "ready"] = service.ready_replicas
        replicas[name, "max"] = service.spec.autoscale.max
        if gateways.is_reporting():
            requests[name, "in_flight"], requests[name, "waiting"] = load.in_flight, load.waiting
    labels = ["service", "state"]
    yield _counted("autoscale_replicas", "Autoscaled services' replicas.", labels, replicas)
    yield _counted("autoscale_requests", "Their requests, over all gateways.", labels, requests)


def set_aside_gauge(snapshot: Snapshot, set_aside: SetAside) -> GaugeMetricFamily:
    counts = Counts({(kind,): 0 for kind in KINDS})
    counts.update((item.kind,) for item in set_aside.reasons())
    counts["plugin",] = len(set_aside.plugins())
    counts["damaged",] = len(unreadable_records(snapshot))
    return _counted("set_aside", "What the control loop leaves out.", ["kind"], counts)


def _counted(
    name: str, help: str, labels: Sequence[str], items: Iterable[tuple[str, ...]]
) -> GaugeMetricFamily:
    """`items` holds the labels of each thing, or maps labels to counts."""
    family = GaugeMetricFamily(f"gim_{name}", help, labels=labels)
    for values, count in sorted(Counts(items).items()):
        family.add_metric(values, count)
    return family


def _node_state(node: Node) -> str:
    return "closed" if has_closed_itself(node) else Node.State.Name(node.state).lower()


def _gpu_labels(snapshot: Snapshot, now: float) -> Iterator[tuple[str, str, str]]:
    reserved = reserved_gpus(snapshot, now)
    for name, (node, _) in snapshot.nodes.items():
        for gpu, (state, *_) in states_on(snapshot, node, reserved.get(name, {})):
            yield pool_of(node.inventory), gpu.model, "unavailable" if state in _UNUSABLE else state
