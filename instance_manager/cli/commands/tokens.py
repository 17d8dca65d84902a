"""Commands that manage the tokens with which users and agents call the server."""

import enum
from pathlib import Path
from typing import Annotated, Final

import typer
from typer import Argument, Option

from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import AsJson, print_listing, say
from instance_manager.common.errors import InvalidInput

app = typer.Typer(name="token", help="Create, list and revoke credentials.", no_args_is_help=False)


class Role(enum.StrEnum):
    """The choices for `--role`."""

    user = enum.auto()
    viewer = enum.auto()
    admin = enum.auto()
    agent = enum.auto()
    gateway = enum.auto()


_HOW_TO_USE: Final = {
    Role.user: (
        "{name} sets GIM_CREDENTIALS to its path, and needs a Unix account of that name on each "
        "node whose agent runs as root"
    ),
    Role.viewer: "{name} sets GIM_CREDENTIALS to its path",
    Role.admin: "{name} sets GIM_CREDENTIALS to its path",
    Role.agent: "give it to `gim agent --name {name}` as --credentials",
    Role.gateway: "give it to `gim gateway` as --credentials",
}


@app.command()
def create(
    name: Annotated[str, Argument(metavar="NAME", help="An account or, for an agent, its node.")],
    role: Annotated[Role, Option(case_sensitive=False)] = Role.user,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write it to this new file.")
    ] = None,
) -> None:
    """Make a token, and print a credentials file with it."""
    from instance_manager.common.files import write_private

    if output and (output.exists() or not output.absolute().parent.is_dir()):
        raise InvalidInput(f"{output} exists, or its folder does not; name a new file")
    with connect() as client:
        credentials = client.create_token(name, role=role)
    if output:
        write_private(output, credentials.encode())
        say(f"wrote {output}; {_HOW_TO_USE[role].format(name=name)}")
    else:
        print(credentials, end="")


@app.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List the tokens. Their secrets are not kept."""
    from instance_manager.cli.output.cluster import print_tokens

    with connect() as client:
        if_empty = "there are no tokens; `gim token create` makes one"
        print_listing(client.tokens(), as_json, print_tokens, if_empty)


@app.command()
def revoke(token: Annotated[str, Argument(metavar="ID|NAME")]) -> None:
    """End a token, or all of a name's, with the calls that use it. Its work goes on."""
    with connect() as client:
        for revoked in client.revoke_token(token):
            say(f"token {revoked.id} of {revoked.name} is revoked")
