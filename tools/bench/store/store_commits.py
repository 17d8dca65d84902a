"""Durable compare-and-set on Redis, beside a bare HSET and an etcd transaction.

One client on loopback writes 400-byte values, and each server flushes every write to the same
disk. The three take turns of ten writes, so that all meet the disk in the same state, and each
figure is the median of its turns. Needs redis-server and etcd on PATH; TMPDIR chooses the disk.
"""

import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc

from gim_storage import ABSENT, Storage, open_storage
from tests.support.redis import DURABLE, RedisServer, free_port
from tools.bench.report import Row, at_least, main, skipping
from tools.needs import need_programs

VALUE = bytes(range(200)) * 2
TURNS, WRITES_PER_TURN = 800, 10
GOALS = {"bare HSET": 0.6, "etcd transaction": 1.5}


def measure(quick: bool) -> list[Row]:
    need_programs("redis-server")
    skips: list[Row] = []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = RedisServer(folder / "redis", *DURABLE)
        stack.callback(server.kill)
        # A short feed fills at once, so commits pay for trimming it as in a long-lived store.
        store = stack.enter_context(open_storage(f"{server.url}?feed_commits=100"))
        writers = [_store_writer(store), lambda: server.client.hset("bare", "key", VALUE)]
        with skipping("store_commits, beside etcd", skips):
            need_programs("etcd")
            writers.append(_etcd_writer(stack.enter_context(_etcd(folder / "etcd"))))
        turns = [list(map(_seconds, writers)) for _ in range(TURNS // 8 if quick else TURNS)]
    ours, *theirs = (WRITES_PER_TURN / statistics.median(s) for s in zip(*turns, strict=True))
    return [
        at_least("Durable compare-and-set on Redis", ours, peer, rate, "/s", goal)
        for (peer, goal), rate in zip(GOALS.items(), theirs, strict=False)
    ] + skips


def _seconds(write: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(WRITES_PER_TURN):
        write()
    return time.perf_counter() - start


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
