"""Who is making a call, and whose work they may touch."""

from typing import NamedTuple

from instance_manager.common.errors import PermissionDenied
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.workload_pb2 import Workload


class Caller(NamedTuple):
    """The identity behind a call, as its token gives it."""

    name: str
    is_admin: bool
    instance_id: str = ""  # set if the caller is a launched machine
    node: str = ""  # set if its token is good for only this node
    is_agent: bool = False
    job: str = ""  # set if its token is a job's own, and reaches only that job
    is_viewer: bool = False


def caller_of(token: Token) -> Caller:
    is_admin, is_agent = token.role == Token.ADMIN, token.role == Token.AGENT
    job, is_viewer = token.workload_id, token.role == Token.VIEWER
    return Caller(token.name, is_admin, token.instance_id, token.node, is_agent, job, is_viewer)


def is_owner(caller: Caller, workload: Workload) -> bool:
    """Whether the caller may act as the workload's owner, as any admin may."""
    if caller.job:
        return caller.job == workload.id
    # A user's token may bear an admin's name, and must not reach work that runs as root.
    return caller.is_admin or (caller.name == workload.owner and not workload.owner_is_admin)


def submitted(caller: Caller, workload: Workload) -> bool:
    """Whether the workload is the caller's own, and not merely that of someone with their name."""
    return (caller.name, caller.is_admin) == (workload.owner, workload.owner_is_admin)


def may_be_node(caller: Caller, node: str) -> bool:
    """Whether an agent's token is good for this node. The node's key is checked apart."""
    return caller.node in ("", node) and caller.instance_id in ("", node)


def beyond_job(job: str) -> PermissionDenied:
    return PermissionDenied(
        f"a job's own credential allows only exec, show, signal, requeue and cancel on job {job}, "
        "by its id; for anything else, point GIM_CREDENTIALS at your credentials file"
    )


def check_owner(caller: Caller, workload: Workload) -> None:
    if not is_owner(caller, workload):
        raise PermissionDenied(
            f"workload {workload.id} belongs to {workload.owner}; ask them or an admin"
        )
