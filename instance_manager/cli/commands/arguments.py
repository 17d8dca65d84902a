"""The arguments and flags that several commands take, and reading them."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from instance_manager.cli.output.render import say
from instance_manager.common.errors import InvalidInput

if TYPE_CHECKING:
    from instance_manager.client.client import Client
    from instance_manager.v1.workload_pb2 import Workload


Workloads = Annotated[list[str], Argument(metavar="ID...", help="Ids or names.")]
OneWorkload = Annotated[str, Argument(metavar="ID", help="An id or a name.")]

Reason = Annotated[str, Option(metavar="TEXT", help="Why, for `gim events`.", show_default=False)]

Stdin = Annotated[bool, Option("-i", "--interactive", help="Pass standard input to it.")]
Tty = Annotated[bool, Option("-t", "--tty", help="Give it a terminal.")]


def option(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def look_up(client: "Client", reference: str) -> "Workload":
    """The workload that an id or a name means. The user is told if others have that name too."""
    found = client.show(reference)
    for warning in found.warnings:
        say(warning)
    return found


def split_commas(entries: Iterable[str] | None) -> list[str]:
    return [word.strip() for entry in entries or () for word in entry.split(",")]


def parse_pairs(entries: Iterable[str] | None, flag: str) -> dict[str, str]:
    """Parse the NAME=VALUE entries of a repeatable flag."""
    split = [entry.partition("=") for entry in entries or ()]
    if wrong := [name for name, equals, _ in split if not (name and equals)]:
        raise InvalidInput(f"{flag} {wrong[0]!r} has no value; write NAME=VALUE")
    return {name: value for name, _, value in split}
