"""The memory of a tree of processes, with each page that they share counted once.

Adding up resident sizes would count a forked data loader's pages once for each worker. The kernel
can divide pages among the processes that share them, but must walk all their page tables to do so.
That takes seconds for a large job, and hangs while a process is stuck in a driver. So it is done
in a thread of its own, as often as a small budget allows, and the resident sizes tell how the
figure has changed since.
"""

import contextlib
import re
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.common.units import MIB

_SHARE_OF_A_CORE: Final = 0.005
# A walk is not worth its cost if it could lower the figure by less than either of these.
_SLACK_BYTES: Final = 16 * MIB
_SLACK_FRACTION: Final = 0.05
_SIZES: Final = re.compile(rb"\nRss: +(\d+).*?\nPss: +(\d+)", re.DOTALL)

# Each process's resident bytes, by PID.
Resident = Mapping[int, int]


class PageWalk(NamedTuple):
    """What a tree had in RAM when its pages were last counted."""

    memory_bytes: int
    resident: Resident


def may_share_much(resident: Resident) -> bool:
    total = sum(resident.values())
    return total - max(resident.values(), default=0) > max(_SLACK_BYTES, _SLACK_FRACTION * total)


def estimate(resident: Resident, last: PageWalk | None) -> int | None:
    """The tree's memory now. A process that is newer than the walk adds nothing until the next."""
    if not may_share_much(resident):
        return sum(resident.values()) or None
    if last is None:
        return None
    growth = sum(size - last.resident.get(pid, size) for pid, size in resident.items())
    return max(max(resident.values()), min(last.memory_bytes + growth, sum(resident.values())))


class SharedPages:
    """Gives the memory of each attempt's processes, and counts their pages in the background."""

    def __init__(self) -> None:
        # Both are by attempt id. The first is only ever replaced, and the thread owns the second.
        self._wanted: Mapping[str, Resident] = {}
        self._walks: dict[str, PageWalk] = {}
        self._asked = threading.Event()
        self._has_thread = False

    def memory_of(self, trees: Mapping[str, Resident]) -> dict[str, int | None]:
        self._wanted = {key: tree for key, tree in trees.items() if may_share_much(tree)}
        if self._wanted and not self._has_thread:
            with contextlib.suppress(RuntimeError):  # The machine is out of PIDs for now.
                threading.Thread(target=self._keep_walking, daemon=True).start()
                self._has_thread = True
        self._asked.set()
        return {key: estimate(tree, self._walks.get(key)) for key, tree in trees.items()}

    def _keep_walking(self) -> None:
        while self._asked.wait():
            self._asked.clear()
            self._walks = {key: walk for key, walk in self._walks.items() if key in self._wanted}
            for key in sorted(self._wanted, key=self._walks.__contains__):
                began = time.thread_time()
                if resident := self._wanted.get(key):
                    self._walks[key] = _walk(resident)
                time.sleep((time.thread_time() - began) / _SHARE_OF_A_CORE)


def _walk(resident: Resident) -> PageWalk:
    total, walked = 0, {}
    for pid, size in resident.items():
        try:
            sizes = _SIZES.search(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        except (FileNotFoundError, ProcessLookupError):
            continue
        except OSError:  # A setuid program's pages are hidden, so it is taken to share none.
            sizes = None
        walked[pid] = int(sizes[1]) * 1024 if sizes else size
        total += int(sizes[2]) * 1024 if sizes else size
    return PageWalk(total, walked)
