"""From logits to tokens. A draw depends only on the seed, the position and the logits."""

import math
from collections import Counter
from collections.abc import Collection
from hashlib import blake2b

import numpy as np
import torch

from kvroute_protocols.messages import Failure, Sampling, TokenLogprobs
from kvroute_worker.engines.torch_engine.attention import upload
from kvroute_worker.engines.torch_engine.grammar import Grammar
from kvroute_worker.scheduling.sequence import Sequence
from kvroute_worker.scheduling.step import InvalidRequestError, Sampled

MAX_TOP_LOGPROBS = 100
# What OpenAI reports for an impossible token, since JSON has no infinity.
_LOWEST_LOGPROB = -9999.0
_GREEDY_BELOW = 1e-5
# Settings are clamped to this, so that no sum or product of them overflows float32.
_HUGE = 1e12
# Below any score, yet above a grammar's -inf: a grammar that must end does so despite `min_tokens`.
_LAST_RESORT = -1e30
_NOT_FINITE = Failure("engine", "The model gave no token a finite score. Try another --dtype.")
# SplitMix64's constants, as int64.
_STRIDE, _FIRST_MIX, _SECOND_MIX = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def check_sampling(sampling: Sampling, vocab_size: int) -> None:
    rules = {
        "temperature must be 0 or more": sampling.temperature >= 0,
        "top_p must be from 0 to 1": 0 <= sampling.top_p <= 1,
        "top_k must be 0 or more": sampling.top_k >= 0,
        "min_p must be from 0 to 1": 0 <= sampling.min_p <= 1,
        "presence_penalty must be finite": math.isfinite(sampling.presence_penalty),
        "frequency_penalty must be finite": math.isfinite(sampling.frequency_penalty),
        "repetition_penalty must be above 0": sampling.repetition_penalty > 0,
        f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}": 0 <= (sampling.logprobs or 0) <= MAX_TOP_LOGPROBS,
        f"logit_bias must map token ids from 0 to {vocab_size - 1} to numbers": all(
            0 <= token < vocab_size and not math.isnan(bias) for token, bias in sampling.logit_bias.items()
        ),
    }
    for rule, holds in rules.items():
        if not holds:
            raise InvalidRequestError(f"{rule}.")


def _bounded(value: float, lowest: float = -_HUGE) -> float:
    return min(max(value, lowest), _HUGE)


class Request:
    """A sequence's sampling state. All of it follows from the tokens, so any worker can rebuild it."""

    def __init__(self, sequence: Sequence, grammar: Grammar | None) -> None:
        self.sequence = sequence
        self.sampling = sampling = sequence.sampling
        self.grammar = grammar
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.penalized = bool(
            sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        )
        self._seen = sequence.num_prompt_tokens
        # How often each token is in the output; 0 for one that is only in the prompt.
        self.counts: Counter[int] = Counter()
        if sampling.repetition_penalty != 1:
            self.counts.update(dict.fromkeys(sequence.tokens[: self._seen], 0))
        self.bias_tokens = np.fromiter(sampling.logit_bias, np.int64)
        self.biases = np.fromiter(map(_bounded, sampling.logit_bias.values()), np.float32)
        self.catch_up()

    @property
    def num_output_tokens(self) -> int:
        return len(self.sequence.tokens) - self.sequence.num_prompt_tokens

    def catch_up(self) -> None:
        new = self.sequence.tokens[self._seen :]
        self._seen += len(new)
        if self.penalized:
            self.counts.update(new)
        if self.grammar:
            self.grammar.advance(new)


def sample(logits: torch.Tensor, requests: list[Request], end_tokens: Collection[int]) -> list[Sampled]:
    """One result for each row. Whatever is wrong with a row stays in that row."""
    for request in requests:
        request.catch_up()
    scores = _adjust(logits.clone(), requests, end_tokens)
    best, tokens = scores.max(1)
    if drawn := [
        row for row, request in enumerate(requests) if request.sampling.temperature >= _GREEDY_BELOW
    ]:
        rows = upload(drawn, logits.device)
        tokens[rows] = _draw(scores[rows] - best[rows, None], [requests[row] for row in drawn])
    # The only wait for the device, unless log probabilities are wanted.
    chosen = tokens.masked_fill(~best.isfinite(), -1).tolist()
    results = [_result(token, request, end_tokens) for token, request in zip(chosen, requests, strict=True)]
    counts = {row: r.sampling.logprobs for row, r in enumerate(requests) if r.sampling.logprobs is not None}
    if counts:
        rows = upload(list(counts), logits.device)
        for row, entry in zip(
            counts, logprobs(logits[rows], tokens[rows], list(counts.values())), strict=True
        ):
            results[row].logprobs = entry
    return results


def logprobs(logits: torch.Tensor, tokens: torch.Tensor, counts: list[int]) -> list[TokenLogprobs]:
    """The model's own, before penalties, masks and temperature, with `counts` alternatives for each row."""
    values = logits.log_softmax(1).nan_to_num_(_LOWEST_LOGPROB).clamp_min_(_LOWEST_LOGPROB)
    top = values.topk(min(max(counts), values.shape[1]))
    chosen = values.gather(1, tokens[:, None])[:, 0].tolist()
    return [
        TokenLogprobs(value, list(zip(ids[:count], likeliest[:count], strict=True)))
        for value, ids, likeliest, count in zip(
            chosen, top.indices.tolist(), top.values.tolist(), counts, strict=True
        )
    ]


def _result(token: int, request: Request, end_tokens: Collection[int]) -> Sampled:
    if request.grammar and request.grammar.error:
        # It would fail in the same way on any worker, so none is to blame.
        message = f"The grammar cannot be followed further: {request.grammar.error}"
        return Sampled(0, failure=Failure("invalid", message))
    if token < 0:
        return Sampled(0, failure=_NOT_FINITE)
    return Sampled(
        token, stop=token in end_tokens and bool(request.grammar or not request.sampling.ignore_eos)
    )


def _adjust(scores: torch.Tensor, requests: list[Request], end_tokens: Collection[int]) -> torch.Tensor:
    """Apply penalties, biases and masks in place, each to the whole batch at once."""
    device, width, flat = scores.device, scores.shape[1], scores.view(-1)
    places, factors, penalties = [], [], []
    for row, request in enumerate(requests):
        if request.counts:
            sampling, counts = request.sampling, np.fromiter(request.counts.values(), np.float32)
            places.append(np.fromiter(request.counts, np.int64) + row * width)
            factors.append(np.full_like(counts, _bounded(sampling.repetition_penalty, 1 / _HUGE)))
            presence, frequency = _bounded(sampling.presence_penalty), _bounded(sampling.frequency_penalty)
            penalties.append(presence * (counts > 0) + frequency * counts)
    if places:
        at = upload(np.concatenate(places), device)
        factor, penalty = upload([np.concatenate(factors), np.concatenate(penalties)], device, np.float32)
        seen = flat[at]
        flat[at] = torch.where(seen > 0, seen / factor, seen * factor) - penalty
    if places := [r.bias_tokens + row * width for row, r in enumerate(requests) if r.sampling.logit_bias]:
        biases = np.concatenate([request.biases for request in requests])
        flat[upload(np.concatenate(places), device)] += upload(biases, device, np.float32)
    if short := [row for row, r in enumerate(requests) if r.num_output_tokens < r.sampling.min_tokens]:
        ends = [row * width + token for row in short for token in end_tokens]
        flat.index_fill_(0, upload(ends, device), _LAST_RESORT)
    if masks := {row: r.grammar.forbidden() for row, r in enumerate(requests) if r.grammar}:
        rows = upload(list(masks), device)
        scores[rows] = scores[rows].masked_fill_(upload(list(masks.values()), device, np.bool_), -torch.inf)
    return scores


def _draw(scores: torch.Tensor, requests: list[Request]) -> torch.Tensor:
    """Each row of `scores` has its maximum at 0."""
    device, width = scores.device, scores.shape[1]
    settings = [request.sampling for request in requests]
    columns = [
        (_bounded(s.temperature), s.top_p, math.log(s.min_p) if s.min_p else -math.inf) for s in settings
    ]
    temperature, top_p, floor = upload(columns, device, np.float32).T[:, :, None]
    scores /= temperature
    if any(s.top_p < 1 or 0 < s.top_k < width for s in settings):
        top_k = upload([[min(s.top_k or width, width)] for s in settings], device)
        floor = torch.maximum(floor, _lowest_kept(scores, top_k, top_p))
    scores.masked_fill_(scores < floor, -torch.inf)
    # Gumbel-max, not a walk along the cumulative sum: there, the rounding that differs from one batch to the
    # next shifts every boundary, and would change about one draw in a hundred.
    return scores.add_(_gumbel_noise(requests, width, device)).argmax(1)


def _lowest_kept(scores: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """The score of the last token within top-k and then top-p."""
    # NumPy sorts values many times faster than torch does on a CPU.
    rising = scores.sort().values if scores.is_cuda else torch.from_numpy(np.sort(scores.numpy()))
    falling = rising.flip(1)
    mass = falling.exp().cumsum(1)
    last = (mass < top_p * mass.gather(1, top_k - 1)).sum(1, keepdim=True)
    return falling.gather(1, torch.where(top_p < 1, torch.minimum(last, top_k - 1), top_k - 1))


def _gumbel_noise(requests: list[Request], width: int, device: torch.device) -> torch.Tensor:
    """A hash of seed, position and token in place of a generator, so that every device draws alike."""
    names = (b"%d:%d" % (request.sampling.seed, len(request.sequence.tokens)) for request in requests)
    keys = [[int.from_bytes(blake2b(name, digest_size=8).digest(), signed=True)] for name in names]
    bits = upload(keys, device) + torch.arange(width, device=device) * _STRIDE
    for shift, factor in ((30, _FIRST_MIX), (27, _SECOND_MIX)):
        bits ^= (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)
        bits *= factor
    # The top 23 bits, as a float32 strictly between 0 and 1.
    uniform = (bits >> 41).float().add_(2**22 + 0.5).div_(2**23)
    return uniform.log_().neg_().log_().neg_()
