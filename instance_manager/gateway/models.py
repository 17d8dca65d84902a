"""Finding the `model` that a request to OpenAI's API names.

A body is scanned and not parsed, because a parsed one can take twenty times its size in memory,
and would hold up every other request meanwhile. The replica judges the rest of it.
"""

import asyncio
import json
import re
from typing import Final

from instance_manager.gateway.headers import as_sent

# A string, or a bracket. The closing quote is optional so that no text is ever scanned twice.
_JSON_TOKEN: Final = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_JSON_VALUE: Final = re.compile(rb'\s*+:\s*+("(?:[^"\\]|\\.){0,1024}+")')
_DEPTHS: Final = {ord("{"): 1, ord("["): 1, ord("}"): -1, ord("]"): -1}
_MODEL_FIELD: Final = re.compile(
    rb'\r\ncontent-disposition: *+form-data; *+name=(?:"model"|model\b(?![-.\[]))', re.IGNORECASE
)
_BOUNDARY: Final = re.compile(r';\s*+boundary\s*+=\s*+(?:"([^"]+)"|([^\s;"]+))', re.IGNORECASE)
_MAX_PART_BYTES: Final = 4096
# Other requests get a turn after this many tokens or parts.
_STEPS_PER_TURN: Final = 1000


async def model_in(body: bytes | bytearray, content_type: str) -> str:
    """Returns an empty string if the body names no model."""
    if content_type.lower().startswith("multipart/"):
        found = _BOUNDARY.search(content_type)
        return await _in_form(body, as_sent(found[1] or found[2])) if found else ""
    return await _in_json(body)


async def _in_json(body: bytes | bytearray) -> str:
    depth = 0
    for step, token in enumerate(_JSON_TOKEN.finditer(body), 1):
        start, end = token.span()
        depth += _DEPTHS.get(body[start], 0)
        is_key = depth == 1 and body.startswith(b'"model"', start)
        if is_key and (value := _JSON_VALUE.match(body, end)):
            try:
                return str(json.loads(value[1]))
            except ValueError:
                break
        if step % _STEPS_PER_TURN == 0:
            await asyncio.sleep(0)
    return ""


async def _in_form(body: bytes | bytearray, boundary: bytes) -> str:
    start = body.find(b"--" + boundary)
    delimiter, step = b"\r\n--" + boundary, 0
    while start >= 0 and (end := body.find(delimiter, start + 1)) >= 0:
        if end - start <= _MAX_PART_BYTES:
            head, _, value = body[start:end].partition(b"\r\n\r\n")
            if _MODEL_FIELD.search(head):
                return value.decode(errors="replace")
        start, step = end, step + 1
        if step % _STEPS_PER_TURN == 0:
            await asyncio.sleep(0)
    return ""
