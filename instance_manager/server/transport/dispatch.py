"""What happens around every call: the caller is admitted, and errors become statuses."""

import contextlib
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Final

import grpc
from google.protobuf import descriptor_pb2
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from gim_storage import (
    LimitExceeded,
    OutcomeUnknown,
    StorageError,
    StoreFull,
    StoreUnavailable,
    TooFarBehind,
)
from instance_manager.common.errors import GimError
from instance_manager.common.grpc_status import CODES, OWN_ERROR, STANDBY, STORE_DOWN
from instance_manager.controller.agent_connections import DuplicateAgent
from instance_manager.controller.commands.auth import beyond_job
from instance_manager.controller.commands.feasibility import ShapeAwaited
from instance_manager.controller.election import NotLeader
from instance_manager.server.auth.authorizer import Authorizer, TooManyCalls
from instance_manager.server.auth.roles import ROLES
from instance_manager.server.lanes import Traffic
from instance_manager.server.transport.limits import limited, status_text

log = logging.getLogger(__name__)

INTERNAL_ERROR: Final = "the server hit an internal error; its log has the details"


class Interrupted(GimError):
    """The server stopped leading during the call, which may or may not have had its effect."""


# The first that an error is an instance of decides.
_CODES: Final[Mapping[type[Exception], grpc.StatusCode]] = {
    ShapeAwaited: grpc.StatusCode.UNKNOWN,  # On this code, every client repeats a submit.
    **dict(CODES.items()),
    DuplicateAgent: grpc.StatusCode.ABORTED,
    Interrupted: grpc.StatusCode.UNAVAILABLE,
    TooManyCalls: grpc.StatusCode.RESOURCE_EXHAUSTED,
    LimitExceeded: grpc.StatusCode.INVALID_ARGUMENT,
    StoreFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OutcomeUnknown: grpc.StatusCode.UNKNOWN,
    TooFarBehind: grpc.StatusCode.OUT_OF_RANGE,
    StorageError: grpc.StatusCode.UNAVAILABLE,
    GimError: grpc.StatusCode.UNKNOWN,
}
_TRAILERS: Final[Mapping[type[Exception], tuple[tuple[str, str], ...]]] = {
    Interrupted: (),  # To the caller it is a broken connection.
    NotLeader: (OWN_ERROR, STANDBY),
    StoreUnavailable: (OWN_ERROR, STORE_DOWN),
    Exception: (OWN_ERROR,),
}
# A lease must not expire behind its holder's other calls, nor a join wait for the file store.
_TRAFFIC: Final = {"RenewLease": Traffic.RENEWALS, "StoreLogs": Traffic.LOGS}
# By whether the client streams and whether the server does.
_HANDLER_KINDS: Final[Mapping[tuple[bool, bool], Callable[..., Any]]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def service_handler(
    service: ServiceDescriptor,
    servicer: Callable[[], object],
    authorizer: Authorizer,
    name: str = "",
) -> grpc.GenericRpcHandler:
    """`servicer` gives the object whose methods take the request (or stream) and the caller."""
    declared = descriptor_pb2.ServiceDescriptorProto()
    service.CopyToProto(declared)
    handlers = {}
    for method, form in zip(service.methods, declared.method, strict=True):
        call = f"{service.name}.{method.name}"
        # Newer releases of the standard services may have methods that we do not offer.
        if service.full_name.startswith("gim.") or call in ROLES:
            handlers[method.name] = _HANDLER_KINDS[form.client_streaming, form.server_streaming](
                _guarded(call, servicer, authorizer, form.server_streaming),
                request_deserializer=GetMessageClass(method.input_type).FromString,
                response_serializer=_serialized,
            )
    return grpc.method_handlers_generic_handler(name or service.full_name, handlers)


def _serialized(reply: Message | bytes) -> bytes:
    """Watches encode their replies themselves, once for all watchers."""
    return reply if isinstance(reply, bytes) else reply.SerializeToString()


@contextlib.asynccontextmanager
async def admitted_call(
    name: str,
    servicer: Callable[[], object],
    authorizer: Authorizer,
    metadata: Mapping[str, str],
    request: Any,
) -> AsyncIterator[Any]:
    """Make the call SERVICE.METHOD, whether it came by gRPC or from the web page.

    Yields the reply, or an asynchronous generator of them. Until the block ends, the call counts
    as one of its caller's, and is cut short if the token is revoked or the term ends.
    """
    method = name.partition(".")[2]
    serve, authorization = getattr(servicer(), method), metadata.get("authorization", "")
    async with authorizer.admit(authorization, ROLES[name], _TRAFFIC.get(method)) as caller:
        # Ray's messages have no field for it.
        if getattr(request, "cluster_id", None) == "":
            request.cluster_id = metadata.get("gim-cluster-id", "")
        if caller.job and getattr(request, "workload", caller.job) != caller.job:
            raise beyond_job(caller.job)
        outcome = serve(await limited(request), caller)
        if inspect.isawaitable(outcome):
            yield await outcome
        else:
            async with contextlib.aclosing(outcome):
                yield outcome


def code_of(error: GimError | StorageError) -> grpc.StatusCode:
    return next(code for kind, code in _CODES.items() if isinstance(error, kind))


def _guarded(
    name: str, servicer: Callable[[], object], authorizer: Authorizer, streams: bool
) -> Callable[..., Any]:
    if name not in ROLES:
        raise KeyError(f"{name} has no row in roles.py")

    async def answer(request: Any, context: Any) -> Any:
        try:
            metadata = dict(context.invocation_metadata())
            async with admitted_call(name, servicer, authorizer, metadata, request) as outcome:
                if not streams:
                    return outcome
                async for reply in outcome:
                    await context.write(reply)
        except (GimError, StorageError) as error:
            trailers = next(pairs for kind, pairs in _TRAILERS.items() if isinstance(error, kind))
            await context.abort(code_of(error), status_text(error), trailers)
        except grpc.aio.BaseError:
            pass  # The caller has gone.
        except Exception:
            log.exception("%s failed", name.partition(".")[2])
            await context.abort(grpc.StatusCode.INTERNAL, INTERNAL_ERROR, (OWN_ERROR,))
        return None

    return answer
