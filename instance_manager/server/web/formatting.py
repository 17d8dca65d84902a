"""How records read on the page. Only fields that are named one by one ever reach it."""

import json
from typing import Final

Row = dict[str, object]

_MAX_TEXT: Final = 400


def clipped(text: str) -> str:
    return text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT - 1]}…"


def to_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
