"""The `simulate` command."""

import csv
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from instance_manager.common.errors import InvalidInput

app = typer.Typer()


@app.command()
def simulate(
    nodes: Annotated[Path, Option(metavar="CSV", help="The fleet.")],
    workloads: Annotated[Path, Option(metavar="CSV", help="The workloads, in order of arrival.")],
    strategy: Annotated[str, Option(metavar="NAME", help="How to choose among nodes.")] = "binpack",
    placements: Annotated[
        Path | None, Option(metavar="CSV", help="Write name,node,gpus here.")
    ] = None,
) -> None:
    """Run a trace through the scheduler and print the GPU allocation."""
    from rich.console import Console
    from rich.progress import track

    from instance_manager.simulation.packing import pack_in_order
    from instance_manager.simulation.trace import WHOLE, read_arrivals, read_nodes

    fleet, arrivals = read_nodes(nodes), read_arrivals(workloads)
    run = pack_in_order(fleet, arrivals, strategy)
    spots = list(track(run, strategy, len(arrivals), console=Console(stderr=True)))
    pairs = list(zip(arrivals, spots, strict=True))
    gpus = sum(node.gpus for node in fleet)
    allocated = sum(arrival.demand for arrival, spot in pairs if spot) / WHOLE
    print(f"placed {sum(map(bool, spots)):,} of {len(spots):,} workloads on {len(fleet):,} nodes")
    print(f"allocated {allocated:,.1f} of {gpus:,} GPUs: {100 * allocated / gpus:.2f}%")
    if placements:
        rows = [
            (a.name, *((s.node, "|".join(map(str, s.gpus))) if s else ("", ""))) for a, s in pairs
        ]
        try:
            with placements.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([("name", "node", "gpus"), *rows])
        except OSError as error:
            raise InvalidInput(f"cannot write {placements}: {error.strerror}") from None
