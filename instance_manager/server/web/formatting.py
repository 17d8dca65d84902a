"""How records read on the page. Only fields that are named one by one ever reach it."""

import json
from typing import Final

from instance_manager.v1.workload_pb2 import Workload

Row = dict[str, object]

_MAX_TEXT: Final = 400


def clipped(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


def title(workload: Workload) -> str:
    """Arguments are left out: they may hold secrets, and the page may hang on a wall."""
    spec = workload.spec
    program = spec.command[0].rpartition("/")[2] if spec.command else spec.image
    return spec.name or clipped(program)


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
