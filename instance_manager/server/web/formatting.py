"""How records read on the page. Only fields that are named one by one ever reach it."""

import json
from typing import Final

from instance_manager.v1.node_pb2 import Node

Row = dict[str, object]

_MAX_TEXT: Final = 400


def clipped(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


def node_states(node: Node) -> list[str]:
    """Why it takes no new work."""
    silent = [] if node.state == Node.READY else [Node.State.Name(node.state)]
    closed = ["draining"] if node.HasField("drain") else ["cordoned"] * node.cordoned
    closed += ["unwell"] * bool(node.inventory.trouble)
    return [word.lower().replace("_", "-") for word in (*silent, *closed)]


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
