"""Commands that show what has happened, and check the records against the fleet."""

from typing import Annotated, Final

import typer
from typer import Argument, Option

from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import AsJson, print_listing, print_result

app = typer.Typer()

_UNVERIFIED: Final = 3


@app.command()
def events(
    name: Annotated[
        str, Argument(metavar="[NAME]", help="Only this workload, node or other thing.")
    ] = "",
    limit: Annotated[int, Option("-n", "--limit", min=1, max=1000, metavar="N")] = 50,
    user: Annotated[str, Option(metavar="NAME", help="Only what this user did.")] = "",
    kind: Annotated[str, Option("--kind", metavar="KIND", help="workload, node, token...")] = "",
    as_json: AsJson = False,
) -> None:
    """List who changed what, and why. The latest comes last."""
    from instance_manager.cli.output.cluster import print_events

    with connect() as client:
        found = client.events(name, limit=limit, user=user, kind=kind)
    if_empty = "no event matches" if name or user or kind else "there are no events"
    print_listing(found[::-1], as_json, print_events, if_empty)


@app.command()
def check(as_json: AsJson = False) -> int:
    """Compare the store with the agents, the providers and the file store.

    Exits with 1 on a fault, and with 3 if some of them did not answer.
    """
    from instance_manager.cli.output.cluster import print_check

    with connect() as client:
        reply = client.check()
    print_result(reply, as_json, print_check)
    if any(finding.kind != finding.UNVERIFIED for finding in reply.findings):
        return 1
    return _UNVERIFIED if reply.findings else 0
