"""A server inside another program."""

import asyncio
import os
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from instance_manager.common.tasks import first_of
from instance_manager.providers.registry import GivenProviders
from instance_manager.scheduler.placement.scorer import Scorer
from instance_manager.scheduler.placement.user_filters import Filter
from instance_manager.server.config.given import given_of
from instance_manager.server.config.plugins import Plugins
from instance_manager.server.server import ServerSettings, serve


class Server:
    """What `gim server` runs, in a thread of its own for the length of a `with` block.

    `scorers`, `scale_down_scorers` and `filters` are as a `Scheduler` takes them, and are used
    with the installed ones that the config names. With `web`, a HOST:PORT, it serves the web page
    and the metrics, and `web_url` says where once the block has begun. `metrics` and `metrics_url`
    are the same for the metrics alone.

    `pools` are dicts with the keys of the config file's pools, and come after that file's. Pools
    of both kinds may name `providers`, each of which is a `Provider`, or a class or function that
    makes one from `(settings, cluster_id, data_dir)`.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str],
        listen: str = "127.0.0.1:0",
        *,
        store: str = "",
        config: str | os.PathLike[str] | None = None,
        scorers: Iterable[Scorer] = (),
        scale_down_scorers: Iterable[Scorer] = (),
        filters: Iterable[Filter] = (),
        web: str = "",
        metrics: str = "",
        providers: GivenProviders | None = None,
        pools: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        plugins = Plugins(tuple(scorers), tuple(scale_down_scorers), tuple(filters))
        folder, file = Path(data_dir).absolute(), Path(config) if config else None
        self._settings = ServerSettings(
            folder,
            listen,
            store,
            file,
            plugins,
            web,
            given=given_of(providers, pools),
            metrics=metrics,
        )
        self.web_url = self.metrics_url = ""
        self.admin_credentials = folder / "admin.yaml"
        self.agent_credentials = folder / "agent.yaml"

    def __enter__(self) -> Self:
        started: Future[None] = Future()
        self._stop: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),))
        self._thread.start()
        started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.cancel()
        self._thread.join()

    async def _serve(self, started: Future[None]) -> None:
        try:
            async with serve(self._settings) as serving:
                self.web_url, self.metrics_url = serving.web_url, serving.metrics_url
                started.set_result(None)
                await first_of(asyncio.wait([asyncio.wrap_future(self._stop)]), serving.failure)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)
