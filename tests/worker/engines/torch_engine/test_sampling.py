import json
import math
import random
from collections import Counter

import msgspec
import pytest
import torch
from tokenizers import Tokenizer
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from kvroute_protocols.messages import Sampling
from kvroute_worker.engines.torch_engine.backends.plain.noise import add_noise
from kvroute_worker.engines.torch_engine.sampler import BatchSample, SamplingState
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import InvalidRequestError
from tests.support.tiny_models import END_TOKEN, VOCAB_SIZE, reference_tokens
from tests.support.torch_driver import Driver, greedy

PROMPT = list(range(40, 70))
SCHEMA = json.dumps(
    {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}, "note": {"type": "string", "maxLength": 6}},
        "required": ["colour", "note"],
        "additionalProperties": False,
    }
)


def sample(logits, requests, end_tokens):
    return BatchSample(logits, requests, end_tokens, add_noise).results()


def request(sampling, prompt=(0,), output=()):
    return SamplingState(Sequence([*prompt, *output], len(prompt), b"", sampling), None)


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.3}, {"top_k": 5, "top_p": 0.8}],
)
def test_draws_follow_the_distribution_that_transformers_defines(device, options, vary):
    logits, samples, sampling = (
        torch.tensor([[0.3, 2.0, -1.0, 1.1, 0.0, 1.5, -0.4, 0.7]]),
        3000,
        Sampling(**options),
    )
    scores = logits / sampling.temperature
    for warp in (
        TopKLogitsWarper(sampling.top_k or 8),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ):
        scores = warp(None, scores)
    requests = [
        request(Sampling(seed=n, **options)) if vary == "seed" else request(sampling, [0] * (n + 1))
        for n in range(samples)
    ]
    counts = Counter(result.token for result in sample(logits.repeat(samples, 1).to(device), requests, ()))
    for token, share in enumerate(scores.softmax(1)[0].tolist()):
        assert abs(counts[token] - samples * share) <= 4 * math.sqrt(samples * share * (1 - share))


def test_a_draw_survives_other_neighbours_another_device_and_rounding(device):
    logits = torch.randn(100, 20_000, generator=torch.Generator().manual_seed(0))
    requests = [request(Sampling(seed=seed, top_p=0.9 if seed % 2 else 1)) for seed in range(100)]
    alone = [sample(row[None], [one], ())[0].token for row, one in zip(logits, requests, strict=True)]
    rounded = logits + 1e-4 * logits.roll(1, 1)
    assert [result.token for result in sample(rounded.to(device), requests, ())] == alone


def test_penalties_and_biases_agree_with_their_definitions(device):
    rng = random.Random(0)
    rows, requests, expected = [], [], []
    for _ in range(300):
        prompt, output = rng.choices(range(12), k=4), rng.choices(range(12), k=rng.randrange(8))
        sampling = Sampling(
            temperature=0,
            repetition_penalty=rng.choice([1, 0.5, 2]),
            presence_penalty=rng.choice([0, -1, 1]),
            frequency_penalty=rng.choice([0, -0.5, 0.5]),
            logit_bias={rng.randrange(12): rng.uniform(-2, 2) for _ in range(rng.randrange(3))},
        )
        scores = [rng.uniform(-3, 1) for _ in range(12)]
        rows.append(list(scores))
        for token in range(12):
            if token in prompt + output:
                scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
            scores[token] -= sampling.presence_penalty * (token in output)
            scores[token] -= sampling.frequency_penalty * output.count(token)
            scores[token] += sampling.logit_bias.get(token, 0)
        requests.append(request(sampling, prompt, output))
        expected.append(scores.index(max(scores)))
    assert [result.token for result in sample(torch.tensor(rows, device=device), requests, ())] == expected


def test_a_row_of_nan_fails_alone_and_log_probabilities_stay_finite(device):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf, 5, -torch.inf]], device=device)
    *broken, sound = sample(logits, [request(Sampling(logprobs=5, top_p=0.5)) for _ in logits], ())
    assert all(result.failure.kind == "engine" and "finite" in result.failure.message for result in broken)
    assert (sound.token, sound.failure) == (1, None)
    assert [value for _, value in sound.logprobs.top] == [0, -9999, -9999]


async def test_repetition_penalty_matches_generate(tiny_engine, tiny_reference):
    expected = reference_tokens(tiny_reference, PROMPT, 40, repetition_penalty=1.5)
    assert expected != reference_tokens(tiny_reference, PROMPT, 40)
    assert await Driver(tiny_engine).generate([PROMPT], greedy(40, repetition_penalty=1.5)) == [expected]


async def test_the_end_token_stops_unless_it_is_too_early_or_ignored(tiny_engine):
    driver, eager = Driver(tiny_engine), {END_TOKEN: 100}
    samplings = [
        greedy(6, logit_bias=eager, **extra) for extra in ({}, {"min_tokens": 3}, {"ignore_eos": True})
    ]
    at_once, later, ignored = await driver.generate([PROMPT] * 3, samplings)
    assert (at_once, later.index(END_TOKEN), ignored) == ([END_TOKEN], 3, [END_TOKEN] * 6)
    assert [sequence.finish for sequence in driver.sequences] == ["stop", "stop", "length"]


async def test_log_probabilities_are_the_models_own(tiny_engine, tiny_reference):
    driver, prompt = Driver(tiny_engine, max_num_batched_tokens=290), PROMPT * 10
    sampling = Sampling(max_tokens=4, temperature=2, presence_penalty=1, logprobs=3, prompt_logprobs=True)
    (output,) = await driver.generate([prompt], sampling)
    (results,) = driver.results
    expected = tiny_reference(torch.tensor([prompt + output])).logits[0, :-1].log_softmax(1)
    entries = results[0].prompt_logprobs + [result.logprobs for result in results]
    for entry, row, token in zip(entries, expected.detach(), (prompt + output)[1:], strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert dict(entry.top) == pytest.approx(
            {t: row[t].item() for t in row.topk(3).indices.tolist()}, abs=1e-3
        )
    assert results[1].prompt_logprobs is None


@pytest.mark.parametrize("options", [{}, {"min_tokens": 400}, {"ignore_eos": True}])
async def test_a_schema_is_obeyed_and_ends_the_reply(tiny_engine, tiny_folder, options):
    driver = Driver(tiny_engine)
    samplings = [Sampling(seed=seed, max_tokens=400, json_schema=SCHEMA, **options) for seed in range(3)]
    outputs = await driver.generate([PROMPT] * 3, samplings)
    for text in Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).decode_batch(outputs):
        assert json.loads(text)["colour"] in ("red", "green")
    assert {(sequence.finish, sequence.tokens[-1]) for sequence in driver.sequences} == {("stop", END_TOKEN)}


async def test_a_lark_grammar_is_obeyed(tiny_engine, tiny_folder):
    (output,) = await Driver(tiny_engine).generate([PROMPT], greedy(20, grammar='start: "yes" | "no"'))
    assert Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).decode(output) in ("yes", "no")


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.9, "presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"min_tokens": 12, "logit_bias": {END_TOKEN: 100}},
        {"json_schema": SCHEMA},
    ],
)
async def test_a_reply_resumes_from_any_token(tiny_engine, options):
    sampling = Sampling(seed=7, max_tokens=40, **options)
    (whole,) = await Driver(tiny_engine).generate([PROMPT], sampling)
    parts = [whole[:cut] for cut in range(len(whole))]
    assert len(parts) > 12
    assert await Driver(tiny_engine).generate([PROMPT] * len(parts), sampling, parts) == [whole] * len(parts)


async def test_output_that_breaks_its_grammar_fails_alone(tiny_engine, tiny_reference):
    driver = Driver(tiny_engine)
    outputs = await driver.generate([PROMPT] * 2, [greedy(5, json_schema=SCHEMA), greedy(5)], [[70], []])
    assert "grammar" in driver.results[0][0].failure.message
    assert outputs[1] == reference_tokens(tiny_reference, PROMPT, 5)


async def test_extreme_values_give_sound_replies_and_spare_the_batch(tiny_engine, tiny_reference):
    like_greedy = [{"temperature": 1e-300}, {"temperature": 2e-5}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
    extremes = [
        {"temperature": math.inf, "top_p": 1e-300},
        {"temperature": 1e300, "min_tokens": 2**63},
        {"top_k": 2**64 - 1, "seed": 2**64 - 1},
        {"seed": -(2**63), "min_p": 1e-320},
        {"repetition_penalty": 1e-300, "temperature": 2e-5},
        {"repetition_penalty": math.inf, "presence_penalty": -1e300, "frequency_penalty": 1e300},
        {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -math.inf), "min_tokens": 9},
        {"logit_bias": {1: math.inf, 2: math.inf}},
    ]
    samplings = [Sampling(max_tokens=6, logprobs=100, **options) for options in like_greedy + extremes]
    driver = Driver(tiny_engine)
    outputs = await driver.generate([PROMPT] * len(samplings), samplings)
    assert outputs[: len(like_greedy)] == [reference_tokens(tiny_reference, PROMPT, 6)] * len(like_greedy)
    assert all(sequence.finish for sequence in driver.sequences)
    assert b"null" not in msgspec.json.encode([r.logprobs for results in driver.results for r in results])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": -1}, "min_p"),
        ({"presence_penalty": math.inf}, "presence_penalty"),
        ({"frequency_penalty": math.nan}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logprobs": 10**6}, "logprobs"),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"json_schema": "{"}, "JSON schema"),
        ({"json_schema": '{"type": "nonsense"}'}, "JSON schema"),
        ({"json_schema": '{"items":' * 5000 + "{}" + "}" * 5000}, "JSON schema"),
        ({"grammar": "start: missing"}, "grammar"),
        ({"grammar": 'start: "a"', "json_schema": "{}"}, "not both"),
    ],
)
async def test_a_meaningless_value_is_refused_by_name(tiny_engine, options, named):
    with pytest.raises(InvalidRequestError, match=named):
        await Driver(tiny_engine).generate([PROMPT], Sampling(**options))


async def test_a_token_outside_the_vocabulary_is_refused(tiny_engine):
    with pytest.raises(InvalidRequestError, match=f"Token id {VOCAB_SIZE}"):
        await Driver(tiny_engine).generate([[1, VOCAB_SIZE]], greedy(1))


def test_seeded_draws_are_those_of_11d5d5b(device):
    """A stream may move between releases in the middle of a reply."""
    options = [{}, {"temperature": 0.7, "top_p": 0.9}, {"top_k": 40}, {"min_p": 0.2}, {"temperature": 0}]
    logits = (torch.arange(5000.0) * 0.37).sin().mul(3).repeat(10, 1).to(device)
    requests = [request(Sampling(seed=n - 3, **options[n % 5]), [0] * (n + 1)) for n in range(10)]
    tokens = [result.token for result in sample(logits, requests, [])]
    assert tokens == [428, 2568, 174, 854, 2076, 4386, 3996, 242, 3893, 2076]
