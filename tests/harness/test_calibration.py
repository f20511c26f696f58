"""Recordings come from the real router and workers, on virtual time."""

import asyncio
import json
import random

import pytest
from msgspec.structs import replace

from kvroute.cli import main
from kvroute_harness.calibration.calibrate import calibrate
from kvroute_harness.loadtest.prompts import prompt_json
from kvroute_harness.sources import load_workload
from kvroute_protocols.errors import UserError
from kvroute_router.observe.recorder import Recorder
from kvroute_worker.engines.mock import MockEngine
from kvroute_worker.engines.timing import PROFILES, MockTiming, load_timing
from tests.support.fleet import Fleet
from tests.support.virtual_time import run_virtual

POOL_TOKENS = 65_536
WORKLOAD = "chat:requests=150,prefix=256,context=1500,turns=3,output=16,pause=2,spread=0.7"
CPU = MockTiming(
    prefill_base_ms=5,
    prefill_linear_ms=0.3,
    prefill_quadratic_ms=0,
    decode_base_ms=40,
    decode_linear_ms=200,
    decode_quadratic_ms=0,
)


def record(path, timing, rate, step_tokens=8192, workload=WORKLOAD, pool_tokens=POOL_TOKENS):
    async def serve():
        requests = load_workload(f"{workload},rate={rate}").requests
        async with Fleet() as fleet:
            fleet.excuse_predictions("blocks are evicted")
            router = await fleet.add_router(policy="dynamo")
            await fleet.add_mock_workers(
                2,
                engine=lambda **options: MockEngine(**options | {"timing": timing}),
                block_size=64,
                num_blocks=pool_tokens // 64,
                max_num_batched_tokens=step_tokens,
            )
            recorder = Recorder(str(path), block_size=64, max_bytes=2**24, now_s=0.0)
            router.monitor.listeners.append(recorder)

            async def send(number, request):
                await asyncio.sleep(request.timestamp_ms / 1000)
                prompt = json.loads(prompt_json(request, 64, seed=0, number=number, as_ids=True))
                await fleet.ask(prompt, request.output_length)

            await asyncio.gather(*(send(*numbered) for numbered in enumerate(requests)))
            recorder.close()

    run_virtual(serve())
    return [json.loads(line) for line in path.read_text().splitlines()]


def calibrate_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return calibrate(str(path))


def unstreamed(lines, share):
    rng = random.Random(0)
    return [line | {"first_token_ms": None} if rng.random() < share else line for line in lines]


def assert_same_speed(fitted, true, largest_prefill, pool_tokens=POOL_TOKENS, rel=0.1):
    for prefill_tokens, requests in [(300, 1), (largest_prefill, 1), (0, 1), (0, 3)]:
        context, pairs = 2000 * requests, prefill_tokens * (2000 + prefill_tokens / 2)
        step = (prefill_tokens, context / pool_tokens, requests, context, pairs)
        assert fitted.compute_s(*step) == pytest.approx(true.compute_s(*step), rel=rel), (step, fitted)


@pytest.mark.parametrize(
    ("timing", "rate", "step_tokens"),
    [(MockTiming(speedup_ratio=3), 5, 8192), (MockTiming(speedup_ratio=0.3), 10, 8192), (CPU, 4, 512)],
    ids=["quick and idle", "slow and busy", "another shape, in chunks"],
)
def test_the_fit_finds_the_workers_speed_whatever_share_is_streamed(tmp_path, timing, rate, step_tokens):
    lines = record(tmp_path / "a", timing, rate, step_tokens)
    for share, rel in [(1, 0.2), (0.5, 0.15), (0, 0.1)]:
        found = calibrate_lines(tmp_path / "b", unstreamed(lines, share))
        assert (found.requests, found.problems) == (150, [])
        assert ("is unsure" in found.describe()) == (share == 1)
        # Where every step is full of chunks, only first tokens tell their cost from that of decoding.
        if share < 1 or timing != CPU:
            assert_same_speed(found.timing(POOL_TOKENS), timing, min(3000, step_tokens), rel=rel)
    assert (found.workers, found.limits.pool_tokens, found.limits.step_tokens) == (
        2,
        POOL_TOKENS,
        step_tokens,
    )
    # The same context is a quarter of the share of a pool that is four times as large.
    larger = found.timing(4 * POOL_TOKENS)
    assert larger.compute_s(0, 0.02) == pytest.approx(found.fitted.compute_s(0, 0.08), rel=0.02)
    assert larger.compute_s(0, 1.0) >= larger.compute_s(0, 0.9)


def test_the_fit_finds_what_a_gpu_pays_for_context(tmp_path):
    true, agents = PROFILES["h200-llama-8b"], "agents:requests=80,prefix=0,context=12000,turns=8,output=16"
    lines = record(tmp_path / "a", true, 4, workload=agents, pool_tokens=2**19)
    fitted = calibrate_lines(tmp_path / "b", unstreamed(lines, 0.5)).fitted
    assert fitted.prefill_attention_ms == pytest.approx(true.prefill_attention_ms, rel=0.15)
    assert fitted.decode_context_ms == pytest.approx(true.decode_context_ms, rel=0.3)
    assert_same_speed(fitted, true, 8192, 2**19, rel=0.15)


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recording") / "a", CPU, 2)


def test_stalled_replies_do_not_bend_the_fit(tmp_path, lines):
    stalled = [line | {"ended_ms": line["ended_ms"] + 2000 * (n % 20 == 0)} for n, line in enumerate(lines)]
    assert_same_speed(calibrate_lines(tmp_path / "a", stalled).fitted, CPU, 3000)


def test_opaque_prompts_and_an_unknown_pool_are_used_too(tmp_path, lines):
    found = calibrate_lines(tmp_path / "a", [line | {"opaque": True, "pool_tokens": None} for line in lines])
    assert_same_speed(found.timing(POOL_TOKENS), CPU, 3000)
    assert "did not state their --pool-tokens" in found.describe()


def test_time_on_the_way_to_the_scheduler_is_told_from_a_prefills(tmp_path, lines):
    def earlier(line):
        times = {name: line[name] + 100 for name in ("first_token_ms", "ended_ms")}
        return line | times | {"timestamp": line["timestamp"] + 1000 - 100}

    found = calibrate_lines(tmp_path / "a", list(map(earlier, lines)))
    assert found.fitted.request_ms == pytest.approx(100, rel=0.3) and not found.problems
    assert_same_speed(found.fitted, CPU, 3000, rel=0.15)


def test_a_slow_spell_is_not_blamed_on_the_requests_that_piled_up_in_it(tmp_path, lines):
    slow = record(tmp_path / "slow", replace(CPU, speedup_ratio=0.5), 2)
    fitted = calibrate_lines(
        tmp_path / "a", lines + [line | {"timestamp": line["timestamp"] + 1e6} for line in slow]
    ).fitted
    assert_same_speed(fitted, replace(CPU, speedup_ratio=1 / 1.5), 3000, rel=0.15)


def slowed(line, factor):
    return line | {name: line[name] * factor for name in ("first_token_ms", "ended_ms")}


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda line, rng: slowed(line, rng.choice([1, 1, 1, 9])), "a replay gives a mean TTFT"),
        (lambda line, rng: slowed(line, rng.lognormvariate(0, 1)), "it misses the time to a first token"),
        (
            lambda line, rng: line | {"first_token_ms": 50, "ended_ms": 40 * line["output_length"] + 10},
            "no cost for a prefilled token",
        ),
        (lambda line, rng: line | {"migrations": rng.randrange(2)}, "could not be used"),
    ],
)
def test_a_poor_fit_says_so(tmp_path, lines, change, problem):
    rng = random.Random(0)
    [warning] = calibrate_lines(tmp_path / "a", [change(line, rng) for line in lines]).warnings()
    assert "poor fit" in warning and problem in warning


def test_a_saved_fit_simulates_as_the_calibration_did_and_a_poor_one_marks_its_runs(tmp_path, lines, capsys):
    recording, saved = tmp_path / "a", tmp_path / "timing.json"
    fitted = calibrate_lines(
        recording, [line | {"migrations": n % 3 // 2} for n, line in enumerate(lines)]
    ).fitted
    simulate = f"simulate chat:requests=10 --json --workers 2 --pool-tokens {POOL_TOKENS}".split()
    for _ in range(2):
        assert main([*simulate, f"--calibrate-from={recording}", f"--save-timing={saved}"]) == 0
    assert main([*simulate, f"--timing={saved}"]) == 0
    output = capsys.readouterr()
    _, calibrated, loaded = map(json.loads, output.out.splitlines())
    assert load_timing(str(saved)) == fitted and loaded["ttft_mean_ms"] == calibrated["ttft_mean_ms"]
    assert f"Warning: {calibrated['warnings'][0]}" in output.err and "poor fit" in output.err
    assert main([*simulate, f"--calibrate-from={recording}", f"--save-timing={recording}"]) != 0
    assert "did not come from --save-timing" in capsys.readouterr().err


def test_a_recording_gives_back_its_sessions_and_their_pauses(tmp_path, lines):
    calibrate_lines(tmp_path / "a", lines)
    made, found = (load_workload(spec).requests for spec in (f"{WORKLOAD},rate=2", str(tmp_path / "a")))
    assert [turn.input_length for turn in found] == [turn.input_length for turn in made]
    last, ends, links = {}, sorted(lines, key=lambda line: line["timestamp"]), 0
    for number, (true, turn) in enumerate(zip(made, found, strict=True)):
        before, last[true.session] = last.get(true.session), number
        if before is None:
            assert turn.session not in {each.session for each in found[:number]}
        elif (pause_ms := true.delay_ms - ends[before]["ended_ms"]) > 0:
            assert (turn.session, turn.delay_ms) == (found[before].session, pytest.approx(pause_ms, abs=2))
            links += 1
    assert links > 40


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda line: {"output_length": 1}, "needs 10 replies"),
        (lambda line: {"first_token_ms": None, "outcome": "cancelled"}, "needs 10 replies"),
        (lambda line: {"prefill_worker": 99}, "needs 10 replies"),
        (lambda line: {"model": str(line["worker"])}, "mixes 2 models"),
        (lambda line: {"placed_ms": "soon"}, "line 1: the field `placed_ms`"),
    ],
)
def test_a_file_that_cannot_be_fitted_says_why(tmp_path, lines, change, message):
    with pytest.raises(UserError, match=message):
        calibrate_lines(tmp_path / "a", [line | change(line) for line in lines])
    with pytest.raises(UserError, match="has no timings"):
        calibrate_lines(tmp_path / "a", [{"timestamp": 0, "worker": "a"}])
