"""The searches of `simulate`, against arithmetic, against trying every fleet, and against far longer runs."""

import json
import math
import random
import re
import statistics

import pytest
from msgspec.structs import replace

from benchmarks.harness.sizing import check
from kvroute.cli import main
from kvroute_harness.measures import Run, Slo, summarize
from kvroute_harness.report.conclusion import conclude
from kvroute_harness.report.saved import read_runs
from kvroute_harness.settings import AgentSettings
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sizing import traffic
from kvroute_harness.sizing.capacity import find_capacity, find_split
from kvroute_harness.sizing.repeats import Repeats
from kvroute_harness.sizing.traffic import SteadyTraffic
from kvroute_harness.sizing.trial import Trial, run_trial
from kvroute_harness.sizing.workers import find_workers, search_workers
from kvroute_harness.sources import load_workload
from kvroute_harness.workload import TraceRequest, Workload
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import NO_TIME, encode_timing
from tests.compatibility.release import RELEASED

# A prompt of 1,000 tokens takes one step of a second, so a worker serves one request a second.
ONE_A_SECOND = Experiment(
    workload=None,
    fleet=FleetSpec(workers=2, max_num_batched_tokens=1000),
    placement=PlacementSettings(policy="round-robin"),
    timing=replace(NO_TIME, prefill_linear_ms=1, decode_base_ms=0.001),
    slo=Slo(slo_ttft_ms=3000),
)


@pytest.fixture
def short_runs(monkeypatch):
    """Makes runs as long as a queue needs to grow, but with fewer requests for chance to average out."""
    monkeypatch.setattr(traffic, "_REQUESTS", 50)
    monkeypatch.setattr(traffic, "_SESSIONS", 20)


def regular(count, gap_ms, tokens=lambda number: 1000, output=1, ids=lambda number: ()):
    requests = [
        TraceRequest(timestamp_ms=gap_ms * n, input_length=tokens(n), output_length=output, hash_ids=ids(n))
        for n in range(count)
    ]
    return Workload(name="test", requests=requests, block_size=500)


def write_trace(path, workload):
    lines = (
        {"timestamp": r.timestamp_ms, "input_length": r.input_length, "output_length": r.output_length}
        | {"hash_ids": r.hash_ids}
        for r in workload.requests
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return f"{path} --trace-block-size {workload.block_size}"


def simulate(capsys, flags):
    assert main(["simulate", *flags.split()]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("seed", [1, 19, 29])
def test_the_named_fleet_meets_the_goal_in_a_run_five_times_as_long_and_one_fewer_does_not(
    short_runs, seed, tmp_path
):
    """The benchmark checks twenty seeds, at full load and length."""
    holds, words = check(seed, tmp_path, load=0.4)
    assert holds, words


@pytest.mark.parametrize(("speedup", "workers"), [(10, 6), (17, 10)])
def test_a_short_recording_that_is_sped_up_gets_the_workers_that_its_rate_needs(short_runs, speedup, workers):
    experiment = replace(ONE_A_SECOND, workload=regular(9, 1000 / 0.55), speedup=speedup)
    too_few = replace(experiment, fleet=replace(experiment.fleet, workers=4))
    assert too_few.run().summary.in_slo == 1
    summary = find_workers(experiment).summary
    assert (summary.workers_needed, summary.in_slo) == (workers, 1)
    assert summary.offered_per_s == pytest.approx(0.55 * speedup)


def test_a_queue_that_grows_too_slowly_to_miss_the_goal_in_the_run_is_seen(short_runs):
    experiment = replace(ONE_A_SECOND, workload=regular(10, 500 / 1.012))
    trial = run_trial(experiment, SteadyTraffic(experiment).at(1, 1))
    assert (trial.in_slo, trial.is_rising, trial.meets) == (1, True, False)
    assert find_workers(experiment).summary.workers_needed == 3


def test_capacity_is_what_the_fleet_can_keep_up(short_runs):
    summary = find_capacity(replace(ONE_A_SECOND, workload=regular(6, 10_000))).summary
    assert summary.capacity == pytest.approx(20, rel=0.02) and summary.speedup == summary.capacity


def test_a_closed_loop_gets_the_workers_at_which_no_turn_waits_too_long(short_runs):
    # A turn waits for each other agent of its worker.
    slo, agents = Slo(slo_ttft_ms=3500), AgentSettings(agents=12)
    experiment = replace(ONE_A_SECOND, workload=regular(4, 0), slo=slo, agents=agents)
    assert find_workers(experiment).summary.workers_needed == 4


def test_a_goal_that_is_met_exactly_is_met(short_runs):
    workload = regular(100, 100, lambda number: 100 if number < 55 else 10**7)
    assert find_workers(Experiment(workload=workload, goal=0.55)).summary.workers_needed == 1


def test_a_fleet_that_meets_the_goal_only_within_the_noise_is_named_if_none_does_better(short_runs):
    # One prompt in ten is too long for the SLO on any fleet.
    workload = regular(10, 5000, lambda number: 1000 if number else 4000)
    summary = find_workers(replace(ONE_A_SECOND, workload=workload, goal=0.89)).summary
    assert (summary.workers_needed, summary.in_slo) == (1, 0.9) and summary.search.noise > 0.01
    assert "No fleet passes the goal by more than the noise" in summary.warnings[0]


def test_the_search_finds_the_fewest_wherever_the_peak_is_and_wherever_it_starts():
    for seed in range(300):
        check_search(random.Random(seed))


def check_search(rng):
    least, peak = rng.randint(1, 3), rng.randint(3, 60)
    top, rise, fall = rng.uniform(0.85, 1), rng.uniform(0.01, 0.5), rng.uniform(0.001, 0.1)
    run = Run(summary=summarize("", [], Slo()), results=[])

    def trial(workers):
        share = top * math.exp(-rise * max(0, peak - workers) - fall * max(0, workers - peak))
        return Trial(goal=0.9, in_slo=share, run=run, peak_requests=100)

    best, tried = search_workers(trial, least, rng.randint(least, 80))
    assert best == next((workers for workers in range(least, 100) if trial(workers).meets), peak)
    assert len(tried) <= 30


def questions(folder, documents):
    """Ten questions a second, of 0.3 s each. One misses the SLO where its document, of 1 s, is not cached."""
    workload = regular(len(documents), 100, lambda n: 1300, ids=lambda n: (documents[n], -1))
    (folder / "timing").write_bytes(encode_timing(ONE_A_SECOND.timing))
    return f"{write_trace(folder / 'trace', workload)} --timing {folder}/timing --slo-ttft-ms 800"


def test_the_fewest_workers_are_found_though_more_do_worse(short_runs, tmp_path, capsys):
    flags = f"{questions(tmp_path, [n // 40 for n in range(480)])} --policy round-robin --goal 0.55 --json"
    shares = {n: json.loads(simulate(capsys, f"{flags} --workers {n}"))["in_slo"] for n in (4, 5, 20)}
    assert [workers for workers, share in shares.items() if share >= 0.55] == [5]
    for start in (1, 20):
        assert (
            json.loads(simulate(capsys, f"{flags} --find-workers --workers {start}"))["workers_needed"] == 5
        )


def test_a_policy_that_misses_the_goal_cannot_win(short_runs, tmp_path, capsys):
    # One worker is too few, and every second one is too slow for any request.
    trace = questions(tmp_path, [0] * 10)
    flags = "--policy round-robin,latency --worker-speeds 1,0.3 --goal 0.75 --find-workers"
    conclusion = simulate(capsys, f"{trace} {flags}").splitlines()[0]
    assert re.fullmatch(
        r"latency wins: it needs \d+ workers\. round-robin misses the goal with any .*", conclusion
    )


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("--find-capacity", "No winner is named, because the search reached its limit."),
        ("--find-capacity --slo-ttft-ms 1", "dynamo misses the goal at any speed-up. No run wins."),
        ("--find-workers --slo-ttft-ms 1", "dynamo misses the goal with any number of workers. No run wins."),
    ],
)
def test_a_search_that_cannot_succeed_or_cannot_fail_names_no_winner(
    short_runs, tmp_path, capsys, flags, ending
):
    trace = write_trace(tmp_path / "trace", regular(2, 10**6))
    assert simulate(capsys, f"{trace} --policy latency,dynamo {flags}").splitlines()[0].endswith(ending)


def test_a_sizing_report_has_the_answer_first_and_then_what_it_assumes(short_runs, tmp_path, capsys):
    page, saved = tmp_path / "page", tmp_path / "runs"
    flags = f"--calibrate --find-workers --slo-ttft-ms 500 --host-tokens 4096 --report {page} --save {saved}"
    printed = simulate(capsys, f"{RELEASED}/recording.jsonl {flags}")
    answer = "latency needs 1 worker, to keep 90% in SLO at 8.89 requests a second."
    assert printed.splitlines()[0] == answer == conclude(read_runs(str(saved)))
    assert f'</h1>\n<p class="conclusion">{answer}' in page.read_text()
    for text in (printed, page.read_text()):
        for fact in (
            "With 1 worker, 100.0%",
            "The median error in",
            "KV pool of",
            "host_tokens = 4096",
            "warm-up",
        ):
            assert fact in text.partition("In SLO  " if text is printed else "<table>")[0]


@pytest.mark.parametrize("kind", ["chat:pause=1", "bursts:context=2048", "shared-prefix:prefixes=4"])
@pytest.mark.parametrize("names_sessions", [True, False])
def test_a_repeat_has_new_conversations_behind_the_same_system_prompts(kind, names_sessions):
    workload = load_workload(f"{kind},requests=200")
    if not names_sessions:
        workload = replace(workload, requests=[replace(each, session=None) for each in workload.requests])
    twice = list(Repeats(workload).between(0, 2e6, 1e6))
    first, second = ({id_ for each in half for id_ in each.hash_ids} for half in (twice[:200], twice[200:]))
    assert first & second == {id_ for id_ in first if id_ < workload.shape.prefixes * workload.shape.prefix}
    assert replace(workload, requests=twice[200:]).hit_rate_ceiling() == workload.hit_rate_ceiling()


def test_the_noise_covers_how_much_other_seeds_differ(monkeypatch):
    monkeypatch.setattr(traffic, "_REQUESTS", 400)
    trials = []
    for seed in range(8):
        workload = load_workload(
            f"shared-prefix:requests=1,prefix=0,input=1000,output=1,block=500,rate=1.3,seed={seed}"
        )
        experiment = replace(ONE_A_SECOND, workload=workload)
        trials.append(run_trial(experiment, SteadyTraffic(experiment).at(1, 1), may_give_up=False))
    deviation = statistics.stdev(trial.in_slo for trial in trials)
    assert 1.5 * deviation < statistics.mean(trial.noise for trial in trials) < 6 * deviation


def test_a_rate_too_high_for_a_steady_run_gets_a_warning(monkeypatch):
    monkeypatch.setattr(traffic, "MAX_REQUESTS", 50)
    summary = find_workers(replace(ONE_A_SECOND, workload=regular(5, 900))).summary
    assert summary.requests == 50 and "too short at this rate" in summary.warnings[0]


def split_case(slo_tpot_ms):
    """A prefill of a second stalls the replies of its worker, which only a strict limit per token minds."""
    return replace(
        ONE_A_SECOND,
        workload=regular(10, 1000, lambda number: 1001, output=20),
        fleet=FleetSpec(workers=3, max_num_batched_tokens=1024),
        timing=replace(NO_TIME, prefill_linear_ms=1, decode_base_ms=100),
        slo=Slo(slo_ttft_ms=2000, slo_tpot_ms=slo_tpot_ms),
    )


@pytest.mark.parametrize(("slo_tpot_ms", "pays"), [(120, True), (10_000, False)])
def test_the_best_split_is_that_of_trying_each(short_runs, slo_tpot_ms, pays):
    case = split_case(slo_tpot_ms)
    each = [
        find_capacity(replace(case, fleet=replace(case.fleet, prefill_workers=n))).summary.capacity
        for n in range(3)
    ]
    summary = find_split(case).summary
    assert summary.prefill_workers == each.index(max(each)) and bool(summary.prefill_workers) == pays
    found = (summary.capacity, summary.search.unsplit_capacity, summary.search.split_capacity)
    assert found == pytest.approx((max(each), each[0], max(each[1:])), rel=0.03)


def test_the_command_says_whether_to_split(short_runs, tmp_path, capsys):
    flags = f"{write_trace(tmp_path / 'trace', regular(4, 500, lambda n: 8000, 2))} --workers 2 --find-split"
    printed = simulate(capsys, f"{flags} --slo-ttft-ms 500 --slo-tpot-ms 1000 --save {tmp_path}/runs")
    assert re.match(
        r"Do not split: .* 0 prefill workers of 2.*\n.*The best split, with 1 prefill worker, carries",
        printed,
    )
    assert json.loads((tmp_path / "runs").read_text())["prefill_workers"] == 0


@pytest.mark.parametrize(
    "flags", ["--find-workers", "--agents 2", "--prefill-workers 1", "--hybrid-tokens 64", "--workers 1"]
)
def test_flags_that_leave_no_split_to_find_are_named(flags, capsys):
    assert main(["simulate", "chat:requests=5", "--find-split", *flags.split()]) == 1
    error = capsys.readouterr().err
    assert flags.split()[0] in error and "--find-split" in error
