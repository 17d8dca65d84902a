"""The service's replica. It notes each request in FOLDER/ledger, and echoes its id in slow pieces.

Run as `python replica.py FOLDER`. SIGTERM ends it at once, so it hides no fault in draining.
"""

import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from witness import lock_gpus, note

FOLDER = sys.argv[1]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        note(FOLDER, "served", asked["id"])
        # A gateway is most tempted to repeat a request that has had no reply yet.
        time.sleep(asked["seconds"])
        self.send_response(200)
        self.send_header("Content-Length", len(asked["id"]))
        self.end_headers()
        for letter in asked["id"]:
            self.wfile.write(letter.encode())
            time.sleep(asked["seconds"] / len(asked["id"]))

    def log_message(self, *_):
        pass


def stop(*_):
    note(FOLDER, "stopped")
    os._exit(0)


signal.signal(signal.SIGTERM, stop)
lock_gpus(FOLDER)
note(FOLDER, "started")
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
