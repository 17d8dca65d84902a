"""Stopping a job's attempts so that it queues again under the same id."""

from collections.abc import Sequence
from typing import Final

from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.errors import WrongState
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller, check_owner
from instance_manager.controller.commands.lookup import LookupResult, find
from instance_manager.state.events import event
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import Record, copy_of
from instance_manager.state.transactions import Transaction
from instance_manager.state.workload_lifecycle import is_active, save_edit, stop
from instance_manager.v1.workload_pb2 import Replica, Workload, WorkloadSpec
from instance_manager.v1.workload_service_pb2 import RequeueWorkloadRequest

_KEYS_KEPT: Final = 8


def requeue(cluster: Cluster, request: RequeueWorkloadRequest, caller: Caller) -> Workload:
    """Of an array, the members that are running. Raises WrongState if nothing is."""
    key = request.idempotency_key

    def decide(snapshot: Snapshot) -> tuple[list[Transaction], Transaction, Workload]:
        found, now = find(cluster.storage, snapshot, request.workload, caller), cluster.clock.time()
        check_owner(caller, found.records[0].value)
        jobs = [record.value for record in found.records]
        # An earlier try may have reached only some members. What has started since is left alone.
        tried_at = [job.requeue_keys[key] for job in jobs if key in job.requeue_keys]
        if not tried_at:
            _check_running(found.id, jobs)
        transactions, results = [], []
        for record in found.records:
            check_cancelled()
            job = record.value
            is_done = key in job.requeue_keys or (
                tried_at and all(replica.placed_at >= tried_at[0] for replica in job.replicas)
            )
            if _is_running(job) and not is_done:
                _requeue(job := copy_of(job), request, caller, min(tried_at, default=now))
                transactions.append(save_edit(record, job, now))
            results.append(Record(job, record.version))
        action = "requeued and held" if request.hold else "requeued"
        logged = event(now, caller.name, "workload", found.id, action)
        return transactions, logged, LookupResult(found.id, results).workload

    return cluster.change_each(decide)


def _is_running(job: Workload) -> bool:
    return bool(job.replicas) and not job.HasField("outcome")


def _check_running(job_id: str, jobs: Sequence[Workload]) -> None:
    if jobs[0].spec.kind != WorkloadSpec.JOB:
        raise WrongState(
            f"workload {job_id} is not a job; `gim restart` replaces a service's replicas"
        )
    if all(job.HasField("outcome") for job in jobs):
        raise WrongState(
            f"job {job_id} has ended or is ending, so it cannot be requeued; "
            f"`gim resubmit {job_id}` runs it again under a new id"
        )
    if not any(map(_is_running, jobs)):
        raise WrongState(f"job {job_id} is not running, so there is nothing to requeue")


def _requeue(draft: Workload, request: RequeueWorkloadRequest, caller: Caller, at: float) -> None:
    for replica in draft.replicas:
        # One that is stopping already keeps its cause, but must now run again however it exits.
        replica.requeued_by = caller.name
        if is_active(replica):
            stop(replica, Replica.REQUEUED)
    draft.held |= request.hold
    if request.idempotency_key:
        keys = draft.requeue_keys
        if len(keys) >= _KEYS_KEPT:
            del keys[min(keys, key=keys.__getitem__)]
        keys[request.idempotency_key] = at
