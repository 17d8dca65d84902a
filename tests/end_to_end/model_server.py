"""A replica that speaks a little of OpenAI's API. It imports little, to start quickly."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path.startswith("/until/"):
            self.stream(self.until_exists(Path(self.path.removeprefix("/until"))))
        else:
            self.answer({"path": self.path, "headers": dict(self.headers), "pid": os.getpid()})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/audio/transcriptions":
            self.answer({"text": f"{body.count(b'~')} samples"})
        elif json.loads(body).get("stream"):
            events = ({"choices": [{"index": 0, "delta": {"content": word}}]} for word in "abc")
            self.stream(f"data: {json.dumps(event)}\n\n".encode() for event in events)
        else:
            self.answer({"choices": [{"index": 0, "message": {"content": "hello"}}]})

    def until_exists(self, file):
        yield b"first\n"
        while not file.exists():
            time.sleep(0.01)
        yield b"last\n"

    def answer(self, content):
        self.stream([json.dumps(content).encode()], "application/json")

    def stream(self, pieces, kind="text/event-stream"):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
