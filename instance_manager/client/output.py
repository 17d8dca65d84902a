"""Copying a workload's output while it runs."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import BinaryIO, Final

from instance_manager.client.driver import ClientDriver
from instance_manager.client.stream import Stream
from instance_manager.v1.workload_pb2 import Workload

_MAX_FOLLOWED: Final = 64  # each takes a call, and a thread or a task
_MAX_LINE_BYTES: Final = 64 * 2**10


async def copy_output(
    driver: ClientDriver, logs: Callable[..., Stream[bytes]], workload: Workload, out: BinaryIO
) -> None:
    """One process's output is copied as it is. Several have their lines labelled."""
    spec = workload.spec
    if workload.members:  # One member after another, so that each one's output stays together.
        for member in workload.members:
            await copy_output(driver, logs, Workload(id=member, spec=spec), out)
        return

    def write(data: bytes) -> None:
        out.write(data)
        out.flush()

    positions = list(itertools.product(range(spec.replicas), range(spec.nodes)))
    streams = {
        b"[%d.%d] " % (replica, part): logs(workload, follow=True, replica=replica, part=part)
        for replica, part in positions[:_MAX_FOLLOWED]
    }
    if len(positions) > _MAX_FOLLOWED:
        write(b"[gim: showing the first %d processes; see `gim logs`]\n" % _MAX_FOLLOWED)
    if len(streams) != 1:
        await _interleave(driver, streams, write)
        return
    async with contextlib.aclosing(streams.popitem()[1]) as stream:
        async for data in stream:
            write(data)


async def _interleave(
    driver: ClientDriver, streams: Mapping[bytes, Stream[bytes]], write: Callable[[bytes], None]
) -> None:
    """`streams` are by label."""
    # A label with some output, an error, or None at a stream's end.
    arrived = driver.new_queue(len(streams))

    async def pump(label: bytes, stream: Stream[bytes]) -> None:
        lines = Lines()
        try:
            async with contextlib.aclosing(stream):
                async for chunk in stream:
                    await driver.put(arrived, (label, lines.add(chunk)))
            await driver.put(arrived, (label, lines.end()))
            await driver.put(arrived, None)
        except Exception as error:
            await driver.put(arrived, error)

    labeller = Labeller()
    with contextlib.ExitStack() as pumps:
        for label, stream in streams.items():
            pumps.callback(driver.spawn(pump(label, stream), "gim-output"))
        for _ in streams:
            while (item := await driver.get(arrived)) is not None:
                if isinstance(item, Exception):
                    raise item
                write(labeller.labelled(*item))


class Lines:
    """Holds back each line until it is whole, unless it is very long or a progress bar, which
    redraws itself after a carriage return and may not end for hours."""

    def __init__(self) -> None:
        self._held, self._is_flowing = b"", False

    def add(self, chunk: bytes) -> bytes:
        """Returns what can be shown now."""
        lines, newline, rest = (self._held + chunk).rpartition(b"\n")
        still_flows = self._is_flowing and not newline
        self._is_flowing = still_flows or b"\r" in rest or len(rest) > _MAX_LINE_BYTES
        self._held = b"" if self._is_flowing else rest
        return lines + newline + (rest if self._is_flowing else b"")

    def end(self) -> bytes:
        return self._held + b"\n" if self._held or self._is_flowing else b""


class Labeller:
    """Labels each line, and each redrawing of one. A process draws over only its own line."""

    def __init__(self) -> None:
        self._writer = b""  # The label of the line that has not ended.
        self._is_at_margin = True
        # Those whose line was ended for them, to let another write.
        self._cut_short: set[bytes] = set()

    def labelled(self, label: bytes, data: bytes) -> bytes:
        text = []
        for segment in data.splitlines(keepends=True):
            is_bare = not segment.strip(b"\r\n")
            was_cut_short = label in self._cut_short
            self._cut_short.discard(label)
            if is_bare and was_cut_short:
                continue
            if self._writer not in (b"", label):
                text.append(b"\n")
                self._cut_short.add(self._writer)
                self._writer, self._is_at_margin = b"", True
            if segment == b"\r" and self._is_at_margin:
                continue
            needs_label = self._is_at_margin and not (is_bare and self._writer)
            text.append(label + segment if needs_label else segment)
            self._writer = b"" if segment.endswith(b"\n") else label
            self._is_at_margin = segment.endswith((b"\r", b"\n"))
        return b"".join(text)
