"""Finding and ending an attempt's processes without the help of its supervisor."""

import asyncio
import signal
from collections.abc import Collection
from pathlib import Path
from typing import Final

from instance_manager.agent.attempts.dependencies import AttemptDependencies
from instance_manager.agent.attempts.node_faults import call_despite_shortages, despite_shortages
from instance_manager.agent.containers.apptainer import remove_folder
from instance_manager.agent.isolation import cgroup
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.common.procfs import ProcessId

_POLL_SECONDS: Final = 0.1


class ProcessStopper:
    """Finds and ends an attempt's processes, but not its supervisor, and removes their cgroup."""

    def __init__(self, record: AttemptRecord, dependencies: AttemptDependencies) -> None:
        self._record, self._tree = record, dependencies.tree
        self._driver, self._health = dependencies.driver, dependencies.health
        self._clock = dependencies.clock
        self._group = Path(record.group) if record.group else None

    async def find(self) -> Collection[ProcessId]:
        def find() -> Collection[ProcessId]:
            found = self._driver.find_survivors(self._record)
            if self._group is None:
                return found
            return {*found, *(process.id for process in cgroup.processes(self._group))}

        return await despite_shortages(self._health, lambda: asyncio.to_thread(find))

    async def stop(self, grace_seconds: float) -> None:
        """Ask them to end, kill them after the grace period, and return when they are gone."""
        deadline = self._clock.monotonic() + grace_seconds
        warned: set[ProcessId] = set()
        # A process that forks and exits during one search can hide its child from that search.
        empty_searches = 0
        while empty_searches < 2:
            survivors = await self.find()
            empty_searches = 0 if survivors else empty_searches + 1
            if warned and self._clock.monotonic() >= deadline:
                await self._kill_group()
            for process in survivors:
                if process not in warned:
                    warned.add(process)
                    self._driver.signal(process, signal.SIGTERM, signal.SIGCONT)
                elif self._clock.monotonic() >= deadline:
                    self._driver.signal(process, signal.SIGKILL)
            await asyncio.sleep(_POLL_SECONDS if survivors else 0)

    async def kill(self) -> None:
        """Kill them until a search finds none."""
        await self._kill_group()
        while processes := await self.find():
            for process in processes:
                self._driver.signal(process, signal.SIGKILL)
            await asyncio.sleep(_POLL_SECONDS)

    async def empty_group(self) -> None:
        """Kill what no search has found, and wait for processes that are still exiting."""
        if (group := self._group) is None:
            return
        while await call_despite_shortages(self._health, cgroup.is_populated, group):
            await self._kill_group()
            await asyncio.sleep(_POLL_SECONDS)

    async def release(self) -> None:
        """Remove the container's folder and the cgroup, once the processes are gone."""
        if self._record.image_file:
            await asyncio.to_thread(remove_folder, self._record)
        if self._tree and (self._group or self._tree.isolates):
            await asyncio.to_thread(self._tree.release, self._record)

    async def _kill_group(self) -> None:
        if self._group:
            await call_despite_shortages(self._health, cgroup.kill, self._group)
