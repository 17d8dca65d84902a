"""Copying a workload's output while it runs."""

import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO, Final

from instance_manager.v1.workload_pb2 import Workload

_MAX_FOLLOWED: Final = 64  # each takes a thread
_MAX_LINE_BYTES: Final = 64 * 2**10


def copy_output(logs: Callable[..., Iterator[bytes]], workload: Workload, out: BinaryIO) -> None:
    """One process's output is copied as it is. Several have their lines labelled."""
    spec = workload.spec
    if workload.members:  # One member after another, so that each one's output stays together.
        for member in workload.members:
            copy_output(logs, Workload(id=member, spec=spec), out)
        return
    positions = list(itertools.product(range(spec.replicas), range(spec.nodes)))
    streams = [logs(workload, follow=True, replica=r, part=p) for r, p in positions[:_MAX_FOLLOWED]]
    if len(positions) > 1:
        labels = (b"[%d.%d] " % position for position in positions)
        streams = [_interleaved(list(map(_labelled, streams, labels)))]
    if len(positions) > _MAX_FOLLOWED:
        out.write(b"[gim: showing the first %d processes; see `gim logs`]\n" % _MAX_FOLLOWED)
    for data in itertools.chain(*streams):
        out.write(data)
        out.flush()


def _labelled(chunks: Iterable[bytes], label: bytes) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            lines, rest = [*lines, rest], b""
        yield b"".join(label + line + b"\n" for line in lines)
    if rest:
        yield label + rest + b"\n"


def _interleaved(streams: list[Iterator[bytes]]) -> Iterator[bytes]:
    arrived: queue.Queue[bytes | Exception | None] = queue.Queue(maxsize=len(streams))

    def pump(stream: Iterator[bytes]) -> None:
        try:
            for data in stream:
                arrived.put(data)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    for stream in streams:
        threading.Thread(target=pump, args=(stream,), daemon=True).start()
    for _ in streams:
        while (item := arrived.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
