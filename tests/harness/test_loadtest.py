"""Against kvroute itself, and against a server that a test scripts to behave as others do."""

import asyncio
import itertools
import json
import operator
import random
import re
import signal
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvroute_harness.loadtest.driver import LoadTest, schedule_s
from kvroute_harness.loadtest.endpoint import api_root, open_endpoint
from kvroute_harness.loadtest.prompts import prompt_json
from kvroute_harness.loadtest.settings import EndpointSettings, LoadSettings
from kvroute_harness.loadtest.stream import ReplyError, ReplyReader
from kvroute_harness.measures import RequestResult, Slo
from kvroute_harness.report.conclusion import conclude
from kvroute_harness.report.saved import SavedRun, read_runs
from kvroute_harness.sources import load_workload
from kvroute_harness.workload import TraceRequest
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.errors import UserError
from kvroute_router.api.uvicorn_server import HttpServer
from tests.support.nats_server import free_port
from tests.support.processes import Deployment
from tests.support.waiting import eventually

SMALL = "chat:requests=12,rate=1000,prefix=64,turns=3,input=40,output=3,pause=0.001,spread=0,block=16"
TOKEN = b'data: {"choices":[{"text":"a"}]}\n\n'
DONE = b"data: [DONE]\n\n"


async def drive(url, workload=SMALL, load=None, **settings):
    async with open_endpoint(EndpointSettings(url=url, **settings)) as endpoint:
        test = LoadTest(endpoint, load_workload(workload), load or LoadSettings())
        await test.run()
    return test.outcome("run", Slo())


class Scripted:
    """`reply` answers all but the load test's probes, which ask for one token."""

    def __init__(self):
        self.models, self.bodies, self.refuse = ["m"], [], lambda request, body: None
        self.open = self.most_open = 0

    async def reply(self, body):
        return TOKEN * body["max_tokens"] + DONE

    async def handle(self, request):
        body = await request.json() if request.method == "POST" else {}
        if (refusal := self.refuse(request, body)) is not None:
            return refusal
        if not body:
            return web.json_response({"data": [{"id": name} for name in self.models]})
        if 1 in (body.get("max_tokens"), body.get("max_completion_tokens")):
            return web.Response(body=TOKEN + DONE)
        self.bodies.append(body)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            reply = await self.reply(body)
        finally:
            self.open -= 1
        return web.Response(body=reply) if isinstance(reply, bytes) else reply


@pytest.fixture
async def server():
    scripted, app = Scripted(), web.Application()
    app.router.add_route("*", "/v1/{path:.*}", scripted.handle)
    async with Server(app) as running:
        scripted.url = str(running.make_url(""))
        yield scripted


@pytest.mark.parametrize("form", ["auto", "text", "chat"])
async def test_kvroute_reaches_the_ceiling_when_nothing_is_evicted(fleet, form):
    router = await fleet.add_router(http_port=0)
    (worker,) = await fleet.add_mock_workers(1, speedup=0)
    http = HttpServer(router.settings.http)
    await http.start(router.app)
    try:
        runs = [await drive(http.url, load=LoadSettings(concurrency=1), prompts=form) for _ in range(2)]
    finally:
        await http.stop()
    # The second run's tokens are new, so it gains nothing from the first.
    for run in runs:
        summary = run.summary
        assert (summary.errors, summary.requests_by_worker) == ({}, {str(worker.id): 12})
        assert {result.output_tokens for result in run.results} == {3}
        if form == "auto":
            assert summary.hit_rate == summary.hit_rate_ceiling > 0.4
        else:
            assert summary.hit_rate == pytest.approx(summary.hit_rate_ceiling, abs=0.06)
            assert re.search(r"prompts were 4\.0\d times as long", str(summary.warnings))


@pytest.mark.parametrize("as_ids", [True, False])
def test_prompts_share_exactly_the_blocks_that_their_ids_share(as_ids):
    def common(one, other):
        return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))

    rng = random.Random(0)
    requests = [
        TraceRequest(
            timestamp_ms=0, input_length=70, output_length=1, hash_ids=tuple(rng.choices((0, 1), k=4))
        )
        for _ in range(30)
    ]
    prompts = [
        json.loads(prompt_json(r, 16, seed=1, number=n, as_ids=as_ids)) for n, r in enumerate(requests)
    ]
    prompts = prompts if as_ids else [prompt.split() for prompt in prompts]
    assert {len(prompt) for prompt in prompts} == {70}
    for (one, its), (other, others) in itertools.combinations(zip(requests, prompts, strict=True), 2):
        shared = 16 * common(one.hash_ids, other.hash_ids)
        assert shared <= common(its, others) < shared + 3


@pytest.mark.parametrize(
    ("refused", "fields"),
    [
        (lambda body: isinstance(body.get("prompt"), list), {"prompt", "ignore_eos", "stream_options"}),
        (lambda body: "prompt" in body, {"messages", "ignore_eos", "stream_options"}),
        (lambda body: "ignore_eos" in body, {"prompt", "stream_options"}),
        (lambda body: "stream_options" in body, {"prompt"}),
    ],
)
async def test_what_a_server_refuses_is_left_out(server, refused, fields):
    server.refuse = lambda request, body: web.Response(status=400) if refused(body) else None
    summary = (await drive(server.url)).summary
    assert server.bodies[0].keys() == {"model", "stream", "max_tokens", *fields}
    assert (summary.requests, summary.errors, summary.hit_rate) == (12, {}, None)
    assert "--enable-prompt-tokens-details" in summary.warnings[-1]


async def test_the_key_is_sent_and_never_shown(server):
    def refuse(request, body):
        if (given := request.headers.get("authorization")) != "Bearer right":
            return web.json_response({"error": {"message": f"{given} is wrong"}}, status=401)
        return None

    server.refuse = refuse
    assert not (await drive(server.url, api_key="right")).summary.errors
    with pytest.raises(UserError, match=r"401: Bearer \.\.\. is wrong.*--api-key"):
        await drive(server.url, api_key="secret")


async def test_a_server_that_cannot_be_tested_is_reported_before_any_load(server):
    with pytest.raises(UserError, match=r"connection.*Check the URL"):
        await drive(f"127.0.0.1:{free_port()}")
    for server.models, message in [([], "no model yet"), (["a", "b"], "--model: 'a', 'b'")]:
        with pytest.raises(UserError, match=message):
            await drive(server.url)
    server.refuse = lambda request, body: web.json_response({"message": "No such model."}, status=404)
    with pytest.raises(UserError, match="404: No such model"):
        await drive(server.url, model="c")
    assert not server.bodies


async def test_every_kind_of_failure_is_counted_and_is_not_in_slo(server):
    async def reply(body):
        number = len(server.bodies)
        if number == 1:
            await asyncio.Event().wait()
        return {
            2: web.json_response({"error": {"code": "queue_full", "message": "Try later."}}, status=503),
            3: web.Response(status=502, text="<h1>Bad gateway</h1>"),
            4: web.Response(status=307, headers={"location": "/v1/elsewhere"}),
            5: TOKEN,
            6: TOKEN + b'data: {"error": {"code": "worker_lost"}}\n\n' + DONE,
            7: b"data: {\n\n",
            8: b'{"choices": []}',
            9: b'data: {"choices": [{"text": "", "finish_reason": "abort"}]}\n\n' + DONE,
        }.get(number, TOKEN * 3 + DONE)

    server.reply = reply
    summary = (await drive(server.url, timeout=1)).summary
    kinds = ["timeout", "503 queue_full", "502", "307", "cut_short", "stream worker_lost", "bad_stream"]
    assert summary.errors == dict.fromkeys([*kinds, "no_tokens", "stream abort"], 1)
    assert summary.in_slo <= 3 / 12
    assert "1 request failed with 503 queue_full. The first: Try later." in summary.warnings


def test_a_stream_reads_the_same_wherever_it_is_cut():
    events = [
        {"choices": [{"delta": {"role": "assistant", "content": ""}}]},
        {"choices": [{"delta": {"reasoning_content": "é\u2028"}}], "usage": None},
        {"choices": [{"delta": {"content": "b"}, "finish_reason": "length"}]},
        {
            "usage": {
                "prompt_tokens": 9,
                "completion_tokens": 5,
                "prompt_tokens_details": {"cached_tokens": 4},
            }
        },
    ]
    parts = [f": ping\r\ndata:{json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode() for event in events]
    for cut in range(max(map(len, parts))):
        result = RequestResult(arrived_at_s=0, input_tokens=1)
        reader = ReplyReader(CHAT, result)
        for now_s, part in enumerate(parts):
            reader.feed(part[:cut], now_s)
            reader.feed(part[cut:], now_s)
        reader.finish(9)
        assert (result.first_token_at_s, result.ended_at_s) == (1, 2)
        assert (result.input_tokens, result.output_tokens, result.cached_tokens) == (9, 5, 4)


async def test_a_server_that_leaves_out_a_count_of_zero_is_not_flattered(server):
    async def reply(body):
        details = {"cached_tokens": 60} if len(server.bodies) % 2 else None
        usage = {"prompt_tokens": 100, "prompt_tokens_details": details}
        return TOKEN + f"data: {json.dumps({'usage': usage})}\n\n".encode() + DONE

    server.reply = reply
    summary = (await drive(server.url)).summary
    assert summary.hit_rate == 0.3
    assert "Replies were 0.33 times as long as asked" in str(summary.warnings)


@pytest.mark.parametrize(
    ("load", "most_open", "errors"),
    [
        (LoadSettings(), 12, {}),
        (LoadSettings(concurrency=3), 3, {}),
        (LoadSettings(speedup=1e6, max_in_flight=5), 5, {"max_in_flight": 7}),
    ],
    ids=["open loop", "closed loop", "open loop at its limit"],
)
async def test_only_a_closed_loop_waits_for_replies(server, load, most_open, errors):
    async def reply(body):
        await eventually(lambda: server.most_open >= most_open)
        await asyncio.sleep(0.05)
        return TOKEN + DONE

    server.reply = reply
    summary = (await drive(server.url, load=load)).summary
    assert (server.most_open, summary.requests, summary.errors) == (most_open, 12, errors)


def test_the_schedule_follows_the_timestamps_or_the_rate_within_its_limits():
    requests = load_workload("chat:requests=2000,turns=2000,pause=1,spread=0,block=65536").requests
    assert schedule_s(requests, LoadSettings(max_requests=3)) == [0, 1, 2]
    assert schedule_s(requests, LoadSettings(speedup=4, duration=1)) == [0, 0.25, 0.5, 0.75]
    assert schedule_s(requests, LoadSettings(rate=100))[-1] == pytest.approx(20, rel=0.1)
    with pytest.raises(ValueError, match="Give one of them"):
        LoadSettings(rate=1, concurrency=1)


async def test_a_closed_loop_keeps_to_its_limits(server):
    assert (await drive(server.url, load=LoadSettings(concurrency=2, max_requests=5))).summary.requests == 5
    server.reply = lambda body: asyncio.sleep(0.5, TOKEN + DONE)
    assert (await drive(server.url, load=LoadSettings(concurrency=2, duration=0.45))).summary.requests == 2


async def test_an_agent_waits_for_its_reply_and_then_for_its_pause(server):
    server.reply = lambda body: asyncio.sleep(0.02, TOKEN + DONE)
    load = LoadSettings(agents=1, speedup=2)
    results = (await drive(server.url, "chat:requests=4,pause=0.1,spread=0", load)).results
    assert (len(results), server.most_open) == (4, 1)
    assert all(after.arrived_at_s >= one.ended_at_s + 0.05 for one, after in itertools.pairwise(results))
    first, second = (body["prompt"] for body in server.bodies[:2])
    assert second[:1280] == first[:1280]
    assert (await drive(server.url, load=LoadSettings(agents=2, max_requests=5))).summary.requests == 5


async def test_agents_reuse_their_sessions_and_one_that_starves_shows_in_the_longest_wait(server):
    async def reply(body):
        await asyncio.sleep(3600 if len(server.bodies) == 1 else 0.002)
        return TOKEN * 3 + DONE

    server.reply = reply
    one_session = SMALL.replace("requests=12", "requests=2")
    run = await drive(server.url, one_session, LoadSettings(agents=2, warm_up=0.25, duration=1))
    assert 2 < run.summary.requests < len(server.bodies) - 1
    assert min(result.ended_at_s for result in run.results) >= 0.25
    assert run.summary.duration_s == pytest.approx(0.75, abs=0.01)
    assert run.summary.ttft_max_ms > 900 > run.summary.ttft_p99_ms
    assert not run.summary.errors


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"agents": 1, "rate": 1}, "Give one of them"),
        ({"warm_up": 1}, "Give --agents"),
        ({"agents": 1, "warm_up": 2, "duration": 2}, "above --warm-up"),
        ({"agents": 5000}, "--agents is above --max-in-flight"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        LoadSettings(**flags)


@pytest.mark.parametrize(
    ("event", "label"),
    [
        ({"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}, "stream"),
        ({"type": "error", "code": "server_error", "message": "Busy."}, "stream server_error"),
        ({"type": "response.failed", "response": {"error": {"code": "a", "message": "Busy."}}}, "stream a"),
    ],
)
def test_a_failed_message_or_response_is_an_error(event, label):
    api = MESSAGES if "error" in event else RESPONSES
    reader = ReplyReader(api, RequestResult(arrived_at_s=0, input_tokens=1))
    with pytest.raises(ReplyError, match=r"^Busy\.$") as raised:
        reader.feed(f"data: {json.dumps(event)}\n\n".encode(), 0)
    assert raised.value.label == label


async def test_a_late_client_counts_its_delay_as_latency_and_says_so(server):
    async def reply(body):
        if len(server.bodies) == 1:
            time.sleep(0.5)
        return TOKEN + DONE

    server.reply = reply
    run = await drive(server.url, "chat:requests=4,pause=0.1,spread=0")
    assert [result.arrived_at_s for result in run.results] == pytest.approx([0, 0.1, 0.2, 0.3])
    assert run.results[-1].ttft_ms >= 200
    assert "The client was a bottleneck" in run.summary.warnings[0]


def test_a_url_may_be_given_as_people_copy_it():
    for url in ["host:1", "http://host:1/", "http://host:1/v1/", "http://host:1/v1/chat/completions"]:
        assert api_root(url) == "http://host:1/v1"
    assert api_root("https://host/team/v1beta/openai") == "https://host/team/v1beta/openai"
    for url in ["", "nats://host", "http://host:port", "http://user:key@host", "http://[", "host?key=1"]:
        with pytest.raises(UserError, match="URL must look like"):
            api_root(url)


async def test_the_command_reports_what_it_measured_even_when_interrupted(server, tmp_path):
    async def reply(body):
        if len(server.bodies) > 4:
            await asyncio.Event().wait()
        return TOKEN * 3 + DONE

    server.reply = reply
    with Deployment(tmp_path) as processes:
        flags = [
            "--workload",
            SMALL,
            "--concurrency",
            1,
            "--json",
            "--name",
            "mine",
            "--save",
            tmp_path / "runs",
        ]
        process = processes.run("loadtest", server.url, *flags)
        await process.says("Sending up to 12 prompts as ids")
        await eventually(lambda: len(server.bodies) == 5)
        process.signal(signal.SIGINT)
        assert await process.exit_status() == 130
    (line,) = [json.loads(line) for line in process.log.splitlines() if line.startswith("{")]
    assert (line["policy"], line["requests"], line["errors"]) == ("mine", 4, {})
    assert "1 open requests are left out" in str(line["warnings"])
    assert (
        conclude(read_runs(str(tmp_path / "runs")) * 2) == "No winner is named, because mine was interrupted."
    )


def conclusion_on(first, second):
    first.summary.policy, second.summary.policy = "a", "b"
    return conclude([SavedRun(run, SMALL, Slo()) for run in (first, second)])


async def test_a_run_that_fails_a_third_of_its_requests_does_not_win(server):
    async def reply(body):
        return TOKEN * 3 + DONE if len(server.bodies) % 3 else web.Response(status=503)

    clean = await drive(server.url, load=LoadSettings(concurrency=1))
    server.reply = reply
    failing = await drive(server.url, load=LoadSettings(concurrency=1))
    failing.summary.requests_per_s = 2 * clean.summary.requests_per_s
    assert conclusion_on(clean, failing).startswith("b failed 4 of 12 requests (33%). No winner is named")


@pytest.mark.parametrize(
    ("load", "difference"),
    [
        (LoadSettings(agents=2, max_requests=6), "--max-requests (none for a, 6 for b)."),
        (LoadSettings(agents=2, speedup=3), "--speedup (1 for a, 3 for b)."),
        (
            LoadSettings(concurrency=2),
            "--agents (2 for a, none for b) and --concurrency (none for a, 2 for b).",
        ),
        (LoadSettings(agents=2, speedup=1, max_requests=12), None),
    ],
)
async def test_runs_are_ranked_only_if_they_were_sent_alike(server, load, difference):
    runs = [await drive(server.url, load=each) for each in (LoadSettings(agents=2), load)]
    conclusion = conclusion_on(*runs)
    assert conclusion.startswith("No winner is named") == bool(difference)
    assert conclusion.endswith(difference or ".")


async def test_a_server_that_cuts_replies_short_did_other_work(server):
    async def reply(body):
        return TOKEN + DONE

    whole = await drive(server.url)
    server.reply = reply
    assert "the length of replies (none for a, -70% for b)" in conclusion_on(whole, await drive(server.url))
