"""What the gateway assumes of aiohttp beyond its documentation."""

import inspect
import json

import pytest
from aiohttp import web
from aiohttp.client_proto import ResponseHandler

from tests.gateway.rig import echo, head, with_rig


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (ResponseHandler.eof_received, ""),
        (ResponseHandler.set_parser, "parser payload"),
        (ResponseHandler.set_response_params, "skip_payload read_until_eof auto_decompress"),
        (ResponseHandler.set_response_params, "read_bufsize max_field_size"),
        (web.RequestHandler.handle_error, "request status exc message"),
        (web.RequestHandler.set_parser, "parser"),
    ],
)
def test_the_methods_that_the_gateway_calls_or_overrides_are_unchanged(method, parameters):
    assert set(parameters.split()) <= inspect.signature(method).parameters.keys()


@with_rig()
async def test_the_body_of_an_upgrade_is_not_taken_for_another_request(rig):
    """aiohttp 3.14.0 and earlier do that."""
    await rig.serve(echo)
    inner = head("GET /services/chat/inner HTTP/1.1")
    headers = "Connection: Upgrade, close", "Upgrade: websocket", f"Content-Length: {len(inner)}"
    reader, _ = await rig.send(head("POST /services/chat/ HTTP/1.1", *headers) + inner)
    assert json.loads((await reader.read()).split(b"\r\n\r\n")[1])["body"] == inner.decode()
