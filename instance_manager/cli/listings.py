"""Commands that show what there is."""

from typing import Annotated

import typer

from instance_manager.cli.connect import connect
from instance_manager.cli.render import AsJson, print_json
from instance_manager.cli.work import OneWorkload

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
def instances(
    cluster: Annotated[
        str, typer.Option(metavar="ID", help="An outside autoscaler's cluster.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """List the machines' lifecycle records."""
    with connect() as client:
        _print(client.instances(cluster=cluster), as_json, "print_instances")
