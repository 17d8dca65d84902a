"""How records read on the page. Only fields that are named one by one ever reach it."""

import json
from typing import Final

from instance_manager.v1.workload_pb2 import Workload

Row = dict[str, object]

_MAX_TEXT: Final = 400
_MAX_TITLE: Final = 64


def clipped(text: str, length: int = _MAX_TEXT) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def title(workload: Workload) -> str:
    """Arguments are left out: they may hold secrets, and the page may hang on a wall."""
    spec = workload.spec
    program = spec.command[0].rpartition("/")[2] if spec.command else spec.image
    return clipped(spec.name or program, _MAX_TITLE)


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
