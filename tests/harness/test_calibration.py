"""Recordings come from the real router and workers, on virtual time."""

import asyncio
import json

import pytest

from kvroute_harness.calibration import calibrate
from kvroute_harness.loadtest.prompts import prompt_json
from kvroute_harness.sources import load_workload
from kvroute_protocols.errors import UserError
from kvroute_router.observe.recorder import Recorder
from kvroute_worker.engines.mock import MockEngine
from kvroute_worker.engines.timing import MockTiming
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


def record(path, timing, rate, step_tokens=8192):
    async def serve():
        workload = load_workload(f"{WORKLOAD},rate={rate}")
        async with Fleet() as fleet:
            fleet.excuse_predictions("blocks are evicted")
            router = await fleet.add_router(policy="dynamo")
            await fleet.add_mock_workers(
                2,
                engine=lambda **options: MockEngine(**options | {"timing": timing}),
                block_size=64,
                num_blocks=POOL_TOKENS // 64,
                max_num_batched_tokens=step_tokens,
            )
            recorder = Recorder(str(path), block_size=64, max_bytes=2**24, now_s=0.0)
            router.monitor.listeners.append(recorder)

            async def send(number, request):
                await asyncio.sleep(request.timestamp_ms / 1000)
                prompt = json.loads(prompt_json(request, 64, seed=0, number=number, as_ids=True))
                await fleet.ask(prompt, request.output_length)

            await asyncio.gather(*(send(*numbered) for numbered in enumerate(workload.requests)))
            recorder.close()

    run_virtual(serve())
    return str(path)


def assert_same_speed(fitted, true, largest_prefill):
    for prefill_tokens, used in [(300, 0.03), (largest_prefill, 0.03), (0, 0.03), (0, 0.08)]:
        assert fitted.compute_s(prefill_tokens, used) == pytest.approx(
            true.compute_s(prefill_tokens, used), rel=0.1
        )


@pytest.mark.parametrize(
    ("timing", "rate", "step_tokens"),
    [(MockTiming(speedup_ratio=3), 5, 8192), (MockTiming(speedup_ratio=0.3), 10, 8192), (CPU, 4, 512)],
    ids=["quick and idle", "slow and busy", "another shape, in chunks"],
)
def test_the_fit_finds_the_workers_speed(tmp_path, timing, rate, step_tokens):
    found = calibrate(record(tmp_path / "a", timing, rate, step_tokens))
    assert (found.workers, found.pool_tokens, found.step_tokens) == (2, POOL_TOKENS, step_tokens)
    assert_same_speed(found.timing(POOL_TOKENS), timing, min(3000, step_tokens))
    assert max(found.prefill_error, found.decode_error) < 0.1
    # The same context is a quarter of the share of a pool that is four times as large.
    larger = found.timing(4 * POOL_TOKENS)
    assert larger.compute_s(0, 0.02) == pytest.approx(found.fitted.compute_s(0, 0.08), rel=0.02)
    assert larger.compute_s(0, 1.0) >= larger.compute_s(0, 0.9)


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    with open(record(tmp_path_factory.mktemp("recording") / "a", CPU, 2)) as file:
        return [json.loads(line) for line in file]


def calibrate_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return calibrate(str(path))


def test_stalled_replies_do_not_bend_the_fit(tmp_path, lines):
    stalled = [line | {"ended_ms": line["ended_ms"] + 2000 * (n % 20 == 0)} for n, line in enumerate(lines)]
    assert_same_speed(calibrate_lines(tmp_path / "a", stalled).fitted, CPU, 3000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda line: {"kvroute_trace": None, "worker": "a"}, "has no timings"),
        (lambda line: {"first_token_ms": None}, "needs 10 streamed replies"),
        (lambda line: {"opaque": True}, "needs 10 streamed replies"),
        (lambda line: {"prefill_worker": 99}, "needs 10 streamed replies"),
        (lambda line: {"model": str(line["worker"])}, "mixes 2 models"),
        (lambda line: {"placed_ms": "soon"}, "line 1: the field `placed_ms`"),
    ],
)
def test_a_file_that_cannot_be_fitted_says_why(tmp_path, lines, change, message):
    with pytest.raises(UserError, match=message):
        calibrate_lines(tmp_path / "a", [line | change(line) for line in lines])
