"""GatewayService: the leader's end of a gateway's call."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Final

from instance_manager.common.errors import InvalidInput
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.loop import ControlLoop
from instance_manager.server.gateways.publisher import Publisher
from instance_manager.server.lanes import in_lane
from instance_manager.server.transport.limits import limited
from instance_manager.state.tables import GATEWAYS
from instance_manager.v1.gateway_service_pb2 import Gateway, GatewayReport, RoutesUpdate

# The least time between reading two reports of one gateway.
_PAUSE_SECONDS: Final = 0.005


class GatewayService:
    """Sends each gateway its routes, and takes in its reports."""

    def __init__(self, loop: ControlLoop, publisher: Publisher) -> None:
        self._cluster, self._gateways, self._publisher = loop.cluster, loop.gateways, publisher

    async def WatchRoutes(
        self, reports: AsyncIterator[GatewayReport], _: Caller
    ) -> AsyncGenerator[RoutesUpdate]:
        reports = aiter(reports)
        first = await limited(await anext(reports, GatewayReport()))
        record = _record_of(first, self._cluster.clock.time())
        call, sent = self._gateways.join(record.id), 0

        def take(report: GatewayReport) -> None:
            report.DiscardUnknownFields()  # No limit covers them.
            report.version = min(report.version, sent)
            self._gateways.report(call, report)

        async def listen() -> None:
            async for report in reports:
                take(await limited(report))
                if report.leaving:
                    return
                await asyncio.sleep(_PAUSE_SECONDS)

        # The next leader must know of every gateway that has had a route.
        await in_lane(self._cluster.storage.commit, [GATEWAYS.put(record.id, record)])
        take(first)
        listener = asyncio.create_task(listen())
        try:
            async with contextlib.aclosing(self._publisher.updates(listener)) as updates:
                async for update in updates:
                    sent = update.version
                    yield update
            listener.result()
        finally:
            listener.cancel()


def _record_of(first: GatewayReport, now: float) -> Gateway:
    if not re.fullmatch(r"[!-~]+", first.gateway_id):
        raise InvalidInput(
            "the first report needs a `gateway_id` of printable ASCII, with no space"
        )
    if not re.fullmatch(r"(https?://[!-~]+)?", first.url):
        raise InvalidInput("a gateway's URL must start with http:// or https://, and hold no space")
    return Gateway(id=first.gateway_id, url=first.url, joined_at=now)
