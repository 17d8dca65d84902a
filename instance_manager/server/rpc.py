"""What happens around every call: the token is checked, and errors become statuses."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Final

import grpc
from google.protobuf import descriptor_pb2
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from instance_manager.common.errors import GimError, PermissionDenied, Unauthenticated
from instance_manager.common.status import CODES, OWN_ERROR
from instance_manager.controller.finding import Caller
from instance_manager.v1.cluster_pb2 import Token
from storage import LimitExceeded, OutcomeUnknown, StorageError, StoreFull, TooFarBehind

log = logging.getLogger(__name__)

_Roles = frozenset[Token.Role.ValueType]
_AGENTS: Final = frozenset({Token.AGENT})
_ADMINS: Final = frozenset({Token.ADMIN})
_USERS: Final = _ADMINS | {Token.USER}
_READERS: Final = _USERS | {Token.VIEWER}

# Who may call what. A method that is not listed stops the server from starting.
ROLES: Final[Mapping[str, _Roles]] = {
    "AgentService.Connect": _AGENTS,
    "AgentService.SendLog": _AGENTS,
    "FleetService.ClearGpu": _ADMINS,
    "FleetService.CordonNode": _ADMINS,
    "FleetService.DrainNode": _ADMINS,
    "FleetService.ListInstances": _READERS,
    "FleetService.ListNodes": _READERS,
    "FleetService.ListPools": _READERS,
    "FleetService.RemoveNode": _ADMINS,
    "FleetService.RequestCapacity": _ADMINS,
    "FleetService.Resume": _ADMINS,
    "FleetService.WatchInstances": _READERS,
    "FleetService.WatchNodes": _READERS,
    "InstanceManagerService.DeleteInstances": _ADMINS,
    "InstanceManagerService.GetInstanceManagerState": _READERS,
    "InstanceManagerService.UpdateInstanceManagerState": _ADMINS,
    "QueueService.CancelReservation": _ADMINS,
    "QueueService.CreateReservation": _ADMINS,
    "QueueService.Explain": _READERS,
    "QueueService.GetPressure": _READERS,
    "QueueService.GetUsage": _READERS,
    "QueueService.ListHistory": _READERS,
    "QueueService.ListReservations": _READERS,
    "WorkloadService.CancelWorkload": _USERS,
    "WorkloadService.GetWorkload": _READERS,
    "WorkloadService.ListWorkloads": _READERS,
    "WorkloadService.ReadLog": _USERS,
    "WorkloadService.ReleaseLease": _USERS,
    "WorkloadService.RenewLease": _USERS,
    "WorkloadService.Resubmit": _USERS,
    "WorkloadService.ScaleWorkload": _USERS,
    "WorkloadService.Submit": _USERS,
    "WorkloadService.UpdateWorkload": _USERS,
    "WorkloadService.WaitWorkload": _READERS,
    "WorkloadService.WatchWorkloads": _READERS,
}


class Aborted(GimError):
    """Refused for now because of what another caller is doing."""


# The first that an error is an instance of decides.
_CODES: Final[Mapping[type[Exception], grpc.StatusCode]] = {
    **CODES,
    Aborted: grpc.StatusCode.ABORTED,
    LimitExceeded: grpc.StatusCode.INVALID_ARGUMENT,
    StoreFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OutcomeUnknown: grpc.StatusCode.UNKNOWN,
    TooFarBehind: grpc.StatusCode.OUT_OF_RANGE,
    StorageError: grpc.StatusCode.UNAVAILABLE,
}
# By whether the client streams and whether the server does.
_HANDLER_KINDS: Final[Mapping[tuple[bool, bool], Callable[..., Any]]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}

TokenLookup = Callable[[str], Awaitable[Token | None]]


def service_handler(
    service: ServiceDescriptor, servicer: object, lookup: TokenLookup, name: str = ""
) -> grpc.GenericRpcHandler:
    """Serve `servicer`'s methods, each of which takes the request (or stream) and the caller."""
    declared = descriptor_pb2.ServiceDescriptorProto()
    service.CopyToProto(declared)
    handlers = {}
    for method, form in zip(service.methods, declared.method, strict=True):
        behaviour = _guarded(method, getattr(servicer, method.name), lookup, form.server_streaming)
        handlers[method.name] = _HANDLER_KINDS[form.client_streaming, form.server_streaming](
            behaviour,
            request_deserializer=GetMessageClass(method.input_type).FromString,
            response_serializer=GetMessageClass(method.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(name or service.full_name, handlers)


def _guarded(
    method: MethodDescriptor, serve: Callable[..., Any], lookup: TokenLookup, streams: bool
) -> Callable[..., Any]:
    roles = ROLES[f"{method.containing_service.name}.{method.name}"]

    async def answer(request: Any, context: Any) -> Any:
        try:
            metadata = dict(context.invocation_metadata())
            caller = await _authenticate(metadata, lookup, roles)
            # Ray's messages have no field for it.
            if getattr(request, "cluster_id", None) == "":
                request.cluster_id = metadata.get("gim-cluster-id", "")
            if not streams:
                return await serve(request, caller)
            replies: AsyncIterator[Any]
            async with contextlib.aclosing(serve(request, caller)) as replies:
                async for reply in replies:
                    await context.write(reply)
        except (GimError, StorageError) as error:
            codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
            await context.abort(next(codes, grpc.StatusCode.UNKNOWN), str(error), (OWN_ERROR,))
        except grpc.aio.BaseError:
            pass  # The caller has gone.
        except Exception:
            log.exception("%s failed", method.name)
            details = "the server hit an internal error; its log has the details"
            await context.abort(grpc.StatusCode.INTERNAL, details, (OWN_ERROR,))
        return None

    return answer


async def _authenticate(metadata: Mapping[str, str], lookup: TokenLookup, roles: _Roles) -> Caller:
    scheme, _, secret = metadata.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthenticated("no token was sent; send the metadata `authorization: Bearer TOKEN`")
    if not (token := await lookup(secret)):
        raise Unauthenticated(
            "the server does not know this token; copy the credentials file again from the "
            "server's data folder, and if that does not help, read the server's log"
        )
    if token.role not in roles:
        allowed = " or ".join(Token.Role.Name(role).lower() for role in sorted(roles))
        raise PermissionDenied(
            f"this token's role is {Token.Role.Name(token.role).lower()}; "
            f"use credentials with the role {allowed}"
        )
    return Caller(token.name, token.role == Token.ADMIN, token.instance_id)
