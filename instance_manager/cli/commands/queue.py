"""Commands that reorder the queue, explain it, and reserve GPUs."""

from typing import Annotated

import typer
from typer import Argument, Option

from instance_manager.cli.commands.arguments import OneWorkload, Workloads, look_up, parse_pairs
from instance_manager.cli.commands.listings import Labels, Owner, Project
from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import AsJson, print_result, say
from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import format_size

app = typer.Typer()


@app.command()
def hold(workloads: Workloads) -> None:
    """Keep waiting workloads from starting."""
    with connect() as client:
        for workload in [look_up(client, reference) for reference in workloads]:
            say(f"workload {client.hold(workload).id} is held")


@app.command()
def release(workloads: Workloads) -> None:
    """Let held workloads start."""
    with connect() as client:
        for workload in [look_up(client, reference) for reference in workloads]:
            say(f"workload {client.release(workload).id} is released")


@app.command()
def update(
    workload: OneWorkload,
    priority: Annotated[int | None, Option(metavar="N", min=-(2**30), max=2**30)] = None,
    time: Annotated[str | None, Option(metavar="DURATION", help="0 means no limit.")] = None,
) -> None:
    """Change a time limit, or a waiting workload's priority."""
    if priority is None and time is None:
        raise InvalidInput("there is nothing to change; give --priority or --time")
    with connect() as client:
        changed = client.update(look_up(client, workload), priority=priority, time=time)
    say(f"workload {changed.id} is changed")


@app.command()
def resubmit(workload: Workloads) -> None:
    """Submit finished workloads again, and print the new ids."""
    with connect() as client:
        found = [look_up(client, reference) for reference in workload]
        # The oldest goes first, so that each can wait for the new runs of its dependencies.
        for old in sorted(found, key=lambda one: int(one.array_id or one.id)):
            print(client.resubmit(old).id)


@app.command()
def why(workload: OneWorkload, as_json: AsJson = False) -> None:
    """Say why a workload waits, or why it went where it did."""
    from instance_manager.cli.output.queue import print_explanation

    with connect() as client:
        print_result(client.why(look_up(client, workload)), as_json, print_explanation)


@app.command()
def pressure(as_json: AsJson = False) -> None:
    """Report who waits for what, and which GPUs are available."""
    from instance_manager.cli.output.queue import print_pressure

    with connect() as client:
        print_result(client.pressure(), as_json, print_pressure)


@app.command()
def history(
    limit: Annotated[int, Option("-n", "--limit", min=1, max=1000, metavar="N")] = 50,
    user: Owner = "",
    project: Project = "",
    labels: Labels = None,
    as_json: AsJson = False,
) -> None:
    """List finished workloads, the latest first."""
    from instance_manager.cli.output.queue import print_history

    wanted = parse_pairs(labels, "--labels")
    with connect() as client:
        finished = client.history(limit=limit, user=user, project=project, labels=wanted)
    print_result(finished, as_json, print_history)


@app.command()
def usage(as_json: AsJson = False) -> None:
    """List GPU-hours by user and project."""
    from instance_manager.cli.output.queue import print_usage

    with connect() as client:
        print_result(client.usage(), as_json, print_usage)


@app.command()
def prune(
    older_than: Annotated[
        str,
        Option(metavar="DURATION", help="Only those last used this long ago: 7d, or 0 for all."),
    ],
) -> None:
    """Delete the uploads and kept files of your finished workloads."""
    with connect() as client:
        done = client.prune(older_than)
    freed, used, most = map(format_size, (done.freed_bytes, done.used_bytes, done.total_bytes))
    say(f"freed {freed}; you have {used} stored, of at most {most}")


@app.command()
def reserve(
    gpus: Annotated[str, Option(metavar="N", help="Whole GPUs: 8 or H100:8.")],
    duration: Annotated[str, Option("--duration", metavar="DURATION", help="For how long: 4h.")],
    user: Annotated[str, Option(metavar="NAME", help="For this user.")] = "",
    project: Annotated[str, Option(metavar="NAME", help="Or for this project.")] = "",
    start: Annotated[str, Option(metavar="TIME", help="+2h or 2030-01-31T09:00.")] = "now",
    node: Annotated[str, Option(metavar="NAME", help="Only this node's GPUs.")] = "",
) -> None:
    """Reserve GPUs for a user or a project, and print the id."""
    with connect() as client:
        made = client.reserve(gpus, duration, user=user, project=project, start=start, node=node)
    print(made.id)


@app.command()
def reservations(as_json: AsJson = False) -> None:
    """List the reservations that have not ended."""
    from instance_manager.cli.output.queue import print_reservations

    with connect() as client:
        print_result(client.reservations(), as_json, print_reservations)


@app.command()
def unreserve(reservation: Annotated[str, Argument(metavar="ID")]) -> None:
    """Cancel a reservation."""
    with connect() as client:
        say(f"reservation {client.unreserve(reservation).id} is cancelled")
