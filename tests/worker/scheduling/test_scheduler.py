import pytest

from kvroute_protocols.messages import Sampling
from kvroute_worker.engines.timing import MockTiming
from kvroute_worker.scheduling.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence, TraceSequence
from kvroute_worker.scheduling.step import InvalidRequestError, Sampled
from tests.worker.rig import ids_of, prompt_of


def make(num_blocks=64, **config):
    return Scheduler(SchedulerConfig(block_size=4, num_blocks=num_blocks, context_length=10_000, **config))


def add(scheduler, prompt, max_tokens=8, priority=0, **sampling):
    sequence = Sequence(prompt, len(prompt), b"", Sampling(max_tokens=max_tokens, **sampling), priority)
    scheduler.add(sequence)
    return sequence


def run(scheduler):
    step = scheduler.schedule()
    scheduler.complete(step, [Sampled(0)] * len(step.sampling))
    return [(chunk.start, chunk.end) for chunk in step.chunks]


def test_a_long_prompt_is_chunked_around_running_decodes():
    scheduler = make(max_num_batched_tokens=10)
    add(scheduler, prompt_of(3))
    add(scheduler, prompt_of(20, 100))
    assert [run(scheduler) for _ in range(3)] == [[(0, 3), (0, 7)], [(3, 4), (7, 16)], [(4, 5), (16, 20)]]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    scheduler = make(max_num_batched_tokens=10, chunked_prefill=False)
    add(scheduler, prompt_of(3))
    add(scheduler, prompt_of(9, 100))
    assert [run(scheduler) for _ in range(2)] == [[(0, 3)], [(3, 4), (0, 9)]]
    with pytest.raises(InvalidRequestError, match="max-num-batched-tokens"):
        add(scheduler, prompt_of(11))


@pytest.mark.parametrize(("caching", "start"), [(True, 8), (False, 0)])
def test_a_sibling_in_the_same_step_hits_only_with_prefix_caching(caching, start):
    scheduler = make(prefix_caching=caching)
    add(scheduler, prompt_of(10))
    sibling = add(scheduler, prompt_of(10))
    assert run(scheduler) == [(0, 10), (start, 10)]
    assert sibling.cached_tokens == start
    assert bool(scheduler.cache.take_events()) == caching


def test_prompt_logprobs_rule_out_a_hit():
    scheduler = make()
    add(scheduler, prompt_of(10))
    add(scheduler, prompt_of(10), prompt_logprobs=True)
    assert run(scheduler) == [(0, 10), (0, 10)]


def test_admission_goes_by_priority_and_then_arrival():
    scheduler = make(max_num_seqs=1)
    for length, priority in [(5, 0), (6, 1), (7, -1), (8, 0)]:
        add(scheduler, prompt_of(length, 10 * length), 1, priority)
    assert [run(scheduler) for _ in range(4)] == [[(0, 7)], [(0, 5)], [(0, 8)], [(0, 6)]]


@pytest.mark.parametrize(("watermark", "admitted"), [(0, 3), (0.3, 1)])
def test_admission_stops_at_the_first_request_that_breaks_the_watermark(watermark, admitted):
    scheduler = make(10, watermark=watermark)
    for index, length in enumerate([16, 16, 1]):
        add(scheduler, prompt_of(length, 50 * index))
    assert len(run(scheduler)) == admitted


def test_the_watermark_does_not_keep_out_a_lone_request():
    scheduler = make(10, watermark=0.5)
    add(scheduler, prompt_of(39), 1)
    assert run(scheduler) == [(0, 39)]


@pytest.mark.parametrize(("num_host_blocks", "resumes_at"), [(0, 0), (8, 8)])
def test_a_preempted_request_goes_first_and_resumes_from_the_host_tier(num_host_blocks, resumes_at):
    scheduler = make(4, num_host_blocks=num_host_blocks)
    older, younger, later = (add(scheduler, prompt_of(8, start)) for start in (0, 50, 100))
    run(scheduler)
    run(scheduler)
    assert (scheduler.running, scheduler.waiting) == ([older], [younger, later])
    while not older.finish:
        run(scheduler)
    assert run(scheduler) == [(resumes_at, 9)]
    assert (younger.cached_tokens, scheduler.preemptions) == (0, 1)


def test_a_step_names_who_decodes_next_only_if_it_can_give_each_a_block_without_preempting():
    def ahead(num_blocks=64, **config):
        scheduler = make(num_blocks, run_ahead=True, **config)
        for length, max_tokens in ((4, 3), (3, 3), (4, 1)):
            add(scheduler, prompt_of(length, 10 * max_tokens + length), max_tokens)
        return [(each.num_tokens, len(each.block_table)) for each in scheduler.schedule().ahead]

    assert ahead() == ahead(4) == [(4, 2), (3, 1)]
    assert ahead(3) == ahead(max_num_batched_tokens=11) == []


def test_trace_requests_share_their_prompts_but_not_their_replies():
    scheduler = make()
    sequences = [TraceSequence(key, ids_of(prompt_of(10)), 10, Sampling(max_tokens=7)) for key in (1, 2)]
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduler.running or scheduler.waiting:
        run(scheduler)
    assert [(sequence.cached_tokens, sequence.num_output_tokens) for sequence in sequences] == [
        (0, 7),
        (8, 7),
    ]
    assert scheduler.cache.num_cached == 2 + 2 * 2


def test_mock_timing_follows_the_published_polynomials():
    scheduler = make(1000, max_num_batched_tokens=1000)
    add(scheduler, [0] * 2000)
    times_ms = []
    for _ in range(3):
        step = scheduler.schedule()
        times_ms.append(1000 * MockTiming().step_s(step, pool_tokens=2000))
        assert MockTiming(speedup_ratio=4).step_s(step, 2000) == pytest.approx(times_ms[-1] / 4000)
        assert MockTiming(speedup_ratio=0).step_s(step, 2000) == 0
        scheduler.complete(step, [Sampled(0)] * len(step.sampling))
    assert times_ms == pytest.approx([32.1, 32.1 + 34.01, 34.01], abs=0.01)
