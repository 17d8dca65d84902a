"""Learning from the other servers that the leader has been replaced."""

import asyncio
import logging
import time
from typing import Any, Final

import grpc

from instance_manager.common import channels
from instance_manager.common.credentials import Credentials
from instance_manager.v1.election_service_pb2 import WaitForTakeoverRequest
from instance_manager.v1.election_service_pb2_grpc import ElectionServiceStub

_log: Final = logging.getLogger(__name__)


async def cancel_at_takeover(call: Any, credentials: Credentials, standby: str) -> None:
    """Cancel a call that the leader has just answered, once this other server takes over."""
    heard_at = time.monotonic()
    async with channels.open_channel(grpc.aio, credentials, standby) as channel:
        stub: Any = ElectionServiceStub(channel)
        metadata = channels.call_metadata(credentials)
        while True:
            request = WaitForTakeoverRequest(within_seconds=time.monotonic() - heard_at)
            try:
                await stub.WaitForTakeover(request, metadata=metadata, wait_for_ready=True)
                break
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                    return
                await asyncio.sleep(channels.ASK_STANDBY_AGAIN_SECONDS)
        _log.info("the server at %s has taken over", standby)
        call.cancel()
