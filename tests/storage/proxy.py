"""A loopback TCP proxy in front of a test's own Redis, which can lose one script call."""

import select
import socket
import socketserver
import threading
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    """Set `on_next_script` to "lose the reply" or "hold the request"; either cuts the client off.

    With `then_refuse` set, every connection is cut from then on.
    """

    daemon_threads = True

    def __init__(self, redis_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.port = self.server_address[1]
        self.redis_address = ("127.0.0.1", redis_port)
        self.on_next_script = None
        self.then_refuse = False
        self._held = None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def verify_request(self, request, client_address):
        return self.on_next_script or not self.then_refuse

    def deliver_held_request(self):
        with socket.create_connection(self.redis_address) as redis:
            redis.sendall(self._held)
            return redis.recv(65536)


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with suppress(ConnectionError), socket.create_connection(proxy.redis_address) as redis:
            while True:
                source = select.select([client, redis], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if proxy.on_next_script and b"EVALSHA" in data:
                    if proxy.on_next_script == "hold the request":
                        proxy._held = data
                    else:
                        redis.sendall(data)
                        redis.recv(65536)
                    proxy.on_next_script = None
                    return
                (redis if source is client else client).sendall(data)
