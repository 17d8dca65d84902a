"""A stand-in for a model server. SIGTERM ends it at once, so it hides no fault in draining.

A request's JSON may ask for a stream of `events` that are `gap` seconds apart. Each event has the
monotonic time at which it was sent.
"""

import asyncio
import json
import os
import sys
import time

from aiohttp import web

ABOUT = {"pid": os.getpid(), "version": os.environ.get("VERSION")}


async def answer(request):
    if request.path == "/metrics":
        return web.Response(text="replica_answers 1\n")
    asked = json.loads(await request.read() or "{}")
    if "events" not in asked:
        token = request.headers.get("Authorization")
        return web.json_response({**ABOUT, "path": request.raw_path, "token": token})
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for index in range(asked["events"]):
        await asyncio.sleep(asked["gap"] if index else 0)
        event = json.dumps({**ABOUT, "sent_at": time.monotonic()})
        await response.write(f"data: {event:192}\n\n".encode())
    return response


async def serve():
    await asyncio.sleep(float(os.environ.get("LOAD_SECONDS", 0)))
    server = web.Server(answer, access_log=None, handler_cancellation=True)
    loop = asyncio.get_running_loop()
    listener = await loop.create_server(server, "127.0.0.1", int(os.environ["PORT"]), backlog=4096)
    ABOUT["start_up_seconds"] = time.time() - float(sys.argv[1])
    await listener.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve())
