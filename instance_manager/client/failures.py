"""Turning gRPC's errors into gim's, by whether the call may have had an effect."""

from typing import Any, Final

import grpc

from instance_manager.common.errors import GimError, Unavailable
from instance_manager.common.grpc_status import CODES, OWN_ERROR, STANDBY, STORE_DOWN

MAY_BE_STORED: Final = "a change may or may not have been stored, so look before you try again"
_ERRORS: Final = {code: kind for kind, code in CODES.items()}
# gRPC's messages for a call that never left this machine start with one of these. No status code
# tells such a call from one that may have arrived.
_NEVER_SENT: Final = ("failed to connect", "errors resolving", "dns resolution failed")


class NoEffect(Unavailable):
    """The call changed nothing, so it is safe to send it to another server.

    If every server refuses, the error with the highest `rank` is raised, as it says the most.
    """

    rank = 0


class StoreDown(NoEffect):
    """The server answered that it cannot reach its store."""

    rank = 1


class NotLeading(NoEffect):
    """The server answered that it is not the leader."""

    rank = 2


class Unanswered(Unavailable):
    """The call may have reached the server, so its change may or may not have been stored."""


class HistoryGone(GimError):
    """The store no longer has the changes that a watch asked for."""


def no_answer(where: str) -> NoEffect:
    return NoEffect(
        f"no server answers at {where}; start one with `gim up`, or point "
        "GIM_CREDENTIALS at a running one's credentials"
    )


def translate_error(error: Any, where: str) -> GimError:
    """`where` names the servers."""
    code, details = error.code(), error.details() or ""
    trailers = set(map(tuple, error.trailing_metadata() or ()))
    if OWN_ERROR in trailers:
        kinds = (
            (STANDBY in trailers, NotLeading),
            (STORE_DOWN in trailers, StoreDown),
            (code == grpc.StatusCode.UNKNOWN, Unanswered),
            (code == grpc.StatusCode.OUT_OF_RANGE, HistoryGone),
        )
        return next((k for holds, k in kinds if holds), _ERRORS.get(code, GimError))(details)
    if code == grpc.StatusCode.UNAVAILABLE and details.lower().startswith(_NEVER_SENT):
        if "handshake" in details.lower() or "ssl" in details.lower():
            return NoEffect(
                f"TLS with {where} failed; copy the credentials file again from the server"
            )
        return no_answer(where)
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return GimError(f"the server at {where} does not know this call; upgrade it")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return GimError(
            f"the call is too large ({details}); send fewer workloads at a time, or set "
            "`inherit_env: false`"
        )
    return Unanswered(
        f"the server at {where} did not answer ({code.name.lower().replace('_', ' ')}); "
        f"{MAY_BE_STORED}"
    )
