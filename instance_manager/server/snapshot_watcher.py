"""Brings the store's changes into the event loop, whoever made them."""

import asyncio
import threading
from collections.abc import Callable
from typing import Final

from gim_storage import StorageError
from instance_manager.common.pacing import CpuPacer
from instance_manager.server.lanes import in_lane
from instance_manager.state.snapshot import Snapshot, SnapshotCache
from instance_manager.state.tables import version_of

_WAIT_SECONDS: Final = 0.25  # also how long a shutdown waits for the following thread


class SnapshotWatcher:
    """Keeps the latest snapshot for code on the event loop, and lets it wait for the next one."""

    def __init__(self, snapshots: SnapshotCache, loop: asyncio.AbstractEventLoop) -> None:
        self._snapshots, self._loop = snapshots, loop
        self._changed = asyncio.Event()
        # For each caller of `after_change`: the workload's id, and the version that it knows.
        self._waiting: dict[asyncio.Event, tuple[str, int]] = {}
        # May trail the store by a moment. Use `fresh` to see what a caller has just written.
        self.latest = snapshots.get()

    async def fresh(self) -> Snapshot:
        return await in_lane(self._snapshots.get)

    async def after(self, version: int) -> Snapshot:
        """The first snapshot that we see past the version."""
        while self.latest.version <= version:
            await self._changed.wait()
        return self.latest

    async def after_change(self, workload_id: str, version: int) -> None:
        """Wait until `latest` has a later record of the workload than this version, or none."""
        if not self._has_changed(workload_id, version):
            self._waiting[changed := asyncio.Event()] = workload_id, version
            try:
                await changed.wait()
            finally:
                del self._waiting[changed]

    def _has_changed(self, workload_id: str, version: int) -> bool:
        latest = self.latest
        return latest.version > version != version_of(latest.workloads.get(workload_id))

    def follow(self, stop: threading.Event, on_change: Callable[[], None]) -> None:
        """Runs in a thread of its own."""
        seen = self.latest
        # Each snapshot wakes several tasks and threads, so commits in quick succession share one.
        pacer = CpuPacer(share=0.02, burst_seconds=0.02, longest_interval=0.015)
        while not stop.wait(pacer.pause()):
            try:
                with pacer.turn():
                    snapshot = self._snapshots.wait(seen.version, _WAIT_SECONDS)
            except StorageError:
                stop.wait(_WAIT_SECONDS)  # The election loop reports it.
                continue
            if snapshot is not seen:
                seen = snapshot
                on_change()
                self._loop.call_soon_threadsafe(self._publish, snapshot)

    def _publish(self, snapshot: Snapshot) -> None:
        self.latest = snapshot
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
        for waiter, known in self._waiting.items():
            if self._has_changed(*known):
                waiter.set()
