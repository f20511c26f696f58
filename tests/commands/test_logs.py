import asyncio
import json
import logging
import os
import signal
import subprocess
from contextlib import suppress

import aiohttp
import pytest

from kvroute import logs, output
from kvroute.logs import MAX_REPEATS, BoundedHandler, JsonFormatter
from kvroute.output import NonBlockingOutput
from tests.support.ports import free_port
from tests.support.processes import KVROUTE
from tests.support.waiting import eventually


class Pipe:
    def __init__(self):
        self.reading, self.writing = os.pipe()
        os.set_blocking(self.reading, False)
        self._read = b""

    def fill(self):
        os.set_blocking(self.writing, False)
        with suppress(BlockingIOError):
            while True:
                os.write(self.writing, b"\n" * 512)
        os.set_blocking(self.writing, True)

    def lines(self):
        with suppress(BlockingIOError):
            while True:
                self._read += os.read(self.reading, 2**16)
        return [json.loads(line) for line in self._read.split(b"\n")[:-1] if line]


@pytest.fixture
def pipe():
    yield (pipe := Pipe())
    os.close(pipe.reading)
    os.close(pipe.writing)


@pytest.fixture
def logger(pipe):
    logger, handler = logging.Logger("test"), BoundedHandler(NonBlockingOutput(pipe.writing))
    handler.setFormatter(JsonFormatter())
    logger.addHandler(handler)
    return logger


def test_repeats_are_counted_and_other_lines_still_appear(pipe, logger):
    for number in range(500):
        logger.warning("Refusal %d.", number)
    logger.warning("Something else.")
    logger.handlers[0].flush()
    assert [line["message"] for line in pipe.lines()] == [
        *(f"Refusal {number}." for number in range(MAX_REPEATS)),
        "Something else.",
        f"Refusal 499. (The last of {500 - MAX_REPEATS} more like it.)",
    ]


async def test_a_count_is_written_when_its_window_ends(pipe, logger, monkeypatch):
    monkeypatch.setattr(logs, "REPEAT_WINDOW_S", 0.05)
    for _ in range(500):
        logger.warning("Refusal.")
    await eventually(lambda: sum(line.get("repeats", 1) for line in pipe.lines()) == 500)


async def test_lines_that_nobody_reads_are_dropped_and_counted(pipe, logger, monkeypatch):
    monkeypatch.setattr(output, "MAX_UNWRITTEN_BYTES", 10_000)
    pipe.fill()
    for _ in range(500):
        logger.info("A request.", extra={"is_asked_for": True})
    await eventually(pipe.lines)
    logger.handlers[0].flush()
    logger.info("Again.")
    logger.handlers[0].flush()
    *kept, notice, last = [line["message"] for line in pipe.lines()]
    assert MAX_REPEATS < len(kept) < 500 and last == "Again."
    assert notice.startswith(f"{500 - len(kept)} log lines were dropped")


async def test_a_process_whose_output_is_never_read_serves_and_stops(pipe):
    pipe.fill()
    port = free_port()
    command = [KVROUTE, "serve", "builtin", "--engine", "mock", "--log-requests", "--http-port", str(port)]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe.writing, stderr=pipe.writing)

    async def is_served():
        body = {"model": "builtin", "prompt": "Hi", "max_tokens": 1}
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("POST", f"http://127.0.0.1:{port}/v1/completions", json=body) as reply:
                return reply.status == 200

    try:
        async with asyncio.timeout(120):
            for _ in range(3):
                await eventually(is_served, 120, interval_s=0.1)
        process.send_signal(signal.SIGINT)
        await eventually(lambda: process.poll() is not None, 60)
        assert process.returncode == 0
    finally:
        process.kill()
        process.wait()
