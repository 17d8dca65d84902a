"""Commands that reorder the queue, explain it, and reserve GPUs."""

from typing import Annotated, Final

import typer
from typer import Argument, Option

from instance_manager.cli.commands.arguments import (
    OneWorkload,
    Workloads,
    look_up,
    option,
    parse_pairs,
    split_commas,
)
from instance_manager.cli.commands.listings import Labels, Owner, Project
from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import AsJson, print_listing, print_result, say
from instance_manager.cli.times import local_zone_name, parse_past_time
from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import format_size

app = typer.Typer()

_GROUPS: Final = ("day", "user", "project", "model")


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
    state: Annotated[
        list[str] | None, option("STATE,...", "Succeeded, failed or cancelled.", "--state")
    ] = None,
    since: Annotated[str, option("TIME", "Finished since 7d (ago) or 2030-01-31T09:00.")] = "",
    name: Annotated[str, option("NAME", "Only with this name.", "--name")] = "",
    as_json: AsJson = False,
) -> None:
    """List finished workloads, the latest first."""
    from instance_manager.cli.output.queue import print_history

    wanted, earliest = parse_pairs(labels, "--labels"), parse_past_time(since) if since else 0
    with connect() as client:
        finished = client.history(
            limit=limit,
            user=user,
            project=project,
            labels=wanted,
            name=name,
            since=earliest,
            states=split_commas(state),
        )
    what = "matching work" if any((user, project, wanted, name, since, state)) else "work"
    if_empty = f"no {what} has finished; `gim queue` lists what waits or runs"
    print_listing(finished, as_json, print_history, if_empty)


@app.command()
def usage(
    since: Annotated[str, option("TIME", "From 7d (ago), 2030-01-31 or 2030-01-31T09:00.")] = "",
    until: Annotated[str, option("TIME", "Up to this time; a date means its start.")] = "",
    by: Annotated[
        list[str] | None, option("KEY,...", "Any of day, user, project and model.", "--by")
    ] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
) -> None:
    """List GPU-hours by user and project, or report on a period.

    With --since, --until, --by or --csv, it gives held and busy GPU-hours, by user, project and
    model unless --by says otherwise, and the cost of launched machines.
    """
    from instance_manager.cli.output import usage as output
    from instance_manager.cli.output.queue import print_usage

    if not (since or until or by or as_csv):
        with connect() as client:
            print_listing(client.usage(), as_json, print_usage, "no work has held a GPU yet")
        return
    if as_json and as_csv:
        raise InvalidInput("give --json or --csv, but not both")
    keys = list(dict.fromkeys(map(str.lower, split_commas(by)) if by else _GROUPS[1:]))
    if unknown := [key for key in keys if key not in _GROUPS]:
        raise InvalidInput(f"usage cannot be grouped by {unknown[0]!r}; use {', '.join(_GROUPS)}")
    start, end = (parse_past_time(text) if text else 0 for text in (since, until))
    zone = local_zone_name() if "day" in keys else ""
    with connect() as client:
        report = client.usage_report(since=start, until=end, by_day="day" in keys, time_zone=zone)
    for_programs = output.print_usage_csv if as_csv else output.print_usage_json
    (for_programs if as_csv or as_json else output.print_usage_table)(report, keys)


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
        if_empty = "there are no reservations; `gim reserve` makes one"
        print_listing(client.reservations(), as_json, print_reservations, if_empty)


@app.command()
def unreserve(reservation: Annotated[str, Argument(metavar="ID")]) -> None:
    """Cancel a reservation."""
    with connect() as client:
        say(f"reservation {client.unreserve(reservation).id} is cancelled")
