"""Commands that take nodes and GPUs out of use, and put them back."""

import time
from typing import Annotated, Final

import typer
from typer import Argument, Option

from instance_manager.cli.commands.arguments import Reason
from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import say
from instance_manager.common.errors import WrongState
from instance_manager.common.units import parse_duration

app = typer.Typer()

_Node = Annotated[str, Argument(metavar="NODE", show_default=False)]
_POLL_SECONDS: Final = 0.5


@app.command()
def cordon(node: _Node, reason: Reason = "") -> None:
    """Close a node to new work."""
    with connect() as client:
        client.cordon(node, reason=reason)
    say(f"node {node} is cordoned")


@app.command()
def uncordon(node: _Node) -> None:
    """Open a node to new work again, ending any drain."""
    with connect() as client:
        client.uncordon(node)
    say(f"node {node} is open")


@app.command()
def drain(
    node: _Node,
    deadline: Annotated[
        str, Option(metavar="DURATION", help="Then stop what still runs, and queue it again.")
    ] = "",
    wait: Annotated[bool, Option("--wait", help="Return only once the node is empty.")] = False,
    reason: Reason = "",
) -> None:
    """Empty a node. Its services move, and its jobs are left to finish."""
    with connect() as client:
        client.drain(node, deadline=parse_duration(deadline) if deadline else None, reason=reason)
        say(f"node {node} is draining")
        while wait and (busy := [s for s in client.nodes() if s.node.name == node and s.holders]):
            if not busy[0].node.HasField("drain"):
                raise WrongState(f"node {node} was uncordoned before it was empty")
            time.sleep(_POLL_SECONDS)
    if wait:
        say(f"node {node} is empty")


@app.command()
def remove_node(node: _Node, reason: Reason = "") -> None:
    """Forget a node for good. Its work runs again elsewhere, so be sure that it is off.

    Given an instance whose termination keeps failing, this vouches that its machine is gone.
    """
    with connect() as client:
        client.remove_node(node, reason=reason)
    say(f"node {node} is removed")


@app.command()
def clear_gpu(uuid: Annotated[str, Argument(metavar="UUID", show_default=False)]) -> None:
    """Put a quarantined GPU back in use."""
    with connect() as client:
        client.clear_gpu(uuid)
    say(f"GPU {uuid} is cleared")
