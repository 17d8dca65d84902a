"""A job's token for itself. It is derived from the cluster's secret, so nothing is stored."""

import hashlib
import hmac
from collections.abc import Callable
from typing import Final

from instance_manager.state.tables import Record
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.workload_pb2 import Part, Workload

JOB_PREFIX: Final = "gim-job."

WorkloadLookup = Callable[[str], Record[Workload] | None]


def job_token(cluster_secret: bytes, workload: Workload, attempt_id: str) -> str:
    # A restored store may give an id out again, so the proof covers the time of the submit too.
    subject = f"job {workload.id} {attempt_id} {workload.submitted_at!r}"
    proof = hmac.new(cluster_secret, subject.encode(), hashlib.sha256).hexdigest()
    return f"{JOB_PREFIX}{workload.id}.{proof}.{attempt_id}"


def find_job_token(cluster_secret: bytes, workload_of: WorkloadLookup, secret: str) -> Token | None:
    if not (running := running_attempt(workload_of, secret)):
        return None
    if not hmac.compare_digest(secret.encode(), job_token(cluster_secret, *running).encode()):
        return None
    return Token(name=running[0].owner, role=Token.JOB, workload_id=running[0].id)


def running_attempt(workload_of: WorkloadLookup, secret: str) -> tuple[Workload, str] | None:
    """The workload and the attempt that a token names, until the attempt's last part has ended.

    An attempt that is being stopped still counts, as it may need its tasks' exit codes.
    """
    workload_id, _, rest = secret.removeprefix(JOB_PREFIX).partition(".")
    attempt_id = rest.partition(".")[2]
    if record := workload_of(workload_id):
        for replica in record.value.replicas:
            if replica.attempt_id == attempt_id and any(
                part.state != Part.ENDED for part in replica.parts
            ):
                return record.value, attempt_id
    return None
