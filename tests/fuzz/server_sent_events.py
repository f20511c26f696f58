"""An outside engine's stream: cut into events, passed on, continued elsewhere, and read by the load test."""

import random
from contextlib import suppress
from types import SimpleNamespace

import msgspec

from kvroute_harness.loadtest.stream import ReplyError, ReplyReader
from kvroute_harness.measures import RequestResult
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.events import error_in_reply
from kvroute_protocols.errors import RequestError
from kvroute_router.pipeline.engine_client.client import Call
from kvroute_router.pipeline.request.relay import deltas_in
from tests.support.cut_stream import CutStream
from tests.support.stand_in_writer import PROMPT_END, Writer, byte_tokens
from tests.support.virtual_time import run_virtual

_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")


def run(mutator):
    run_virtual(_forward(mutator))


async def _forward(mutator):
    rng = mutator.rng
    path, engine = rng.choice(_PATHS), rng.choice(("vllm", "sglang"))
    body = _body(path, rng.choice(("Hi", "Hi", "THINK", "CALL")), temperature=rng.choice((0, 1)))
    cut_stream = CutStream(engine, path, body)
    stream = cut_stream.stream
    # Each engine breaks off, but for the last.
    for share in (rng.random(), rng.random(), 1):
        if isinstance(plan := cut_stream.begin(rng), str):
            break
        events = await _events(engine, plan.api.path, plan.body.encode(plan.edits), rng)
        data = _damage(events[: round(share * len(events))], mutator)
        call = _call(mutator.cut(data))
        while not call.ended and stream.failure is None:
            stream.feed(await call.read(), call.ended)
        await _read_as_clients_do(plan.api, data, mutator)
        if stream.is_whole or not stream.has_output:
            break


def _body(path, text, **fields):
    given = {
        "/v1/completions": {"prompt": text + PROMPT_END},
        "/v1/responses": {"input": text, "store": False},
    }
    fields |= given.get(path, {"messages": [{"role": "user", "content": text}]})
    return fields | {
        "model": "m",
        "max_tokens": 99,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def _events(engine, path, body, rng):
    writer, events = Writer(engine, byte_tokens, num_words=2, rng=random.Random(rng.random())), []
    # The stand-in does not check its requests, and a continuation may hold a damaged event's text.
    with suppress(ValueError, LookupError, TypeError):
        async for event in writer.stream(path, msgspec.json.decode(body)):
            events.append(event)
    return events


def _damage(events, mutator):
    for _ in range(mutator.rng.choice((0, 1, 1, 2)) if events else 0):
        at = mutator.rng.randrange(len(events))
        name, _, data = events[at].partition(b"data: ")
        try:
            events[at] = b"%bdata: %b\n\n" % (name, mutator.damage(data.strip(), msgspec.json))
        except (ValueError, RecursionError):
            events[at] = mutator.damage(events[at])
    return mutator.sometimes(0.2, b"".join(events))


def _call(pieces):
    """A reply that arrives in these pieces."""

    async def readany():
        return pieces.pop(0) if pieces else b""

    call = Call(None, SimpleNamespace(card=SimpleNamespace(engine_url="")))
    call.status, call.is_event_stream = 200, True
    call._response = SimpleNamespace(content=SimpleNamespace(readany=readany, at_eof=lambda: not pieces))
    return call


async def _read_as_clients_do(api, data, mutator):
    with suppress(RequestError):
        async for delta in deltas_in(CHAT, _call(mutator.cut(data))):
            assert isinstance(delta.text, str) and isinstance(delta.finish, str | None)
    error_in_reply(500, data.removeprefix(b"data: ").partition(b"\n")[0])
    with suppress(ReplyError):
        reader = ReplyReader(api, RequestResult(arrived_at_s=0.0, input_tokens=1))
        for piece in mutator.cut(data):
            reader.feed(piece, 1.0)
        reader.finish(2.0)
