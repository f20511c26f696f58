"""Failures that no status shows, and what a stream that has begun is owed."""

import asyncio
import errno
import json

import pytest

from tests.router.pipeline.forward.test_relay import answer, favouring, stream
from tests.support import assembled
from tests.support.stand_in_writer import Writer, is_whole
from tests.support.waiting import eventually

ERROR = b'data: {"error": {"message": "out of memory", "code": 500}}\n\ndata: [DONE]\n\n'
COMMENT = b": keep-alive\n\n"


async def writers(site, count=2):
    engines = await site.serve(count)
    for engine in engines:
        engine.script = Writer("vllm", engine.prompts.tokens_of, token_s=0.002, num_words=40)
    return engines


async def begun(site, api="chat"):
    """A reply under way, and its engine."""
    reply = asyncio.create_task(assembled.APIS[api](site, "Hello.###", 1000, model="m", temperature=0))
    trace = await eventually(
        lambda: next((each for each in site.router.monitor.running if each.output_tokens), None)
    )
    return reply, next(each for each in site.engines if site.id_of(each) == trace.worker_id)


@pytest.mark.parametrize(
    "pieces",
    [
        [ERROR],
        [COMMENT, ERROR],
        [COMMENT],
        [b'data: {"choices": [{"text": "", "finish_reason": "abort"}]}\n\n'],
    ],
    ids=["error", "error after a comment", "only a comment", "abort"],
)
async def test_a_failure_inside_a_200_moves_the_request_and_counts_against_the_engine(site, pieces):
    failing, _ = await site.serve(2)
    failing.script = stream(*pieces)
    reply = await site.post("/v1/completions", await favouring(site, failing))
    assert (reply.body.count(b" ok"), b"error" in reply.body, b"abort" in reply.body) == (3, False, False)
    assert reply.body.startswith(COMMENT) == (COMMENT in pieces)
    assert site.traces[-1].migrations == [(site.id_of(failing), "engine", 0)]
    assert site.router.membership.members[site.id_of(failing)]._failures == 1


@pytest.mark.parametrize(("code", "tries", "counted"), [(500, 2, "error"), (400, 1, "rejected")])
async def test_if_no_engine_does_better_the_client_gets_the_error_and_it_is_counted(
    site, code, tries, counted
):
    engines = await site.serve(2)
    for engine in engines:
        engine.script = stream(ERROR.replace(b"500", b"%d" % code))
    reply = await site.post("/v1/completions", {"prompt": "x", "stream": True})
    assert (reply.status, json.loads(reply.body)["error"]["message"]) == (code, "out of memory")
    assert (sum(len(each.requests) for each in engines), site.traces[-1].outcome) == (tries, "error")
    async with site.http.get("/metrics") as page:
        assert f'status="{counted}"}} 1.0' in await page.text()


@pytest.mark.parametrize("api", assembled.APIS)
async def test_the_streams_of_an_engine_that_is_being_stopped_move_when_it_ends_them(site, api):
    await writers(site)
    reply, engine = await begun(site, api)
    engine.script.aborts = True
    assert is_whole((await reply).text, 40)
    async with site.http.get(f"/admin/requests/{site.traces[-1].request.request_id}") as page:
        [way] = (await page.json())["continuations"]
    async with site.http.get("/metrics") as page:
        assert f'kvroute_router_continued_streams_total{{model="m",way="{way}"}} 1.0' in await page.text()


async def test_the_streams_of_a_hung_engine_move_though_it_says_that_it_is_well(make_site):
    site = await make_site(stall_timeout=1)
    await writers(site)
    reply, engine = await begun(site)
    engine.script.stepping.clear()
    assert is_whole((await reply).text, 40)
    assert [(worker, kind) for worker, kind, _ in site.traces[-1].migrations] == [
        (site.id_of(engine), "gone")
    ]
    member = site.router.membership.members[site.id_of(engine)]
    await eventually(lambda: member.stalled)
    engine.script.stepping.set()
    await eventually(lambda: not member.stalled)


async def test_a_begun_stream_waits_for_a_place_and_goes_before_new_requests(site):
    engines = await writers(site)
    reply, first = await begun(site)
    [other] = [each for each in engines if each is not first]
    writer, other.script = other.script, answer(429)
    await first.stop()
    await eventually(lambda: len(other.requests) > 3)
    new = asyncio.create_task(site.post("/v1/completions", {"prompt": "new###", "stream": True}))
    count = len(other.requests)
    await eventually(lambda: len(other.requests) > count + 1)
    other.script = writer
    assert is_whole((await reply).text, 40) and (await new).status == 200
    assert [b"new###" in each.raw for each in other.requests].index(True) == len(other.requests) - 1


async def test_a_shortage_of_sockets_is_waited_out_and_is_no_engines_fault(site, monkeypatch):
    await site.serve(2)
    connector, tries = site.router.pipeline.outside.client.session.connector, []
    await eventually(lambda: not connector._acquired)
    connect = connector.connect

    async def connect_later(*args, **kwargs):
        tries.append(args)
        if len(tries) < 6:
            raise OSError(errno.EMFILE, "Too many open files")
        return await connect(*args, **kwargs)

    monkeypatch.setattr(connector, "connect", connect_later)
    await site.complete("x")
    assert (site.traces[-1].migrations, len(tries) >= 6) == ([], True)
    assert not any(member._failures for member in site.router.membership.members.values())
