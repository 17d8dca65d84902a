"""Run a server whose file store is a bucket of a real SeaweedFS, on loopback. Needs `weed`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import grpc

from instance_manager import Client, Server
from instance_manager.common.errors import Unavailable
from instance_manager.server.files import pruning
from instance_manager.server.files.store import FileStore
from tests.support.trees import FileCalls, tree_of

URL = "s3://gim/files"
KEY, SECRET = "test-key", "test-secret"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


@contextlib.contextmanager
def seaweedfs(folder):
    """Yields the process, with this process's AWS variables set to reach it."""
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "gim", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{suffix}" for part in parts for suffix in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
        *(f"-{part}.localSocket={folder / part}.sock" for part in ("filer", "s3")),
        *("-master.volumeSizeLimitMB=256", "-volume.max=20"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_REGION="us-east-1",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports['s3.port']}",
    )
    with (folder / "weed.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        # SeaweedFS makes the bucket at an admin's first write. For about 15 seconds more, it is
        # still making volumes, and fails writes that come side by side.
        store, deadline = FileStore(URL, "probe"), time.monotonic() + 90
        while True:
            with contextlib.suppress(Unavailable):
                store.put_many({f"ready-{number}": bytes(100_000) for number in range(64)})
                break
            assert time.monotonic() < deadline, (folder / "weed.log").read_text()[-3000:]
            time.sleep(0.5)
        yield process
    finally:
        process.kill()
        process.wait()


def check(folder, weed):
    (config := folder / "gim.yaml").write_text(f"files: {{store: '{URL}'}}")
    tree, chunks = tree_of(*(os.urandom(190_000) for _ in range(100)), os.urandom(2**21))
    with Server(folder / "data", config=config) as server:
        files, began = FileCalls(server.admin_credentials), time.monotonic()
        stored, used = files.store(tree, chunks), files.used()
        print(f"stored {used:,} bytes in {time.monotonic() - began:.1f} s")
    with (
        Server(folder / "data", config=config) as server,
        Client(server.admin_credentials) as client,
    ):
        files = FileCalls(server.admin_credentials)
        assert (files.used(), list(files.missing(tree))) == (used, [])
        assert files.get_chunks(stored) == chunks
        pruning.RECENT_SECONDS = 0
        assert (client.prune(0).freed_bytes, files.used()) == (used, 0)
        assert len(files.missing(tree)) == len(chunks)
        for fault in (signal.SIGSTOP, signal.SIGKILL):
            weed.send_signal(fault)
            began = time.monotonic()
            try:
                files.missing(tree)
                raise AssertionError("an upload was accepted with the bucket down")
            except grpc.RpcError as error:
                assert error.code() == grpc.StatusCode.UNAVAILABLE, error
            print(f"after {fault.name}, refused in {time.monotonic() - began:.1f} s")
            assert client.submit(["true"], hold=True).id


def main():
    with tempfile.TemporaryDirectory() as name, seaweedfs(Path(name)) as weed:
        check(Path(name), weed)
    print("all is well")


if __name__ == "__main__":
    main()
