"""Sessions in traces, the closed loop over them, and the timing profiles."""

import itertools
import json

import pytest

from kvroute.cli import main
from kvroute_harness.agents import start_agents
from kvroute_harness.measures import RequestResult, Slo, measure_window
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_protocols.errors import UserError
from kvroute_worker.engines.timing import PROFILES, encode_timing, load_timing

TURNS = [
    {"session_id": "a", "input_length": 1024, "output_length": 3, "hash_ids": [1, 2]},
    {"session_id": 7, "delay": 0, "input_length": 1024, "output_length": 3, "hash_ids": [1, 5]},
    {"session_id": "a", "delay": 2500, "input_length": 2048, "output_length": 3, "hash_ids": [1, 2, 3, 4]},
]


@pytest.fixture
def trace(tmp_path):
    (path := tmp_path / "sessions.jsonl").write_text("".join(json.dumps(turn) + "\n" for turn in TURNS))
    return str(path)


def test_a_turn_waits_for_the_last_and_takes_the_time_worked_by_hand(trace):
    first, second, other = (
        Experiment(
            workload=load_workload(trace),
            fleet=FleetSpec(workers=1),
            timing=PROFILES["h200-llama-8b"],
            agents=AgentSettings(agents=1),
        )
        .run()
        .results
    )
    assert (second.arrived_at_s, other.arrived_at_s) == (first.ended_at_s + 2.5, second.ended_at_s)
    assert second.ttft_ms == pytest.approx(5.86 + 0.0213 * (1024 - 160) + 0.9e-6 * 1024 * (1024 + 512))
    assert second.tpot_ms == pytest.approx(5.86 + 3.07e-5 * 2049.5)


def test_a_session_used_again_keeps_only_the_blocks_that_it_shares(trace):
    starts = start_agents(load_workload(trace), AgentSettings(agents=2, warm_up=10, duration=20))
    assert [start_s for start_s, _ in starts] == [0, 2]
    ids = [turn.hash_ids for turn in itertools.islice(starts[0][1], 7)]
    assert len({each[0] for each in ids}) == 1
    assert ids[4][:2] == ids[3] and len({each[1] for each in ids}) == 5


def test_a_generators_sessions_pause_as_its_timestamps_do():
    (_, turns), *_ = start_agents(load_workload("chat:requests=16"), AgentSettings(agents=1))
    for before, after in itertools.pairwise(itertools.islice(turns, 8)):
        assert after.delay_ms == pytest.approx(after.timestamp_ms - before.timestamp_ms)


def test_the_figures_leave_out_the_warm_up_and_the_longest_wait_counts_who_still_waits():
    def result(arrived_s, first_s=None, ended_s=None):
        return RequestResult(
            arrived_at_s=arrived_s, input_tokens=1, first_token_at_s=first_s, ended_at_s=ended_s
        )

    results = [result(0, 9, 9.5), result(10, 11, 12), result(15), result(12, 13)]
    summary = measure_window("", results, Slo(), 10, 20).summary
    assert (summary.requests, summary.requests_per_s, summary.ttft_max_ms) == (1, 0.1, 5000)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("", "Give --agents"),
        ("--duration 5", "Give --agents"),
        ("--agents 2 --warm-up 5 --duration 5", "above --warm-up"),
        ("--agents 2 --find-capacity", "its own pace"),
        ("--agents 2 --timing h100", "none of mock, h200-llama-8b"),
    ],
)
def test_flags_that_do_not_fit_are_refused(trace, flags, problem, capsys):
    try:
        status = main(["simulate", trace, *flags.split()])
    except SystemExit as error:
        status = error.code
    assert status and problem in capsys.readouterr().err


def test_agents_whose_turns_all_fail_still_reach_the_end(trace, capsys):
    assert main(["simulate", trace, "--agents=2", "--duration=9", "--pool-tokens=512", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["errors"]["context_length_exceeded"] < 20


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_timing_file_reads_back_as_it_was_written(name, encoding, tmp_path):
    (path := tmp_path / "timing.json").write_text(encode_timing(PROFILES[name]).decode(), encoding)
    assert load_timing(str(path)) == PROFILES[name]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"kvroute_timing": 2, "step_base_ms": 1}', "`kvroute_timing` is 1"),
        ('{"kvroute_timing": 1, "step_ms": 1}', "'step_ms' is none of"),
        ('{"kvroute_timing": 1, "step_base_ms": -1}', "`step_base_ms` must be from 0"),
        ('{"kvroute_timing": 1}', "no time"),
        ("[1]", "Expected `object`"),
    ],
)
def test_a_wrong_timing_file_is_refused(text, problem, tmp_path):
    (path := tmp_path / "timing.json").write_text(text)
    with pytest.raises(UserError, match=problem):
        load_timing(str(path))
