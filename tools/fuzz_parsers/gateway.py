"""The gateway's paths and headers, through a real one on loopback, and its search for `model`."""

import asyncio
import contextlib
import json
import re
from urllib.parse import unquote

from instance_manager.gateway.models import model_in
from instance_manager.v1.gateway_service_pb2 import Route, RoutesUpdate
from tests.gateway.rig import until, with_rig
from tools.fuzz_parsers.engine import Parser, as_bytes

_TOKEN = "Authorization: Bearer secret-ann"
_FORM = '--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n'
# OTHER stands for the address of the replica that ann may not reach.
_REQUESTS = (
    f"GET /services/chat/a/../../private/%2e%2e?b=c\n{_TOKEN}\nX-Forwarded-For: 1\nX_Real_IP: 2",
    "GET /services/%63hat//OTHER/@OTHER#x\nX-Api-Key: secret-ann\nCookie: secret-ann\nTE: a",
    f"PUT /services/id-chat?a\n{_TOKEN}\nExpect: 100-continue\nConnection: a, Host\nA: b\n\nbody",
    f'POST /v1/chat?model=private\n{_TOKEN}\nContent-Encoding: identity\n\n{{"model": "m"}}',
    f"POST /v1/audio\n{_TOKEN}\nContent-Type: multipart/form-data; boundary=b\n\n{_FORM}",
    f"GET /v1/realtime?model=m\n{_TOKEN}\nConnection: Upgrade\nUpgrade: websocket",
    f"GET /v1/models/m\n{_TOKEN}",
    f"GET /services/chat/http://OTHER/services/private/\n{_TOKEN}",
)
_BODIES = (
    'application/json\n{"a": ["model", {"model": "no"}], "b": "\\"model\\": \\\\", "model": "m"}',
    '\n{"model" : "\\u00e9/\\"", "model": "second"}',
    f"multipart/form-data; a*=utf-8''b; boundary*0=b; c=\"d;\"\n{_FORM}",
    f"multipart/form-data; boundary*=utf-8''b\n{_FORM}",
)


class Refused(Exception):
    """The gateway answered that the request is at fault."""


def _request(text):
    """Returns the head of each request that a replica got, with that replica's address."""
    seen = []

    @with_rig(caller_seconds=1)
    async def send(rig):
        async def note(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(asyncio.CancelledError, OSError):
                head = b""
                while b"\r\n\r\n" not in head and (more := await reader.read(2**16)):
                    head += more
                port = writer.get_extra_info("sockname")[1]
                seen.append((f"127.0.0.1:{port}", head.partition(b"\r\n\r\n")[0]))
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
                await reader.read()

        own, other = await rig.raw_replica(note), await rig.raw_replica(note)
        rig.route(own, models=["m"])
        private = Route(id="2", name="private", owner="bob", models=["private"])
        private.endpoints.add(address=other)
        rig.router.apply(RoutesUpdate(routes=[private]))
        head, _, body = as_bytes(text.replace("OTHER", other)).partition(b"\n\n")
        line, *headers = head.split(b"\n")
        length = [b"Content-Length: %d" % len(body)] * bool(body)
        lines = [line + b" HTTP/1.1", b"Host: " + other.encode(), *length, *headers, b"", body]
        reader, writer = await rig.send(b"\r\n".join(lines))
        while (status := int((await reader.readline()).split()[1])) == 100:
            await reader.readline()
        writer.transport.abort()
        await until(lambda: not rig.router.exchanges)
        assert status < 500
        assert all(address == own for address, _ in seen), "it reached another service"
        if status >= 400 and not seen:
            raise Refused(status)

    send()
    return seen


def _check_request(text, seen):
    assert len(seen) <= 1
    for address, head in seen:
        line, *lines = head.split(b"\r\n")
        assert not re.search(rb"[\0\r\n]", b"".join([line, *lines]))
        _, target, _ = line.split(b" ")
        asked = text.split()[1]
        assert target.startswith(b"/")
        assert asked.startswith("/v1/") or re.match(r"/services/(id-)?chat\b", unquote(asked))
        names = [each.partition(b":")[0].lower().replace(b"_", b"-") for each in lines]
        assert names.count(b"host") == names.count(b"x-forwarded-for") == 1
        assert b"Host: " + address.encode() in lines
        assert not {b"authorization", b"x-api-key", b"x-real-ip"} & set(names)
        assert not any(b"secret-ann" in each.partition(b":")[2] for each in lines)


def _model(text):
    content_type, _, body = text.partition("\n")
    return asyncio.run(model_in(as_bytes(body), content_type[: 2**14]))


def _check_model(text, model):
    """Of valid JSON, it finds what a whole parser does."""
    content_type, _, body = text.partition("\n")
    try:
        pairs = json.loads(as_bytes(body).decode(), object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return
    if isinstance(pairs, tuple) and not content_type.lower().startswith("multipart/"):
        named = [value for key, value in pairs if key == "model" and isinstance(value, str)]
        assert model == [*named, ""][0] or len(json.dumps(named[0])) > 1024


PARSERS = {
    "gateway-request": Parser(_request, _REQUESTS, _check_request, errors=(Refused,)),
    "gateway-model": Parser(_model, _BODIES, _check_model, errors=()),
}
