"""ElectionService: telling those who wait on another leader that this server has taken over."""

import asyncio
import math
import time

from instance_manager.controller.commands.auth import Caller
from instance_manager.v1.election_service_pb2 import WaitForTakeoverReply, WaitForTakeoverRequest


class ElectionService:
    """Unlike the other services it outlasts a term, as its calls are made to a standby."""

    def __init__(self) -> None:
        self._leads_since = -math.inf
        self._took_over = asyncio.Event()

    def term_began(self) -> None:
        self._leads_since = time.monotonic()
        self._took_over.set()
        self._took_over.clear()

    def term_ended(self) -> None:
        self._leads_since = -math.inf

    async def WaitForTakeover(
        self, request: WaitForTakeoverRequest, _: Caller
    ) -> WaitForTakeoverReply:
        within = request.within_seconds if request.HasField("within_seconds") else math.inf
        if self._leads_since <= time.monotonic() - within:
            await self._took_over.wait()
        return WaitForTakeoverReply()
