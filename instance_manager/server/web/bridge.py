"""The page's calls to the gRPC services, in protobuf's JSON mapping."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Final

from aiohttp import web
from google.protobuf import json_format
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from gim_storage import StorageError
from instance_manager.common.errors import GimError, InvalidInput, NotFound
from instance_manager.server.auth.roles import READERS
from instance_manager.server.lanes import in_lane
from instance_manager.server.leader.election_loop import ElectionLoop
from instance_manager.server.transport.dispatch import INTERNAL_ERROR, admitted_call
from instance_manager.server.web.formatting import to_json
from instance_manager.server.web.refusals import authorization_of, sentence_of
from instance_manager.state.tables import copy_of
from instance_manager.v1 import fleet_service_pb2, queue_service_pb2, workload_service_pb2
from instance_manager.v1.workload_pb2 import Workload

log = logging.getLogger(__name__)

# These calls take a few names and a reason.
MAX_BODY_BYTES: Final = 16 * 2**10
_OFFERED: Final = {
    workload_service_pb2: (
        "GetWorkload",
        "ReadLog",
        "CancelWorkload",
        "UpdateWorkload",
        "ScaleWorkload",
    ),
    queue_service_pb2: ("Explain", "GetUsageReport"),
    fleet_service_pb2: ("ListReadings", "CordonNode", "DrainNode", "ClearGpu"),
}
REQUEST_TYPES: Final = {
    f"{service.name}.{method.name}": GetMessageClass(method.input_type)
    for module, names in _OFFERED.items()
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
    if method.name in names
}


async def bridge(election_loop: ElectionLoop, request: web.Request) -> web.StreamResponse:
    """Answer `POST /rpc/SERVICE.METHOD`. A streamed reply has one document on each line."""
    name, authorizer = request.match_info["method"], election_loop.authorizer
    metadata = {"authorization": authorization_of(request)}
    # A stranger's body is never read.
    async with authorizer.admit(metadata["authorization"], READERS):
        if name not in REQUEST_TYPES:
            raise NotFound("the web page offers no such call; use `gim`, or the gRPC port")
        message = _parsed(await request.read(), REQUEST_TYPES[name]())

    def servicer() -> object:
        return election_loop.leader().servicers[name.partition(".")[0]]

    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    try:
        async with admitted_call(name, servicer, authorizer, metadata, message) as outcome:
            if isinstance(outcome, Message):
                line = await in_lane(_line, outcome)
                return web.Response(body=line, content_type="application/json")
            await _stream(outcome, request, response)
    except ConnectionResetError:
        pass  # The caller has gone.
    except Exception as error:
        if not response.prepared:
            raise
        with contextlib.suppress(ConnectionResetError):
            await response.write(_error_line(error))
    return response


def _parsed(body: bytes, message: Message) -> Message:
    try:
        json_format.Parse(body or b"{}", message)
    # Older releases of protobuf let the last two through.
    except (json_format.ParseError, UnicodeError, TypeError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInput(
            f"the body is not a {message.DESCRIPTOR.name} in JSON: {cause}"
        ) from None
    if isinstance(message, queue_service_pb2.ExplainRequest) and (
        message.HasField("dry_run") or message.earlier
    ):
        raise InvalidInput("the web page explains only stored workloads; use `gim why`")
    return message


async def _stream(
    replies: AsyncIterator[Message], request: web.Request, response: web.StreamResponse
) -> None:
    """The status waits for the first reply, as a method checks its caller only once it runs."""
    async for reply in replies:
        line = await in_lane(_line, reply)
        await response.prepare(request)
        await response.write(line)


def _line(reply: Message) -> bytes:
    shown = copy_of(reply)
    for workload in (shown, getattr(shown, "workload", None)):
        if isinstance(workload, Workload):
            _drop_arguments(workload)
    return f"{to_json(json_format.MessageToDict(shown))}\n".encode()


def _drop_arguments(workload: Workload) -> None:
    """They may hold secrets, and the page may hang on a wall."""
    for spec in (workload.spec, workload.revisions.previous_spec, *workload.earlier_specs.values()):
        if len(spec.command) > 1:
            del spec.command[1:]


def _error_line(error: Exception) -> bytes:
    if isinstance(error, GimError | StorageError):
        sentence = sentence_of(error)
    else:
        log.error("a streamed call failed", exc_info=error)
        sentence = INTERNAL_ERROR
    return f"{to_json({'error': sentence})}\n".encode()
