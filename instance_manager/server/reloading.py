"""Following edits of the config file."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Final

from instance_manager.common.errors import InvalidInput
from instance_manager.reconciler.pools import FleetConfig
from instance_manager.server.config import Config, load_config

log = logging.getLogger(__name__)

_LOOK_SECONDS: Final = 0.5
_RELOADED: Final = frozenset({"pools", "limits", "timeouts"})


class Reloader:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._applied = self._stamp()
        self.first = load_config(path)
        self._fleet = self.first.fleet()
        # Why the latest edit was refused.
        self.error = ""

    def newest(self) -> FleetConfig:
        """What the file says right now, even if that has not been applied yet."""
        try:
            return self._fleet if self._stamp() == self._applied else self._read().fleet()
        except InvalidInput:
            return self._fleet

    def follow(self, stop: threading.Event, apply: Callable[[FleetConfig], None]) -> None:
        seen = self._applied
        while self._path and not stop.wait(_LOOK_SECONDS):
            before, seen = seen, self._stamp()
            # A file that is still being written could lack pools, whose machines would then go.
            if seen == before != self._applied:
                self._reload(apply)
                self._applied = seen

    def _reload(self, apply: Callable[[FleetConfig], None]) -> None:
        try:
            config = self._read()
        except InvalidInput as error:
            self.error = str(error)
            log.error("the config stays as it was: %s", error)
            return
        self._fleet, self.error = config.fleet(), ""
        apply(self._fleet)
        others = sorted(Config.model_fields.keys() - _RELOADED)
        stale = [key for key in others if getattr(config, key) != getattr(self.first, key)]
        log.info("reloaded %s%s", self._path, "".join(f"; `{k}` needs a restart" for k in stale))

    def _read(self) -> Config:
        config = load_config(self._path)
        if self._fleet.pools and not config.model_fields_set:
            raise InvalidInput(f"{self._path} is empty; to remove every pool, write `pools: []`")
        return config

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat() if self._path else None
        except OSError:
            return None
        return status and (status.st_ino, status.st_size, status.st_ctime_ns)
