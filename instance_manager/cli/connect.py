"""The client, loaded only by the commands that call a server."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from instance_manager.client.client import Client


def connect() -> "Client":
    from instance_manager.client.client import Client

    return Client()
