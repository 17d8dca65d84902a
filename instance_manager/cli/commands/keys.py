"""Commands that manage the API keys with which programs call services."""

from typing import Annotated

import typer
from typer import Argument

from instance_manager.cli.connect import connect
from instance_manager.cli.output.render import AsJson, print_listing, say

app = typer.Typer(
    name="key", help="Create, list and revoke API keys for services.", no_args_is_help=False
)


@app.command()
def create(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="For an admin: whose key it is, if not yours.")
    ] = None,
) -> None:
    """Make a key that can call services and do nothing else, and print it."""
    with connect() as client:
        print(client.create_api_key(name or ""))


@app.command("list")
def list_keys(as_json: AsJson = False) -> None:
    """List your keys, or everyone's if you are an admin. Their secrets are not kept."""
    from instance_manager.cli.output.cluster import print_tokens

    with connect() as client:
        if_empty = "there are no keys; `gim key create` makes one"
        print_listing(client.api_keys(), as_json, print_tokens, if_empty)


@app.command()
def revoke(key_id: Annotated[str, Argument(metavar="ID")]) -> None:
    """End a key. Requests that have begun go on."""
    with connect() as client:
        revoked = client.revoke_api_key(key_id)
        say(f"key {revoked.id} of {revoked.name} is revoked")
