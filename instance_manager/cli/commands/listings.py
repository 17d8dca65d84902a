"""Commands that list workloads, their readings, nodes, GPUs, pools and instances."""

import functools
import math
import shutil
import sys
import time
from typing import Annotated

import typer

from instance_manager.cli.commands.arguments import OneWorkload, look_up, parse_pairs, split_commas
from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import AsJson, print_listing, print_result, say
from instance_manager.common.errors import InvalidInput, NotFound

app = typer.Typer()


Owner = Annotated[str, typer.Option("--user", metavar="NAME", help="Only this user's.")]
Project = Annotated[str, typer.Option("--project", metavar="NAME", help="Only this project's.")]
Labels = Annotated[
    list[str] | None,
    typer.Option("--labels", metavar="NAME=VALUE", help="Only with this label; repeatable."),
]

_WATCH_SECONDS = 1.0
_NO_NODES = "no node has joined; start one with `gim agent`, or add a pool to the config file"


@app.command()
def show(workload: OneWorkload, as_json: AsJson = False) -> None:
    """Show a workload: its state, its GPUs, what it uses, and why it waits."""
    from instance_manager.cli.output.tables import print_workload

    with connect() as client:
        print_result(look_up(client, workload), as_json, print_workload)


@app.command()
def queue(
    user: Owner = "",
    project: Project = "",
    labels: Labels = None,
    state: Annotated[list[str] | None, typer.Option("--state", metavar="STATE,...")] = None,
    watch: Annotated[bool, typer.Option("-w", "--watch", help="Print it as it changes.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the workloads that wait, run or still hold claims."""
    from instance_manager.cli.output.tables import print_queue

    states, wanted = split_commas(state), parse_pairs(labels, "--labels")
    what = "matching work" if user or project or states or wanted else "work"
    if_empty = "" if watch else f"no {what} waits or runs; `gim history` lists what has finished"
    shown, on_screen = None, watch and sys.stdout.isatty()
    with connect() as client:
        while True:
            workloads = client.queue(user=user, project=project, states=states, labels=wanted)
            if on_screen or workloads != shown:
                print("\x1b[H\x1b[J" * on_screen, end="")
                print_listing(shown := workloads, as_json, print_queue, if_empty)
            if not watch:
                return
            sys.stdout.flush()
            time.sleep(_WATCH_SECONDS)


@app.command()
def top(
    workload: Annotated[str, typer.Argument(metavar="[ID]", help="Only this one or array.")] = "",
    user: Owner = "",
    project: Project = "",
    sort: Annotated[
        str, typer.Option(metavar="KEY", help="gpu, gpu-memory, cpu, memory, idle, user or id.")
    ] = "gpu",
    once: Annotated[bool, typer.Option("--once", help="Print it once, and exit.")] = False,
    as_json: AsJson = False,
) -> None:
    """Watch what running work uses, against what it holds."""
    from instance_manager.cli.output.top import ORDERS, in_order, top_lines, top_title
    from instance_manager.cli.streams.live_view import Screenful, show_live

    if sort not in ORDERS:
        raise InvalidInput(f"--sort {sort!r} is not a key; use {', '.join(ORDERS)}")
    with connect() as client:

        def fetch(rows: int) -> Screenful:
            reply = client.top(ORDERS[sort], rows, workload, user=user, project=project)
            table = functools.partial(top_lines, reply.parts)
            return Screenful(top_title(reply.totals), table, reply.totals.parts)

        if once or as_json or not (sys.stdin.isatty() and sys.stdout.isatty()):
            parts = in_order(client.readings(workload, user=user, project=project), ORDERS[sort])
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
            if_empty = "no running work matches; `gim queue` lists what waits"
            print_listing(
                parts, as_json, lambda _: print("\n".join(top_lines(parts, width))), if_empty
            )
        else:
            show_live(fetch)


@app.command()
def nodes(as_json: AsJson = False) -> None:
    """List the nodes, and what is free on each."""
    from instance_manager.cli.output.tables import print_nodes

    with connect() as client:
        print_listing(client.nodes(), as_json, print_nodes, _NO_NODES)


@app.command()
def gpus(as_json: AsJson = False) -> None:
    """List every GPU, with its readings, holders and faults."""
    from instance_manager.cli.output.gpus import describe_gpus, print_gpus

    with connect() as client:
        found = client.nodes()
    if_empty = "no node has a GPU; `gim doctor` on a node says why" if found else _NO_NODES
    print_listing(describe_gpus(found), as_json, print_gpus, if_empty)


@app.command()
def pools(as_json: AsJson = False) -> None:
    """List the pools: their machines, cost and errors."""
    from instance_manager.cli.output.tables import print_pools

    with connect() as client:
        reply = client.pools()
    print_listing(reply.pools, as_json, print_pools, _NO_NODES)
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
    from instance_manager.cli.output.tables import print_histories, print_instances

    with connect() as client:
        found = client.instances(cluster=cluster)
    if not instance:
        if_empty = f"cluster {cluster!r} has no instances" if cluster else _NO_NODES
        print_listing(found, as_json, print_instances, if_empty)
    elif named := [one for one in found if instance in (one.instance_id, one.node_id)]:
        print_result(named, as_json, print_histories)
    else:
        raise NotFound(f"there is no instance {instance!r}; `gim instances` lists them")
