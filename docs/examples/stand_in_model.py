"""A stand-in for a model server. It answers every chat completion with its one argument.

PORT=8000 python stand_in_model.py "Hello"
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = sys.argv[1]


class StandInModel(BaseHTTPRequestHandler):
    def do_GET(self):  # The readiness check.
        self.reply({"status": "ok"})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant", "content": ANSWER}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        self.reply({"object": "chat.completion", "model": request["model"], "choices": [choice]})

    def reply(self, document):
        body = json.dumps(document).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), StandInModel).serve_forever()
