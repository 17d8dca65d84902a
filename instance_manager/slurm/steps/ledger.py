"""Numbering a job's steps, and keeping those that run side by side off each other's GPUs.

The steps of a job share a small file on the node where they are started. It holds their count, and
each step locks one byte for each CPU and GPU that it has. The kernel drops a step's locks when
srun and its watchdog have both gone, however they end.
"""

import contextlib
import fcntl
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from instance_manager.slurm.steps.layout import Node, Rank, StepShape, by_node

_FLOCK: Final = struct.Struct("hhqqi4x")
_PER_KIND: Final = 2**20


class Ledger:
    """One srun's handle on the file of an attempt. It is for Linux, as all nodes run that."""

    def __init__(self, attempt_id: str) -> None:
        # TMPDIR would not do, as a script may change it between steps.
        self._folder = folder = own_folder(f"/tmp/gim-steps-{os.geteuid()}")
        self._file = os.open(folder / attempt_id, os.O_RDWR | os.O_CREAT, 0o600)
        self._lock(fcntl.F_RDLCK, 1)  # This says that the file is in use.

    def next_step(self) -> int:
        with self._turn():
            count, session = _content(self._file) or (0, os.getsid(0))
            os.pwrite(self._file, b"%d %d" % (count + 1, session), 0)
        if not count:
            self._sweep()
        return count

    def take(self, shape: StepShape, nodes: Sequence[Node]) -> list[Rank] | None:
        """Place the step in what other steps have left, and hold that."""
        with self._turn():
            ranks = shape.place([self._free_part_of(node) for node in nodes])
            for node, _ in by_node(ranks or ()):
                for kind, places in enumerate((node.cpus, node.gpus)):
                    for place in places:
                        self._lock(fcntl.F_WRLCK, _offset(node, kind, place))
        return ranks

    def _free_part_of(self, node: Node) -> Node:
        cpus, gpus = (
            [place for place in places if _is_free(self._file, _offset(node, kind, place))]
            for kind, places in enumerate((node.cpus, node.gpus))
        )
        return node._replace(cpus=cpus, gpus=gpus)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self._lock(fcntl.F_WRLCK, 0)
        try:
            yield
        finally:
            self._lock(fcntl.F_UNLCK, 0)

    def _lock(self, kind: int, offset: int) -> None:
        # Unlike lockf's, these locks are shared with a forked child.
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLKW, _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0))

    def _sweep(self) -> None:
        """Delete the files of jobs whose scripts have ended."""
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
                content = _content(file.fileno())
                has_ended = content and not Path(f"/proc/{content[1]}").exists()
                if has_ended and _is_free(file.fileno(), 1):
                    path.unlink()


def own_folder(name: str) -> Path:
    """A private folder by this name or, if another user has taken that, by NAME.1 and so on."""
    folder, taken = Path(name), 0
    while True:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
            return folder
        taken += 1
        folder = Path(f"{name}.{taken}")


def _content(file: int) -> tuple[int, ...]:
    """The count of steps, and the process that leads the job's session. Empty at first."""
    return tuple(map(int, os.pread(file, 64, 0).split()))


def _offset(node: Node, kind: int, place: int) -> int:
    return (1 + 2 * node.part + kind) * _PER_KIND + place


def _is_free(file: int, offset: int) -> bool:
    asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] == fcntl.F_UNLCK)
