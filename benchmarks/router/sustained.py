"""The tokens per second that one router delivers, and the share of a core that it takes for them.

    python -m benchmarks.router.sustained

The workers echo a byte for each token and the clients only count them, so that they
leave the router as much of the machine as they can.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import uvloop

from benchmarks.router.front_load import cpu_seconds
from kvroute.process import allow_more_open_files
from tests.support.nats_server import NatsServer
from tests.support.processes import KVROUTE, Deployment
from tests.support.waiting import eventually

# Workers, streams, and milliseconds for a step. A frame has a token for each of a worker's streams.
FLEETS = ((16, 1024, 50), (16, 1024, 10), (1000, 1000, 100))
WINDOW_S = 4.0


class Stream(asyncio.Protocol):
    tokens = 0

    def data_received(self, data):
        self.tokens += data.count(b"~")


async def open_stream(url):
    body = {"prompt": "~" * 2000, "max_tokens": 2000, "stream": True}
    address, text = urlsplit(url), json.dumps(body)
    socket, stream = await asyncio.get_running_loop().create_connection(
        Stream, address.hostname, address.port
    )
    socket.write(
        f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
    )
    return socket, stream


async def measure(url, pids, count, runs):
    sockets, streams = zip(*await asyncio.gather(*(open_stream(url) for _ in range(count))), strict=True)
    await eventually(lambda: all(stream.tokens > 5 for stream in streams), 60)
    windows = []
    for _ in range(runs):
        before = [stream.tokens for stream in streams]
        start, router_s, nats_s = time.perf_counter(), cpu_seconds(pids[:1]), cpu_seconds(pids[1:])
        await asyncio.sleep(WINDOW_S)
        gained = [stream.tokens - tokens for stream, tokens in zip(streams, before, strict=True)]
        assert min(gained) > 0, "A stream has ended or stalled."
        spent = sum(gained), cpu_seconds(pids[:1]) - router_s, cpu_seconds(pids[1:]) - nats_s
        windows.append([each / (time.perf_counter() - start) for each in spent])
    for socket in sockets:
        socket.abort()
    return map(statistics.median, zip(*windows, strict=True))


async def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--program", default=KVROUTE, help="the kvroute to measure")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    allow_more_open_files()
    for workers, count, step_ms in FLEETS:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            stack.callback((nats := NatsServer(folder).start()).kill)
            deployment = stack.enter_context(Deployment(folder, nats.url))
            # The prompts are equal, and the streams must still spread evenly.
            process = deployment.router("--router-mode", "round-robin", program=args.program)
            deployment.worker("--engine", "echo", "--num-workers", workers, "--echo-delay-ms", step_ms)
            await deployment.ready(process, workers)
            pids = [process.popen.pid, nats.process.pid]
            tokens, router, bus = await measure(process.url, pids, count, args.runs)
        print(
            f"{workers} workers, {count} streams, {step_ms} ms steps: {tokens:,.0f} tokens/s; "
            f"the router takes {router:.0%} of a core, and NATS {bus:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    uvloop.run(main())
