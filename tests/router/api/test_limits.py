"""What one client can make the router hold, and that it is told of each limit."""

import asyncio
import errno
import gzip
import json
import random
import re
import socket
import urllib.error
import urllib.request
from types import SimpleNamespace

import pytest

from kvroute_protocols.messages import Frame
from kvroute_router.api import listener, uvicorn_protocol
from kvroute_router.api.listener import PROBE_ROOM
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request import memory
from kvroute_router.pipeline.request.memory import Budget, RequestMemory, Share
from tests.support.metrics import Scrape
from tests.support.tap import Tap, drop
from tests.support.virtual_time import on_virtual_time
from tests.support.waiting import eventually

LIVE = b"GET /live HTTP/1.1\r\nhost: x\r\n"
POST = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\n"


@pytest.fixture
async def connect():
    writers = []

    async def open_connection(site, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", site.server.port)
        writers.append(writer)
        writer.write(data)
        await writer.drain()
        return reader

    yield open_connection
    for writer in writers:
        writer.close()


async def refusal(reader):
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    error = json.loads(body)["error"]
    return int(head.split()[1]), error["code"], error["message"]


async def counted(site, code):
    scrape = Scrape(await (await site.http.get("/metrics")).text())
    return scrape("kvroute_router_unserved_requests_total", reason=code)


def books(site):
    return site.server._server._listener


@pytest.mark.parametrize(
    "sent",
    [
        LIVE + b"x-a: bb\r\n" * 500_000,
        LIVE + b"x-a: " + b"b" * 2**22,
        LIVE + b"x-a: " + b"b" * 33 * 1024 + b"\r\n\r\n",
        LIVE + b"a:\r\n" * 200 + b"\r\n",
        b"GET /" + b"a" * 2**22,
        POST + b"transfer-encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nx-a: " + b"b" * 2**22,
    ],
    ids=["many", "one", "in one piece", "small fields", "address", "trailer"],
)
async def test_headers_over_the_limit_get_a_431_that_reaches_a_client_still_sending(site, connect, sent):
    status, code, message = await refusal(await connect(site, sent))
    assert (status, code) == (431, "headers_too_large") and "--http-header-limit-kb" in message
    assert await counted(site, code) == 1


async def test_a_large_body_does_not_count_against_the_headers(site):
    body = json.dumps(site.body()).encode().ljust(2**20)
    for _ in range(2):
        assert (await site.post(body, headers={"cookie": "a" * 30_000}))[0] == 200
    assert len(books(site).idle) == 1


async def test_half_a_head_gets_a_408_and_silence_is_closed(site, connect, monkeypatch):
    monkeypatch.setattr(uvicorn_protocol, "HEADER_TIMEOUT_S", 0)
    monkeypatch.setattr(uvicorn_protocol, "IDLE_TIMEOUT_S", 0.5)
    silent, half = await connect(site), await connect(site, LIVE)
    assert (await refusal(half))[:2] == (408, "header_timeout")
    assert await silent.read() == b""


async def test_a_413_reaches_a_client_that_sends_its_whole_body_first(serve):
    site = await serve(http_body_limit_mb=1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as caught:
        await asyncio.to_thread(opener.open, site.server.url + "/v1/completions", b" " * 2**24)
    assert caught.value.status == 413 and b"--http-body-limit-mb" in caught.value.read()
    caught.value.close()
    await eventually(lambda: not books(site).idle)


async def test_only_so_many_requests_are_taken_ahead_of_their_replies(site, connect):
    replies = await (await connect(site, (LIVE + b"\r\n") * 5000)).read()
    assert replies.count(b" 200 OK") == uvicorn_protocol.MAX_PIPELINED + 1
    assert re.findall(rb"connection: close", replies) == [b"connection: close"]


async def test_the_longest_idle_connections_make_room_for_a_new_one(serve, connect, caplog):
    site = await serve(http_max_connections=4)
    readers = []
    for count in range(4 + PROBE_ROOM):
        readers.append(await connect(site, LIVE))
        await eventually(lambda count=count: len(site.server._server.server_state.connections) > count)
    assert (await site.chat()).choices[0].message.content == "hello"
    status, code, message = await refusal(readers[0])
    assert (status, code) == (503, "too_many_connections") and "--http-max-connections" in message
    assert "limit of 4 connections" in caplog.text and await counted(site, code) >= 1


async def test_a_full_router_refuses_requests_and_answers_probes(serve):
    site = await serve(http_max_connections=2)
    frames = Tap(site.fleet.bus, Frame, drop)
    chats = [asyncio.create_task(site.chat(text)) for text in "ab"]
    await eventually(lambda: len(site.sent) == 2)
    assert (await site.post(site.body()))[1]["error"]["code"] == "too_many_connections"
    assert [(await site.http.get(path)).status for path in ("/live", "/health", "/metrics")] == [200] * 3
    for chat in chats:
        chat.cancel()
    frames.deliver_dropped()
    await asyncio.wait(chats)


@pytest.mark.parametrize(("slow_s", "small_bytes"), [(0, 0), (3600, 2**16)], ids=["slow", "small"])
async def test_an_upload_gives_up_its_place_in_a_full_router(
    serve, connect, monkeypatch, slow_s, small_bytes
):
    monkeypatch.setattr(listener, "SLOW_UPLOAD_S", slow_s)
    monkeypatch.setattr(listener, "SMALL_BODY_BYTES", small_bytes)
    site = await serve(http_max_connections=1)
    slow = await connect(site, POST + b"content-length: 99\r\n\r\n{")
    await eventually(lambda: books(site).uploading)
    assert (await site.post(site.body()))[0] == 200
    assert (await refusal(slow))[:2] == (503, "too_many_connections")


async def test_running_out_of_descriptors_is_logged_counted_and_mended(site, connect, monkeypatch, caplog):
    idle, accept = await connect(site), socket.socket.accept
    await eventually(lambda: site.server._server.server_state.connections)

    def accept_once_one_is_free(self):
        if books(site).idle:
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(self)

    monkeypatch.setattr(socket.socket, "accept", accept_once_one_is_free)
    assert await counted(site, "out_of_descriptors") and "ulimit -n" in caplog.text
    assert (await refusal(idle))[:2] == (503, "out_of_descriptors")


async def test_a_process_with_no_descriptor_left_counts_no_shortage_for_a_client_that_another_took():
    refusals, tries = [], []

    class Exhausted(socket.socket):
        def accept(self):
            tries.append(self)
            raise OSError(errno.EMFILE, "Too many open files")

    def exceeds_share(_connections):
        if for_the_other:
            for_the_other.pop().accept()[0].close()
        return True

    with socket.create_server(("127.0.0.1", 0)) as port, Exhausted(fileno=port.dup().detach()) as ours:
        for_the_other = [port]
        door = listener.Listener(ours, 8, refusals.append, SimpleNamespace(exceeds_share=exceeds_share))
        door.start(asyncio.Protocol, None)
        with socket.create_connection(port.getsockname()):
            await eventually(lambda: tries)
        assert not refusals
        with socket.create_connection(port.getsockname()):
            await eventually(lambda: refusals)
        await door.stop()


def test_a_low_limit_of_open_files_leaves_each_connection_two(monkeypatch):
    monkeypatch.setattr(listener, "_max_files", lambda: 256)
    limit, words = listener._connection_limit(16384)
    assert limit >= 64 and 2 * limit + PROBE_ROOM + 64 <= 256 and "ulimit -n" in words


async def test_large_bodies_take_turns_and_small_ones_pass_them(serve, connect):
    site = await serve({"echo_delay_ms": 2}, request_memory_mb=16)
    large, held = json.dumps(site.body()).encode().ljust(2**20), site.router.pipeline.memory.held
    endless = await site.chat(stream=True, extra_body={"ignore_eos": True, "metadata": "x" * 2**20})
    waiting = [asyncio.create_task(site.post(large)) for _ in range(3)]
    await eventually(lambda: len(held.waiting) == 3)
    assert (await site.chat()).choices[0].message.content == "hello"
    # Its size is not known until it has been unpacked, so it cannot wait.
    status, reply = await site.post(gzip.compress(large), headers={"content-encoding": "gzip"})
    assert status == 503 and "--request-memory-mb" in reply["error"]["message"]
    assert await counted(site, "memory_full") == 1 and len(held.waiting) == 3
    await endless.close()
    assert [status for status, _ in await asyncio.gather(*waiting)] == [200] * 3


async def test_a_stated_length_alone_takes_no_memory(site, connect):
    await connect(site, POST + b"content-length: 40000000\r\n\r\n{")
    assert await eventually(lambda: site.router.pipeline.memory.held.used_bytes) < 100


@pytest.mark.parametrize("seed", range(10))
@on_virtual_time
async def test_shares_never_exceed_the_budget_and_all_of_it_comes_back(seed):
    rng, budget, shares, outcomes = random.Random(seed), Budget(2**20, "Full.", max_waiting=8), set(), set()

    async def request(size_bytes):
        await asyncio.sleep(rng.uniform(0, 200))
        try:
            async with asyncio.timeout(rng.choice([1, 1000])):
                with Share(budget) as share:
                    shares.add(share)
                    await share.wait_for(size_bytes)
                    assert sum(each.size_bytes for each in shares) == budget.used_bytes <= 2**20
                    assert len(budget.waiting) <= 8
                    await asyncio.sleep(rng.uniform(0, memory.WAIT_S))
            outcomes.add(("served", size_bytes))
        except (RequestError, TimeoutError) as error:
            outcomes.add((type(error), size_bytes))

    await asyncio.gather(*(request(rng.choice([100, 2**15, 2**18, 2**24])) for _ in range(300)))
    assert (budget.used_bytes, budget.waiting) == (0, {})
    assert (RequestError, 100) not in outcomes and {("served", 2**18), (RequestError, 2**24)} <= outcomes


def test_processes_divide_the_memory_and_the_default_follows_the_limit_of_the_process(monkeypatch):
    def total_mb(made):
        return (made.held.limit_bytes + made.preparing.limit_bytes) / 2**20

    assert total_mb(RequestMemory(1200, 4)) == 300
    monkeypatch.setattr("resource.getrlimit", lambda kind: (600 * 2**20, -1))
    assert total_mb(RequestMemory(None, 1)) == 300
