import asyncio
import http.client
import io
import json
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import pytest
import uvicorn

from kvroute_protocols.apis.choices import ChoicesWriter
from kvroute_protocols.errors import UserError
from kvroute_protocols.messages import Frame, Generate
from kvroute_router.api.uvicorn_server import HttpServer
from kvroute_router.pipeline.tokens.reply import MAX_DELTA_TOKENS
from kvroute_router.settings.http import HttpSettings
from tests.support.tap import Tap, drop
from tests.support.tasks import passing_tasks
from tests.support.waiting import eventually

either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
def gated_executor():
    """Runs nothing until its `gate` is set."""
    with ThreadPoolExecutor(1) as executor:
        executor.gate = threading.Event()
        executor.submit(executor.gate.wait)
        yield executor
        executor.gate.set()


@either_way
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("lost", [Generate, Frame, None], ids=["dispatched", "before a byte", "under way"])
async def test_a_client_that_leaves_stops_its_workers(serve, stream, n, lost):
    site = await serve({"echo_delay_ms": 2})
    tap = Tap(site.fleet.bus, lost or Frame, drop if lost else lambda frame: None)
    _, writer = await site.open_socket(site.body(ignore_eos=True, stream=stream, n=n))
    await eventually(lambda: len(tap.seen) >= (n if lost is Generate else 5))
    writer.close()
    await eventually(lambda: [trace.outcome for trace in site.fleet.traces] == ["cancelled"] * n, 1)
    # For a request that was held back, this makes the cancel overtake it.
    tap.deliver_dropped()
    await asyncio.sleep(0)
    await eventually(site.is_idle, 1)


@either_way
async def test_a_client_that_leaves_while_queued_frees_its_place(serve, stream):
    site = await serve(router_queue_threshold=0.0001)
    frames = Tap(site.fleet.bus, Frame, drop)
    first = asyncio.create_task(site.chat())
    await eventually(lambda: frames.seen)
    _, writer = await site.open_socket(site.body(stream=stream))
    await eventually(lambda: site.router.leases.waiting)
    writer.close()
    await eventually(lambda: not site.router.leases.waiting, 1)
    frames.deliver_dropped()
    assert (await first).choices[0].message.content == "hello" and len(site.sent) == 1


@either_way
async def test_a_client_that_leaves_while_tokenizing_costs_no_worker_anything(site, gated_executor, stream):
    site.router.pipeline.own.executor = gated_executor
    _, writer = await site.open_socket(site.body("x" * 10_000, stream=stream))
    await eventually(lambda: gated_executor._work_queue.qsize())
    writer.close()
    await eventually(site.is_idle, 1)
    assert not site.sent


async def test_a_client_is_seen_to_leave_after_a_body_so_large_that_reading_was_paused(site, gated_executor):
    site.router.pipeline.own.executor = gated_executor
    _, writer = await site.open_socket(site.body("x" * 100_000))
    await eventually(lambda: gated_executor._work_queue.qsize())
    writer.close()
    await eventually(site.is_idle, 1)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_streams_sent_for_at_once_on_one_connection_come_whole_and_in_turn(serve, version):
    site = await serve({"echo_delay_ms": 2})
    texts = ["first reply", "second reply"][: 1 + (version == "1.1")]
    reader, writer = await asyncio.open_connection("127.0.0.1", site.server.port)
    for text in texts:
        body = json.dumps(site.body(text, stream=True))
        head = f"POST /v1/chat/completions HTTP/{version}\r\nhost: x\r\ncontent-length: {len(body)}\r\n"
        writer.write((head + "connection: close\r\n" * (text == texts[-1]) + "\r\n" + body).encode())
    replies = (await reader.read()).split(b"HTTP/1.1 200")[1:]
    writer.close()
    for text, reply in zip(texts, replies, strict=True):
        response = http.client.HTTPResponse(Mock(makefile=lambda _, r=reply: io.BytesIO(b"HTTP/1.1 200" + r)))
        response.begin()
        *events, done, _ = response.read().split(b"\n\n")
        deltas = [json.loads(event.removeprefix(b"data: "))["choices"][0]["delta"] for event in events]
        assert ("".join(delta.get("content", "") for delta in deltas), done) == (text, b"data: [DONE]")


async def test_a_fault_in_writing_one_stream_ends_it_with_an_error_and_spares_the_other(serve, monkeypatch):
    site, chunk = await serve({"echo_delay_ms": 2}), ChoicesWriter.write
    monkeypatch.setattr(ChoicesWriter, "write", lambda *args: 1 / 0 if "!" in args[1].text else chunk(*args))
    broken, whole = await asyncio.gather(
        site.chunks("x" * 20 + "!" + "x" * 200), site.text_both_ways("y" * 60), return_exceptions=True
    )
    assert "The router failed" in str(broken) and whole[0] == "y" * 60


async def test_a_client_that_leaves_halfway_through_its_body_is_no_error(site, caplog):
    _, writer = await asyncio.open_connection("127.0.0.1", site.server.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{")
    await eventually(lambda: passing_tasks(uvicorn))
    with pytest.raises(AssertionError, match="leaked tasks"):
        site.is_idle()
    writer.close()
    await eventually(site.is_idle, 1)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_streams_and_health_carry_on_while_a_huge_prompt_waits_for_its_tokenizer(site, gated_executor):
    site.router.pipeline.own.executor = gated_executor
    huge = asyncio.create_task(site.post(site.body("word " * 400_000)))
    await eventually(lambda: gated_executor._work_queue.qsize())
    replies = await asyncio.gather(*(site.text_both_ways(str(number)) for number in range(10)))
    assert [text for text, *_ in replies] == list("0123456789")
    assert (await site.http.get("/health")).status == 200 and not huge.done()
    gated_executor.gate.set()
    assert (await huge)[1]["error"]["code"] == "context_length_exceeded"


async def test_stopping_lets_a_short_stream_finish_and_tells_a_long_one_why_it_ends(serve):
    site = await serve({"echo_delay_ms": 2})
    endless = await site.chat(stream=True, extra_body={"ignore_eos": True})
    short = await site.chat("x" * 60, stream=True)
    site.router.status.draining = True
    assert (await (await site.http.get("/health")).json())["status"] == "shutting_down"
    await site.server.stop(grace_s=1)
    assert "".join([chunk.choices[0].delta.content or "" async for chunk in short]) == "x" * 60
    with pytest.raises(openai.APIError, match="shutting down"):
        async for _ in endless:
            pass
    with pytest.raises(openai.APIConnectionError):
        await site.chat()


def test_a_port_in_use_is_reported_before_anything_starts():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(UserError, match=r"in use.*--http-port"),
    ):
        HttpServer(HttpSettings(http_port=taken.getsockname()[1]))


async def test_the_official_client_works_over_tls(serve, tmp_path):
    certificate, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    make = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        ["openssl", *make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    with pytest.raises(UserError, match="--tls-key-path"):
        HttpServer(HttpSettings(tls_cert_path=certificate, tls_key_path=certificate))
    with pytest.raises(UserError, match="both"):
        HttpSettings(tls_cert_path=certificate)

    site = await serve(tls_cert_path=certificate, tls_key_path=key)
    assert site.server.url.startswith("https://")
    async with openai.DefaultAsyncHttpxClient(
        verify=ssl.create_default_context(cafile=certificate)
    ) as trusting:
        site.client = site.client.with_options(http_client=trusting)
        assert await site.text_both_ways("secret") == ("secret", "stop", 7)


async def test_a_cleanup_that_raises_for_one_choice_spares_none(serve, monkeypatch):
    site = await serve({"echo_delay_ms": 2})
    end = site.router.dispatch.end

    def end_then_raise(*args, **kwargs):
        end(*args, **kwargs)
        raise RuntimeError("cleanup")

    stream = await site.chat(stream=True, n=3, extra_body={"ignore_eos": True})
    monkeypatch.setattr(site.router.dispatch, "end", end_then_raise)
    await stream.close()
    await eventually(site.is_idle, 1)
    assert [trace.outcome for trace in site.fleet.traces] == ["cancelled"] * 3


async def test_a_body_that_never_ends_gets_a_408(site, monkeypatch):
    monkeypatch.setattr("kvroute_router.api.body.BODY_GRACE_S", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", site.server.port)
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 100\r\n\r\n{")
    assert b" 408 " in await asyncio.wait_for(reader.readline(), 15)
    writer.close()


async def test_a_client_that_does_not_read_holds_little_and_delays_nobody(serve):
    site = await serve({"engine": "mock", "model": "builtin", "speedup_ratio": 0, "echo_delay_ms": 10})
    site.server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    # With log probabilities, the whole reply is about 2 MB.
    body = site.body(model="builtin", stream=True, max_tokens=15_000, logprobs=True, top_logprobs=1)
    reader, writer = await site.open_socket(body)
    await reader.readline()
    writer.transport.pause_reading()
    assert (await site.chat(model="builtin", max_tokens=50)).usage.completion_tokens == 50
    await eventually(lambda: len(site.fleet.traces) == 2, 60)
    held = max(
        each.transport.get_write_buffer_size() for each in site.server._server.server_state.connections
    )
    assert 0 < held < 256 * 1024
    # It catches up in pieces too.
    writer.transport.resume_reading()
    sizes = []
    while not (line := await asyncio.wait_for(reader.readline(), 60)).startswith(b"data: [DONE]"):
        if line.startswith(b"data: ") and (logprobs := json.loads(line[6:])["choices"][0].get("logprobs")):
            sizes.append(len(logprobs["content"]))
    assert sum(sizes) == 15_000 and max(sizes) == MAX_DELTA_TOKENS
    writer.close()


async def test_uvicorn_leaves_the_signals_alone_and_keeps_its_date_header_current(serve):
    before = signal.getsignal(signal.SIGTERM)
    site = await serve(None)
    assert signal.getsignal(signal.SIGTERM) is before

    async def date():
        async with site.http.get("/live") as reply:
            return reply.headers["date"]

    async def has_moved():
        return await date() != first

    first = await date()
    await eventually(has_moved)
