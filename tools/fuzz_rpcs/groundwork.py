"""What some calls need before they can get past their first check, and chance seldom provides."""

import contextlib
import dataclasses

from instance_manager import NotFound
from instance_manager.v1.file_service_pb2 import FileScope, PutChunksRequest, TreeRequest
from instance_manager.v1.workload_pb2 import WorkloadSpec
from instance_manager.v1.workload_service_pb2 import SubmitRequest
from tools.fuzz_rpcs.plausible import CHUNK, TARGET, TREE

JOBS_CALLS = {"CancelWorkload", "GetWorkload", "RequeueWorkload", "SendSignal"}


def lay(rig, made, seconds):
    """Open the node, store a tree, and submit work to signal, to resubmit and to roll back."""

    def submit(**spec):
        request = SubmitRequest(submissions=[{"spec": spec}], update_services=True)
        return rig.rpc("Submit")(request, timeout=seconds).workloads[0].id

    with contextlib.suppress(NotFound):  # It has just been removed.
        rig.admin.uncordon(TARGET)
    chunk = PutChunksRequest(chunk=CHUNK, sha256=TREE.chunks[0].sha256)
    rig.rpc("PutChunks")(iter([chunk]), timeout=seconds)
    tree = rig.rpc("PutTree")(TreeRequest(tree=TREE), timeout=seconds).tree_id
    made["tree"] = [tree]
    made["running"] = [submit(command=["obey"], job_token=True, upload=tree, keep=["out"])]
    made["finished"] = [submit(command=["exit"])]
    # Each time makes a new revision, which can be rolled back to the one that was serving.
    command = ["obey", str(len(made["service"]))]
    made["updated"] = [submit(kind=WorkloadSpec.SERVICE, name="updated", command=command)]
    made["service"] += made["updated"]


def from_node(rig, agent, name, request, rng):
    """Perhaps turn the request into one that this agent, or a job on its node, would make.
    Returns the credentials to send it with, or None for the usual ones."""
    orders = [order for order in agent.orders.values() if order.job_token or name == "StoreLogs"]
    if not orders or not (name == "StoreLogs" or rng.random() < 0.4):
        return None
    order, credentials = rng.choice(orders), rig.callers["AgentService"]
    attempt = {"workload_id": order.workload_id, "attempt_id": order.attempt_id}
    node = {"node_name": agent.hello.node_name, "node_key": agent.hello.node_key}
    if name in JOBS_CALLS:
        request.workload = order.workload_id
        return dataclasses.replace(credentials, token=order.job_token)
    if name == "StoreLogs":
        request.MergeFrom(type(request)(**node, pieces=[{**attempt, "data": b"output"}]))
    elif hasattr(request, "scope"):
        request.scope.CopyFrom(FileScope(**attempt, **node))
        return credentials
    return None
