import asyncio
import socket
import time

import pytest

from instance_manager.gateway import upstream


def test_a_connection_times_out_for_a_full_replica_but_not_for_a_busy_gateway(monkeypatch):
    monkeypatch.setattr(upstream, "_CONNECT_SECONDS", 0.04)

    async def connect_twice(address):
        asyncio.get_running_loop().call_soon(time.sleep, 0.05)
        first = await upstream.connect(address)
        with pytest.raises(TimeoutError):
            await upstream.connect(address)
        first.drop()

    # The kernel takes one connection for it, and ignores the next.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as replica:
        asyncio.run(connect_twice(f"127.0.0.1:{replica.getsockname()[1]}"))
