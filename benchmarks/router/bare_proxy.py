"""Round robin on kvroute's own HTTP libraries, and nothing else: what forwarding costs before any routing.

python benchmarks/router/bare_proxy.py PORT ENGINE_URL...
"""

import itertools
import json
import sys

import aiohttp
import uvicorn
import uvloop

JSON = (b"content-type", b"application/json")


async def main(port, *urls):
    turns = itertools.cycle(urls)

    async def app(scope, receive, send):
        if scope["method"] == "GET":
            await send({"type": "http.response.start", "status": 200, "headers": [JSON]})
            await send(
                {"type": "http.response.body", "body": json.dumps({"workers": [{}] * len(urls)}).encode()}
            )
            return
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        body, headers = b"".join(part["body"] for part in parts), {"content-type": "application/json"}
        async with session.post(next(turns) + scope["path"], data=body, headers=headers) as reply:
            kind = [(b"content-type", reply.content_type.encode())]
            await send({"type": "http.response.start", "status": reply.status, "headers": kind})
            while piece := await reply.content.readany():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body"})

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        config = uvicorn.Config(app, port=int(port), lifespan="off", log_level="warning", proxy_headers=False)
        await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
