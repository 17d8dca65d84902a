"""The `simulate` and `export-trace` commands."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, TypeVar

import typer
from typer import Option

from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import AsJson, print_json, print_table, say
from instance_manager.cli.times import parse_past_time
from instance_manager.common.errors import GimError, InvalidInput
from instance_manager.common.units import format_duration, plural

T = TypeVar("T")

app = typer.Typer()

# The heading and format of each figure.
_COLUMNS: Final[Mapping[str, tuple[str, Callable[[Any], str]]]] = {
    "strategy": ("STRATEGY", "{}".format),
    "size": ("SIZE", lambda size: size.replace("_", "-")),
    "placed": ("PLACED", "{:,}".format),
    "allocated_percent": ("ALLOCATED", "{:.2f}%".format),
    "at_100_percent": ("AT-100%", "{:.2f}%".format),
    "at_130_percent": ("AT-130%", "{:.2f}%".format),
    "multi_gpu_placed": ("MULTI-GPU", "{:,}".format),
    "early_refusals": ("EARLY-REFUSALS", "{:,}".format),
    "waited": ("WAITED", "{:,}".format),
    "mean_wait_seconds": ("MEAN-WAIT", format_duration),
    "p95_wait_seconds": ("P95-WAIT", format_duration),
    "longest_wait_seconds": ("LONGEST-WAIT", format_duration),
    "utilisation_percent": ("UTILISATION", "{:.2f}%".format),
    "peak_percent": ("PEAK", "{:.2f}%".format),
}


@app.command()
def simulate(
    nodes: Annotated[Path, Option(metavar="CSV", help="The fleet.")],
    workloads: Annotated[Path, Option(metavar="CSV", help="The workloads, in order of arrival.")],
    strategy: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="pack (the default), binpack, spread, fgd or best-fit. Repeat it to compare.",
        ),
    ] = None,
    in_time: Annotated[
        bool, Option("--replay", help="Let workloads arrive, wait and leave at the trace's times.")
    ] = False,
    seed: Annotated[int | None, Option(metavar="N", help="Shuffle the nodes.")] = None,
    max_nodes: Annotated[
        int | None, Option(metavar="N", min=1, help="Use only the first N nodes, once shuffled.")
    ] = None,
    add_node: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Add a node like this one. Repeat it to add more."),
    ] = None,
    placements: Annotated[
        Path | None, Option(metavar="CSV", help="Write name,node,gpus here.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the allocation as .png, .svg or .pdf.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a trace through the scheduler and print the GPU allocation."""
    from instance_manager.simulation import outputs, packing, replay
    from instance_manager.simulation.fleet import check_strategy, copies_of, scheduler_for, shuffled
    from instance_manager.simulation.trace import read_arrivals, read_nodes, read_stays

    strategies = list(dict.fromkeys(strategy or ["pack"]))
    for name in strategies:
        check_strategy(name)
    if placements and len(strategies) > 1:
        raise InvalidInput("--placements holds the result of one strategy; give only one")
    if placements:
        outputs.check_writable(placements, [nodes, workloads])
    if plot:
        outputs.check_plottable(plot)
        outputs.check_writable(plot, [nodes, workloads, placements or nodes])
    fleet = read_nodes(nodes)
    added = copies_of(fleet, add_node or ())
    fleet = (fleet if seed is None else shuffled(fleet, seed))[:max_nodes] + added
    if not (gpus := sum(node.gpus for node in fleet)):
        raise InvalidInput(f"the first {plural(len(fleet), 'node')} hold no GPU; raise --max-nodes")
    arrivals, stays = read_stays(workloads) if in_time else (read_arrivals(workloads), [])

    results: list[dict[str, Any]] = []
    by_size: dict[str, dict[str, dict[str, Any]]] = {}
    curves: dict[str, outputs.Curve] = {}
    for name in strategies:
        scheduler = scheduler_for(name, fleet, arrivals)
        if in_time:
            starts = _run(replay.replay(fleet, arrivals, stays, scheduler), name, len(arrivals))
            spots = list(map({s.row: s.spot for s in starts}.get, range(len(arrivals))))
            curves[name] = usage = replay.usage_curve(fleet, arrivals, stays, starts)
            figures = replay.summarise_replay(stays, starts, usage)._asdict()
            waits = replay.waits_by_size(arrivals, stays, starts)
            by_size[name] = {size: each._asdict() for size, each in waits.items()}
        else:
            spots = _run(packing.pack_in_order(fleet, arrivals, scheduler), name, len(arrivals))
            curves[name] = packing.allocation_curve(fleet, arrivals, spots)
            figures = packing.summarise_packing(fleet, arrivals, spots)._asdict()
        results.append({"strategy": name, **figures})

    if as_json:
        sizes = {"nodes": len(fleet), "gpus": gpus, "workloads": len(arrivals)}
        for result in results if in_time else ():
            result["waits_by_size"] = by_size[result["strategy"]]
        print_json({**sizes, "results": results})
    else:
        work, machines = plural(len(arrivals), "workload"), plural(len(fleet), "node")
        print(f"{work} on {machines} with {plural(gpus, 'GPU')}")
        _print_figures(results)
        if in_time:
            print()
            _print_figures(
                [
                    {"size": size, "strategy": name, **by_size[name][size]}
                    for size in by_size[strategies[0]]
                    for name in strategies
                ]
            )
    if placements:
        outputs.write_placements(placements, arrivals, spots)
    if plot:
        (outputs.plot_replay if in_time else outputs.plot_packing)(plot, curves)


@app.command()
def export_trace(
    nodes: Annotated[Path, Option(metavar="CSV", help="Write the fleet here.")],
    workloads: Annotated[Path, Option(metavar="CSV", help="Write its finished work here.")],
    since: Annotated[
        str, Option(metavar="TIME", help="From 30d (ago), 2030-01-31 or 2030-01-31T09:00.")
    ] = "",
    until: Annotated[
        str, Option(metavar="TIME", help="Up to this time; a date means its start.")
    ] = "",
    force: Annotated[bool, Option("--force", help="Replace the files if they exist.")] = False,
) -> None:
    """Write the fleet and its finished work as a trace for `gim simulate`."""
    from instance_manager.simulation.export.export import trace_of
    from instance_manager.simulation.export.files import write_nodes, write_workloads
    from instance_manager.simulation.export.losses import describe_losses
    from instance_manager.simulation.export.workloads import Period
    from instance_manager.simulation.outputs import check_writable

    period = Period(
        parse_past_time(since) if since else 0, parse_past_time(until) if until else math.inf
    )
    if period.since >= period.until:
        raise InvalidInput("--since is not before --until; swap them")
    for path, other in ((nodes, workloads), (workloads, nodes)):
        check_writable(path, [other])
        if path.is_file() and not force:
            raise InvalidInput(f"{path} exists; choose another name, or replace it with --force")
    with connect() as client:
        fleet = [status.node for status in client.nodes()]
        # In this order, work that finishes between the two calls is in both, and not in neither.
        live, finished = client.queue(), client.history(limit=None, since=period.since)
    work = list({workload.id: workload for workload in (*live, *finished)}.values())
    machines, rows, losses = trace_of(fleet, work, period)
    if not (gpus := sum(node.gpus for node in machines)):
        raise GimError("the fleet has no GPU now, and a trace needs one; export once a node joins")
    for line in describe_losses(losses):
        say(line)
    if not rows:
        raise GimError("no finished work ran in that period; `gim history` lists what is kept")
    write_nodes(nodes, machines)
    write_workloads(workloads, rows)
    say(f"wrote {plural(len(machines), 'node')} with {plural(gpus, 'GPU')} to {nodes}")
    say(f"wrote {plural(len(rows), 'row')} to {workloads}")


def _run(steps: Iterable[T], name: str, total: int) -> list[T]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    hidden = not console.is_terminal
    return list(track(steps, name, total, console=console, transient=True, disable=hidden))


def _print_figures(rows: Sequence[Mapping[str, Any]]) -> None:
    print_table([_COLUMNS[key][0] for key in rows[0]], map(_cells, rows))


def _cells(result: Mapping[str, Any]) -> list[str]:
    return ["-" if x is None else _COLUMNS[key][1](x) for key, x in result.items()]
