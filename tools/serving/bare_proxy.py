"""The least that an aiohttp proxy for models does: read `model`, forward, and stream the reply.

Usage: bare_proxy.py PORT MODEL HOST:PORT
"""

import json
import sys

import aiohttp
from aiohttp import web


async def make_app(replicas):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)

    async def forward(request):
        body = await request.read()
        url = f"http://{replicas[json.loads(body)['model']]}{request.raw_path}"
        headers = {"Content-Type": request.content_type}
        async with session.post(url, data=body, headers=headers) as reply:
            headers = {"Content-Type": reply.content_type}
            response = web.StreamResponse(status=reply.status, headers=headers)
            response.content_length = reply.content_length
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response

    app = web.Application()
    app.router.add_post("/{path:.*}", forward)
    return app


if __name__ == "__main__":
    port, model, address = sys.argv[1:]
    web.run_app(make_app({model: address}), host="127.0.0.1", port=int(port), access_log=None)
