"""A loopback TCP relay in front of a server, as the piece of network that can fail."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Relay(socketserver.ThreadingTCPServer):
    """While `flowing` is clear, it holds all bytes back and hangs up on nobody.

    `bytes_in` counts what its callers have sent.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Pipe)
        self.address, self.target = f"127.0.0.1:{self.server_address[1]}", ("127.0.0.1", port)
        self.flowing, self.callers = threading.Event(), set()
        self.flowing.set()
        self.bytes_in = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def cut(self):
        for caller in self.callers.copy():
            with suppress(OSError):
                caller.shutdown(socket.SHUT_RDWR)


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        relay, caller = self.server, self.request
        relay.callers.add(caller)
        with suppress(OSError), socket.create_connection(relay.target) as server:
            for end in (caller, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([caller, server], [], [])[0][0]).recv(65536):
                relay.flowing.wait()
                if source is caller:
                    relay.bytes_in += len(data)
                (server if source is caller else caller).sendall(data)
        relay.callers.discard(caller)
