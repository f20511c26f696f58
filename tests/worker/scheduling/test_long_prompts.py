from hypothesis import given
from hypothesis import strategies as st

from kvroute_protocols.blocks import pack_tokens
from kvroute_protocols.messages import Sampling
from kvroute_worker.scheduling import scheduler as scheduling
from kvroute_worker.scheduling.scheduler import Scheduler, SchedulerConfig
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import Sampled
from kvroute_worker.scheduling.tokens import Prompt, Tokens

ids = st.lists(st.integers(0, 2**32 - 1), max_size=9)
bounds = st.none() | st.integers(-20, 20)


@given(ids, ids, bounds, bounds)
def test_a_packed_prompt_and_its_output_read_like_one_list(prompt, output, start, end):
    whole, tokens = prompt + output, Tokens(Prompt(pack_tokens(prompt), b"root", 2), output)
    assert (len(tokens), list(tokens), tokens[start:end]) == (len(whole), whole, whole[start:end])
    assert [tokens[place] for place in range(-len(whole), len(whole))] == whole * 2
    packed, plain = (Sequence(each, len(prompt), b"root", Sampling()) for each in (tokens, whole))
    assert packed.hash_full_blocks(2) == plain.hash_full_blocks(2)


def make_scheduler(**fields):
    shape = {"block_size": 1024, "num_blocks": 4096, "context_length": 2**20}
    return Scheduler(SchedulerConfig(**shape, short_prompts_pass=True, **fields))


def add(scheduler, length, token, max_tokens=99):
    tokens = Tokens(Prompt(pack_tokens([token]) * length, b"", 1024), [])
    scheduler.add(sequence := Sequence(tokens, length, b"", Sampling(max_tokens=max_tokens)))
    return sequence


def step(scheduler):
    planned = scheduler.schedule()
    scheduler.complete(planned, [Sampled(0) for _ in planned.sampling])
    return {chunk.sequence: chunk.end - chunk.start for chunk in planned.chunks}


def test_a_short_prompt_passes_very_long_ones_and_then_gets_a_token_in_every_step():
    scheduler = make_scheduler()
    long, _ = add(scheduler, 100_000, 1), add(scheduler, 100_000, 2)
    assert step(scheduler) == {long: 8192}
    add(scheduler, 3000, 3)
    short = add(scheduler, 50, 4)
    assert step(scheduler) == {long: 6144, short: 50}
    assert step(scheduler) == {long: 8191, short: 1}


def test_the_choices_of_a_very_long_prompt_leave_places_for_others():
    scheduler = make_scheduler(max_num_seqs=8)
    choices = [add(scheduler, 70_000, 1) for _ in range(9)]
    while not choices[0].num_output_tokens:
        step(scheduler)
    short = add(scheduler, 50, 2)
    assert step(scheduler).keys() == {*choices[:7], short}


def test_a_step_admits_only_so_many_cached_blocks(monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_ADMITTED_BLOCKS", 10)
    scheduler = make_scheduler()
    choices = [add(scheduler, 4 * 1024 + 1, 1) for _ in range(7)]
    assert [list(step(scheduler)) for _ in range(2)] == [choices[:2], choices[:4]]


def test_a_flood_of_short_prompts_does_not_starve_a_very_long_one(monkeypatch):
    monkeypatch.setattr(scheduling, "_OVERTAKING_HEAD_START", 20)
    scheduler = make_scheduler()
    long = add(scheduler, 70_000, 0, max_tokens=1)
    for number in range(30):
        for more in range(5):
            add(scheduler, 2048, 1 + 5 * number + more, max_tokens=1)
        step(scheduler)
    assert long.finish == "length"
