"""Commands that show what there is."""

from typing import Annotated

import typer

from instance_manager.cli.connect import connect
from instance_manager.cli.render import AsJson, print_json, say
from instance_manager.cli.work import OneWorkload
from instance_manager.common.errors import NotFound

app = typer.Typer()


def _print(content: object, as_json: bool, view: str) -> None:
    from instance_manager.cli import views

    (print_json if as_json else getattr(views, view))(content)


@app.command()
def show(workload: OneWorkload, as_json: AsJson = False) -> None:
    """Show a workload: its state, its GPUs, and why it waits."""
    with connect() as client:
        _print(client.show(workload), as_json, "print_workload")


@app.command()
def queue(as_json: AsJson = False) -> None:
    """List the workloads that wait, run or still hold claims."""
    with connect() as client:
        _print(client.queue(), as_json, "print_queue")


@app.command()
def nodes(as_json: AsJson = False) -> None:
    """List the nodes, and what is free on each."""
    with connect() as client:
        _print(client.nodes(), as_json, "print_nodes")


@app.command()
def gpus(as_json: AsJson = False) -> None:
    """List every GPU: its readings, who holds it, and what is wrong with it."""
    from instance_manager.cli.gpu_view import describe_gpus, print_gpus

    with connect() as client:
        (print_json if as_json else print_gpus)(describe_gpus(client.nodes()))


@app.command()
def pools(as_json: AsJson = False) -> None:
    """List the pools: their machines, cost and errors."""
    with connect() as client:
        reply = client.pools()
    _print(reply.pools, as_json, "print_pools")
    if reply.config_error:
        say(f"the latest edit of the config was refused: {reply.config_error}")
    if reply.paused:
        say("the store was restored: no machine is launched or terminated until `gim resume`")


@app.command()
def instances(
    instance: Annotated[str, typer.Argument(metavar="[ID]", help="Show this one's history.")] = "",
    cluster: Annotated[str, typer.Option(metavar="ID", help="An outside autoscaler's.")] = "",
    as_json: AsJson = False,
) -> None:
    """List the machines' lifecycle records."""
    with connect() as client:
        found = client.instances(cluster=cluster)
    if not instance:
        _print(found, as_json, "print_instances")
    elif named := [one for one in found if instance in (one.instance_id, one.node_id)]:
        _print(named, as_json, "print_histories")
    else:
        raise NotFound(f"there is no instance {instance!r}; `gim instances` lists them")


@app.command()
def why(workload: OneWorkload, as_json: AsJson = False) -> None:
    """Say what a workload is waiting for."""
    with connect() as client:
        _print(client.show(workload), as_json, "print_why")
