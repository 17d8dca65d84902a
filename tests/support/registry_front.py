"""What public registries have in front of their storage: a token service, redirects and limits."""

import base64
import contextlib
import http.client
import json
import ssl
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.registry import PASSWORD, USER


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        pass  # Clients try TLS first, and hang up when they are cancelled.


class Front:
    """Serves a Registry's images from three origins: the API, a token service, and layer storage.

    Repositories under `private/` need a token that was issued to USER or to `second`.
    """

    def __init__(self, registry, certificate=None):
        self._registry, self._servers = registry, []
        # Each is the origin's name, the path, and the Authorization header.
        self.requests = []
        # Called with the origin's name and the handler. If it returns true, it has answered.
        self.intercept = lambda origin, handler: False
        self.scheme = "https" if certificate else "http"
        self.host, self.tokens, self.storage = (
            self._serve(origin, certificate) for origin in ("api", "tokens", "storage")
        )
        self.challenge = f'Bearer realm="{self.scheme}://{self.tokens}/token",service="front"'

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def name_of(self, image):
        return image.replace(self._registry.host, self.host)

    def stored(self, handler):
        """The status, headers and body with which the real registry answers this request."""
        with contextlib.closing(http.client.HTTPConnection(self._registry.host)) as connection:
            passed = {k: handler.headers[k] for k in ("Accept", "Range") if k in handler.headers}
            connection.request(handler.command, handler.path, headers=passed)
            answer = connection.getresponse()
            kept = ("Content-Type", "Docker-Content-Digest")
            headers = {name: value for name, value in answer.getheaders() if name in kept}
            return answer.status, headers, answer.read()

    def _serve(self, origin, certificate):
        front = self

        class Handler(BaseHTTPRequestHandler):
            def handle(self):
                if certificate or self.rfile.peek(1)[:1].isalpha():
                    super().handle()

            def do_GET(self):
                self.authorization = self.headers.get("Authorization", "")
                front.requests.append((origin, self.path, self.authorization))
                if not front.intercept(origin, self):
                    self.answer(*getattr(front, f"_{origin}")(self))

            do_HEAD = do_GET

            def answer(self, status, headers=(), body=b"", length=None):
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                for name, value in {**dict(headers), "Content-Length": length or len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))
                return True

            def log_message(self, *_):
                pass

        self._servers.append(server := _Server(("127.0.0.1", 0), Handler))
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return f"127.0.0.1:{server.server_port}"

    def _api(self, handler):
        name = handler.path.removeprefix("/v2/").rsplit("/", 2)[0]
        if not handler.authorization.endswith(f"|repository:{name}:pull"):
            denied = {"errors": [{"code": "DENIED", "message": "access is denied"}]}
            return 401, {"WWW-Authenticate": self.challenge}, denied
        if "/blobs/" in handler.path:
            return 307, {"Location": f"{self.scheme}://{self.storage}{handler.path}"}
        return self.stored(handler)

    def _tokens(self, handler):
        (scope,) = urllib.parse.parse_qs(handler.path.partition("?")[2])["scope"]
        login = base64.b64decode(handler.authorization.removeprefix("Basic ")).decode()
        if login not in ("", f"{USER}:{PASSWORD}", f"second:{PASSWORD}"):
            return 401, {}, {"details": f"wrong login {login}"}
        granted = scope if login or ":private/" not in scope else "nothing"
        return 200, {}, {"access_token": f"{login.partition(':')[0]}|{granted}"}

    def _storage(self, handler):
        return self.stored(handler)
