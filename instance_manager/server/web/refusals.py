"""Errors as HTTP statuses, each with a sentence."""

from collections.abc import Mapping
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from gim_storage import LimitExceeded, OutcomeUnknown, StorageError, StoreFull
from instance_manager.common.errors import GimError
from instance_manager.controller.election import NotLeader
from instance_manager.server.auth.authorizer import unknown_token
from instance_manager.server.leader.election_loop import STORE_IS_DOWN
from instance_manager.server.transport.dispatch import code_of
from instance_manager.server.transport.limits import status_text

# Any other code is 503.
_STATUSES: Final[Mapping[StatusCode, int]] = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.FAILED_PRECONDITION: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
}
# The store's own words may give away its address.
_STORE_SENTENCES: Final[Mapping[type[StorageError], str]] = {
    OutcomeUnknown: "the store did not answer, so the change may or may not have been made; look",
    StoreFull: "the store is full; the server's log says more",
    StorageError: STORE_IS_DOWN,
}


def authorization_of(request: web.Request) -> str:
    authorization = request.headers.get("Authorization", "")
    # Unlike gRPC, HTTP lets bytes through that are not text.
    if not authorization.isascii():
        raise unknown_token()
    return authorization


def sentence_of(error: GimError | StorageError) -> str:
    if isinstance(error, GimError | NotLeader | LimitExceeded):
        return status_text(error)
    return next(text for kind, text in _STORE_SENTENCES.items() if isinstance(error, kind))


@web.middleware
async def refusing(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (GimError, StorageError) as error:
        status = _STATUSES.get(code_of(error), 503)
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        return web.Response(status=status, text=f"{sentence_of(error)}\n", headers=headers)
