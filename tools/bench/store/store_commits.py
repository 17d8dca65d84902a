"""Durable compare-and-set on Redis, beside a bare HSET and an etcd transaction.

One client on loopback writes 400-byte values, and each server flushes every write to the same
disk. The three take turns, and each figure is the median of its turns. Needs redis-server and
etcd on PATH; TMPDIR chooses the disk.
"""

import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

from gim_storage import ABSENT, Storage, open_storage
from tests.support.redis import DURABLE, RedisServer, free_port
from tools.bench.report import Row, main

VALUE = bytes(range(200)) * 2
WRITES_PER_TURN = 200


def measure(quick: bool) -> list[Row]:
    for program in ("redis-server", "etcd"):
        if not shutil.which(program):
            sys.exit(f"{program} is not on PATH; install Debian's redis-server and etcd-server.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = RedisServer(folder / "redis", *DURABLE)
        stack.callback(server.kill)
        # A short feed fills at once, so commits pay for trimming it as in a long-lived store.
        store = stack.enter_context(open_storage(f"{server.url}?feed_commits=100"))
        writers = [
            _store_writer(store),
            lambda: server.client.hset("bare", "key", VALUE),
            _etcd_writer(stack.enter_context(_etcd(folder / "etcd"))),
        ]
        turns = [[_rate(write) for write in writers] for _ in range(5 if quick else 41)]
    ours, hset, etcd = map(statistics.median, zip(*turns, strict=True))
    name = "Durable compare-and-set on Redis"
    return [
        Row(name, ours, peer, rate, "/s", ours / rate, f"at least {goal}x", ours / rate >= goal)
        for peer, rate, goal in (("bare HSET", hset, 0.6), ("etcd transaction", etcd, 1.5))
    ]


def _rate(write: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(WRITES_PER_TURN):
        write()
    return WRITES_PER_TURN / (time.perf_counter() - start)


def _store_writer(store: Storage) -> Callable[[], None]:
    version = ABSENT

    def write() -> None:
        nonlocal version
        success, version = store.update("table", "key", VALUE, expected_entry_version=version)
        if not success:
            raise RuntimeError("the store refused a compare-and-set")

    return write


@contextmanager
def _etcd(folder: Path) -> Iterator[grpc.Channel]:
    address, peer = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    command = [
        "etcd",
        f"--data-dir={folder}",
        f"--listen-client-urls=http://{address}",
        f"--advertise-client-urls=http://{address}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                grpc.channel_ready_future(channel).result(timeout=30)
                yield channel
        finally:
            process.kill()


def _etcd_writer(channel: grpc.Channel) -> Callable[[], None]:
    """Call etcd's gRPC API: put the key if it has been written exactly this many times."""
    transact = channel.unary_unary("/etcdserverpb.KV/Txn")
    put = _field(2, _field(2, _field(1, b"key") + _field(2, VALUE)))
    counts = itertools.count()

    def write() -> None:
        compare = _field(1, _field(3, b"key") + _varint(4 << 3) + _varint(next(counts)))
        reply = transact(compare + put)
        after_header = reply[2 + reply[1] :]
        if not after_header.startswith(b"\x10\x01"):  # succeeded = true
            raise RuntimeError("etcd refused a transaction")

    return write


def _field(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


if __name__ == "__main__":
    main(measure)
