"""`gim forward`, with real sockets at both ends."""

import random
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import assert_one_line_error
from tests.support.waiting import wait_until

# It answers only once it has had all of the input, so it needs a half-close.
REVERSER = """
import socketserver
class Reverse(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read()[::-1])
socketserver.ThreadingTCPServer.request_queue_size = 64
server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Reverse)
print(server.server_address[1], flush=True)
server.serve_forever()
"""


def ask(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as reader:
            return reader.read()


def test_forward_reaches_the_jobs_own_ports_until_it_ends(site):
    server, client = site.up(), site.client()
    job = client.submit([sys.executable, "-c", REVERSER], working_dir=site.folder)
    own = int(next(client.logs(job, follow=True)))
    with socket.create_server(("127.0.0.1", 0)) as foreign, socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        remotes = [own, foreign.getsockname()[1], idle.getsockname()[1]]
        forward = site.start("forward", job.id, *(f"0:{port}" for port in remotes))
        forward.wait_for(f"port {remotes[-1]} of")
        port, *refused = map(int, re.findall(r"127.0.0.1:(\d+)", forward.log.read_text()))

        for local, why in zip(refused, ("outside the job", "nothing listens"), strict=True):
            with pytest.raises(OSError, match=r"reset|not connected|Broken pipe"):
                ask(local, b"x")
            forward.wait_for(why)
        foreign.setblocking(False)
        with pytest.raises(BlockingIOError):
            foreign.accept()

    sent = [random.Random(seed).randbytes(seed * 100_000) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, [port] * 8, sent)) == [data[::-1] for data in sent]
    uses = [event.action for event in client.events() if "forward" in event.action]
    assert sorted(uses) == sorted(f"forwarded port {port}" for port in remotes)
    assert_one_line_error(site.gim("forward", job.id, f"{port}:{own}"), "already in use")
    assert_one_line_error(site.gim("forward", job.id, "0.0.0.0:80:80"), "is not a port")

    server.crash()
    site.up()
    assert ask(port, b"abc") == b"cba"
    client.cancel(job)
    wait_until(lambda: forward.poll() == 0)
