"""Where each task's input comes from, and where its output goes."""

import contextlib
import os
import queue
import re
import select
import stat
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final

from instance_manager import InvalidInput

_CHUNK_BYTES: Final = 64 * 2**10
_QUEUED_CHUNKS: Final = 4
_PATTERN: Final = re.compile(r"%([0-9]{0,2})(.)")

# The values of a task's pattern letters.
Fields = Mapping[str, object]


def file_name(pattern: str, fields: Fields) -> str:
    if "\\" in pattern:
        return pattern.replace("\\", "")

    def value(found: re.Match[str]) -> str:
        field = "%" if found[2] == "%" else fields.get(found[2], found[0])
        width = min(int(found[1] or 0), 10) if isinstance(field, int) else 0
        return str(field).zfill(width)

    return _PATTERN.sub(value, pattern)


def _is_on_node(pattern: str) -> bool:
    return "\\" not in pattern and any(letter in "tnN" for _, letter in _PATTERN.findall(pattern))


class LineBuffer:
    """One task's share of an output that others write to as well. It passes on whole lines."""

    def __init__(self, write: Callable[[bytes], None], label: bytes, is_buffered: bool) -> None:
        self._write, self._label, self._is_buffered = write, label, is_buffered
        self._held, self._is_mid_line = b"", False

    def __call__(self, data: bytes) -> None:
        data = self._held + data
        # A progress bar ends its lines with a carriage return.
        end = max(data.rfind(b"\n"), -1 if self._label else data.rfind(b"\r")) + 1
        if not self._is_buffered or len(data) - end >= _CHUNK_BYTES:
            end = len(data)
        self._held = data[end:]
        self._pass(data[:end])

    def close(self) -> None:
        is_open = self._label and (self._held or self._is_mid_line)
        self._pass(self._held + b"\n" * bool(is_open))

    def _pass(self, data: bytes) -> None:
        if data and self._label:
            first = b"" if self._is_mid_line else self._label
            data = first + data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
            self._is_mid_line = not data.endswith(b"\n")
        if data:
            self._write(data)


class Outputs:
    """Gives each task its outputs. As under Slurm, a file that is named for a task or a node is
    written on that node, and any other by srun."""

    def __init__(self, options: Mapping[str, str], folder: str, tasks: int, truncate: bool) -> None:
        self._options, self._folder, self._tasks, self.truncate = options, folder, tasks, truncate
        self._files: dict[str, int] = {}
        self._lock = threading.Lock()

    def of_task(self, number: int, fields: Fields) -> tuple[LineBuffer | str, LineBuffer | str]:
        output = self._options.get("output", "all")
        error = self._options.get("error", output)
        return self._one(output, 1, number, fields), self._one(error, 2, number, fields)

    def _one(self, pattern: str, descriptor: int, number: int, fields: Fields) -> LineBuffer | str:
        if pattern.lower() == "none" or (pattern.isdecimal() and int(pattern) != number):
            return os.devnull
        is_labelled = "label" in self._options
        if pattern.lower() not in ("all", "-") and not pattern.isdecimal():
            path = str(Path(self._folder, file_name(pattern, fields)))
            if _is_on_node(pattern) and not is_labelled:
                return path
            descriptor = self._open(path)
        label = f"{number:{len(str(self._tasks - 1))}}: ".encode() * is_labelled
        is_buffered = self._tasks > 1 and "unbuffered" not in self._options
        return LineBuffer(lambda data: self._write(descriptor, data), label, is_buffered)

    def _open(self, path: str) -> int:
        if path not in self._files:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * self.truncate
            try:
                self._files[path] = os.open(path, flags, 0o666)
            except OSError as error:
                raise InvalidInput(f"Could not open output file {path}: {error.strerror}") from None
        return self._files[path]

    def _write(self, descriptor: int, data: bytes) -> None:
        left = memoryview(data)
        with self._lock:
            while left:
                try:
                    left = left[os.write(descriptor, left) :]
                except BlockingIOError:
                    select.select((), [descriptor], ())


class Input:
    """Copies srun's input to each task that is to have it, at the pace of the slowest."""

    def __init__(self, pattern: str, folder: str) -> None:
        self._pattern, self._folder, self._descriptor = pattern, folder, 0
        self._queues: dict[int, queue.Queue[bytes]] = {}

    def of_task(self, number: int, fields: Fields) -> Iterator[bytes] | str | None:
        pattern = self._pattern
        if pattern.lower() == "none" or (pattern.isdecimal() and int(pattern) != number):
            return None
        if pattern.lower() not in ("all", "-") and not pattern.isdecimal():
            path = str(Path(self._folder, file_name(pattern, fields)))
            if _is_on_node(pattern):
                return path
            self._descriptor = self._descriptor or os.open(path, os.O_RDONLY)
        elif _is_null(0):
            return None
        self._queues[number] = queue.Queue(_QUEUED_CHUNKS)
        return iter(self._queues[number].get, b"")

    def start(self, has_ended: Sequence[threading.Event]) -> None:
        if self._queues:
            threading.Thread(target=self._copy, args=(has_ended,), daemon=True).start()

    def _copy(self, has_ended: Sequence[threading.Event]) -> None:
        data = b"?"
        while data:
            try:
                select.select([self._descriptor], (), ())
                data = os.read(self._descriptor, _CHUNK_BYTES)
            except BlockingIOError:
                continue
            except OSError:  # The terminal has gone, or srun is in its background.
                data = b""
            for number, chunks in self._queues.items():
                while not has_ended[number].is_set():
                    with contextlib.suppress(queue.Full):
                        chunks.put(data, timeout=0.1)
                        break


def _is_null(descriptor: int) -> bool:
    found = os.fstat(descriptor)
    return stat.S_ISCHR(found.st_mode) and found.st_rdev == Path(os.devnull).stat().st_rdev
