"""Running a server, an agent or both, until a signal stops them."""

import asyncio
import contextlib
import gc
import logging
import resource
import shlex
import signal
import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING

from instance_manager.agent.daemon import run_agent
from instance_manager.agent.settings import AgentSettings
from instance_manager.cli.logging_setup import start_logging
from instance_manager.cli.output.formatting import gpus_offered
from instance_manager.common.credentials import CREDENTIALS_VARIABLE
from instance_manager.common.paths import data_folder
from instance_manager.common.tasks import first_of
from instance_manager.v1.node_pb2 import Inventory

if TYPE_CHECKING:
    from instance_manager.cli.gateway_process import ChildGateway
    from instance_manager.server.server import ServerSettings

log = logging.getLogger(__name__)


def server_settings(
    data_dir: Path | None, listen: str, store: str, config: Path | None, web: str, metrics: str
) -> "ServerSettings":
    # An agent alone should not carry the server's libraries in its memory.
    from instance_manager.server.server import ServerSettings

    return ServerSettings(data_folder(data_dir), listen, store, config, web=web, metrics=metrics)


def run(
    server: "ServerSettings | None",
    agent: AgentSettings | None,
    log_json: bool,
    gateway: "ChildGateway | None" = None,
) -> None:
    start_logging(log_json)
    # A snapshot is millions of objects with no cycles, which the collector would keep walking.
    # With this much room, what one pass or one large submit makes has gone before it looks.
    gc.set_threshold(100_000, 2)
    if server:
        # A thread releases the GIL for each gRPC message and each database row. By default it would
        # then wait up to 5 ms to get it back.
        sys.setswitchinterval(0.001)
    if not agent:
        # Each agent's connection takes a file descriptor. `gim up` does not raise the limit,
        # because its jobs would inherit it.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(_run(server, agent, gateway))
    log.info("stopped; any work that was running is still running")


async def _run(
    server: "ServerSettings | None", agent: AgentSettings | None, gateway: "ChildGateway | None"
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        running: list[Awaitable[object]] = []
        if server:
            from instance_manager.server.server import serve

            serving = await stack.enter_async_context(serve(server))
            running.append(serving.failure)
            if serving.web_url:
                log.info("the web page is at %s", serving.web_url)
            if serving.metrics_url:
                log.info("the metrics are at %s", serving.metrics_url)
            log.info("listening on %s%s", serving.address, " with TLS" * serving.uses_tls)
            if server.data_dir != data_folder():
                admin = shlex.quote(str(server.data_dir / "admin.yaml"))
                log.info("to use it: export %s=%s", CREDENTIALS_VARIABLE, admin)
            if gateway:
                await stack.enter_async_context(gateway.running(server.data_dir / "gateway.yaml"))
        if agent:
            running.append(run_agent(agent, lambda inventory: _log_ready(agent, inventory)))
        await first_of(stop.wait(), *running)


def _log_ready(agent: AgentSettings, inventory: Inventory) -> None:
    why = f" ({inventory.no_gpu_reason})" if inventory.no_gpu_reason else ""
    log.info("node %s is ready; GPUs: %s%s", agent.node_name, gpus_offered(inventory.gpus), why)
