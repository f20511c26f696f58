"""Samples tokens from logits. A draw depends only on the seed, the position and the logits."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from hashlib import blake2b

import numpy as np
import torch

from kvroute_protocols.messages import Failure, Sampling, TokenLogprobs
from kvroute_worker.engines.torch_engine.copies import Download, select_rows, upload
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
_END_TOO_EARLY = -1e30
_NOT_FINITE = Failure("engine", "The model gave no token a finite score. Try another --dtype.")

AddNoise = Callable[[torch.Tensor, torch.Tensor], None]


def check_sampling(sampling: Sampling, vocab_size: int) -> None:
    """Refuse sampling options that are out of range."""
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


def _clamp(value: float, lowest: float = -_HUGE) -> float:
    return min(max(value, lowest), _HUGE)


class SamplingState:
    """A sequence's sampling state. All of it follows from the tokens, so any worker can rebuild it."""

    def __init__(self, sequence: Sequence, grammar: Grammar | None) -> None:
        self.sequence = sequence
        self.sampling = sampling = sequence.sampling
        self.grammar = grammar
        self.prompt_logprobs: list[TokenLogprobs] = []
        penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty
        self.penalized = penalties != (0, 0, 1)
        self._seen = sequence.num_prompt_tokens
        # How often each token is in the output; 0 for one that is only in the prompt.
        self.counts: Counter[int] = Counter()
        if sampling.repetition_penalty != 1:
            self.counts.update(dict.fromkeys(sequence.tokens[: self._seen], 0))
        self.bias_tokens = np.fromiter(sampling.logit_bias, np.int64)
        self.biases = np.fromiter(map(_clamp, sampling.logit_bias.values()), np.float32)
        self.read_new_tokens()

    @property
    def num_output_tokens(self) -> int:
        return len(self.sequence.tokens) - self.sequence.num_prompt_tokens

    def read_new_tokens(self) -> None:
        new = self.sequence.tokens[self._seen :]
        self._seen += len(new)
        if self.penalized:
            self.counts.update(new)
        if self.grammar:
            self.grammar.advance(new)


class BatchSample:
    """Samples one token for each row of logits. A failure in one row affects no other.

    Making it only queues work on the device, so more can be queued behind before `results` waits.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        requests: list[SamplingState],
        end_tokens: Collection[int],
        add_noise: AddNoise,
    ) -> None:
        self.requests = requests
        self._end_tokens = end_tokens
        for request in requests:
            request.read_new_tokens()
        scores = _apply_penalties(logits.clone(), requests, end_tokens)
        best, self.tokens = scores.max(1)
        if drawn := [row for row, r in enumerate(requests) if r.sampling.temperature >= _GREEDY_BELOW]:
            _draw(scores, best, self.tokens, {row: requests[row] for row in drawn}, add_noise)
        self._counts = {row: n for row, r in enumerate(requests) if (n := r.sampling.logprobs) is not None}
        wanted = [self.tokens.masked_fill(~best.isfinite(), -1)]
        if rows := list(self._counts):
            wanted += _top_logprobs(
                select_rows(logits, rows), select_rows(self.tokens, rows), max(self._counts.values())
            )
        self._download = Download(logits.device, *wanted)

    def results(self) -> list[Sampled]:
        tokens, *ranked = self._download.wait()
        pairs = zip(tokens.tolist(), self.requests, strict=True)
        results = [_result(token, request, self._end_tokens) for token, request in pairs]
        for row, entry in zip(self._counts, _logprob_entries(ranked, self._counts.values()), strict=True):
            results[row].logprobs = entry
        return results


def logprobs(logits: torch.Tensor, tokens: torch.Tensor, count: int) -> list[TokenLogprobs]:
    """Return the model's own log probabilities, before any penalty, with `count` alternatives a row."""
    return _logprob_entries(_top_logprobs(logits, tokens, count), [count] * len(tokens))


def _top_logprobs(logits: torch.Tensor, tokens: torch.Tensor, count: int) -> list[torch.Tensor]:
    values = logits.log_softmax(1).nan_to_num_(_LOWEST_LOGPROB).clamp_min_(_LOWEST_LOGPROB)
    top = values.topk(min(count, values.shape[1]))
    return [values.gather(1, tokens[:, None])[:, 0], top.indices, top.values]


def _logprob_entries(ranked: list[torch.Tensor], counts: Collection[int]) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(value, list(zip(ids[:count], likeliest[:count], strict=True)))
        for count, value, ids, likeliest in zip(counts, *(each.tolist() for each in ranked), strict=True)
    ]


def _result(token: int, request: SamplingState, end_tokens: Collection[int]) -> Sampled:
    """Return a drawn token as a result, or as a failure if the grammar or the logits were at fault."""
    if request.grammar and request.grammar.error:
        # It would fail in the same way on any worker, so none is to blame.
        message = f"The grammar cannot be followed further: {request.grammar.error}"
        return Sampled(0, failure=Failure("invalid", message))
    if token < 0:
        return Sampled(0, failure=_NOT_FINITE)
    may_stop = bool(request.grammar or not request.sampling.ignore_eos)
    return Sampled(token, stop=may_stop and token in end_tokens)


def _apply_penalties(
    scores: torch.Tensor, requests: list[SamplingState], end_tokens: Collection[int]
) -> torch.Tensor:
    """Apply penalties, biases and masks in place, each to the whole batch at once."""
    device, width, flat = scores.device, scores.shape[1], scores.view(-1)
    places, factors, penalties = [], [], []
    for row, request in enumerate(requests):
        if request.counts:
            sampling, counts = request.sampling, np.fromiter(request.counts.values(), np.float32)
            places.append(np.fromiter(request.counts, np.int64) + row * width)
            factors.append(np.full_like(counts, _clamp(sampling.repetition_penalty, 1 / _HUGE)))
            presence, frequency = _clamp(sampling.presence_penalty), _clamp(sampling.frequency_penalty)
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
        flat.index_fill_(0, upload(ends, device), _END_TOO_EARLY)
    if masks := {row: r.grammar.forbidden() for row, r in enumerate(requests) if r.grammar}:
        rows = upload(list(masks), device)
        scores[rows] = scores[rows].masked_fill_(upload(list(masks.values()), device, np.bool_), -torch.inf)
    return scores


def _draw(
    scores: torch.Tensor,
    best: torch.Tensor,
    tokens: torch.Tensor,
    drawn: dict[int, SamplingState],
    add_noise: AddNoise,
) -> None:
    """Sample the rows in `drawn` at their temperature, and overwrite their greedy `tokens`."""
    width, settings = scores.shape[1], [request.sampling for request in drawn.values()]
    whole = [(_noise_key(r), row, min(r.sampling.top_k or width, width)) for row, r in drawn.items()]
    real = [(_clamp(s.temperature), s.top_p, math.log(s.min_p) if s.min_p else -math.inf) for s in settings]
    # The real numbers travel as their bits, so that one upload carries all. The keys go first, since
    # Triton would compile anew for an address that is aligned otherwise.
    columns = upload(np.hstack([whole, np.array(real, np.float64).view(np.int64)]).T.copy(), scores.device)
    keys, rows, top_k = columns[:3]
    temperature, top_p, floor = columns[3:].view(torch.float64).float()[..., None]
    scores = (scores[rows] - best[rows, None]).div_(temperature)
    if any(s.top_p < 1 or 0 < s.top_k < width for s in settings):
        floor = torch.maximum(floor, _lowest_kept(scores, top_k[:, None], top_p))
    scores.masked_fill_(scores < floor, -torch.inf)
    # Gumbel-max, not a walk along the cumulative sum: there, the rounding that differs from one batch to the
    # next shifts every boundary, and would change about one draw in a hundred.
    add_noise(scores, keys)
    tokens[rows] = scores.argmax(1)


def _lowest_kept(scores: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Return the score of the last token within top-k and then top-p."""
    # NumPy sorts values many times faster than torch does on a CPU.
    rising = scores.sort().values if scores.is_cuda else torch.from_numpy(np.sort(scores.numpy()))
    falling = rising.flip(1)
    mass = falling.exp().cumsum(1)
    last = (mass < top_p * mass.gather(1, top_k - 1)).sum(1, keepdim=True)
    return falling.gather(1, torch.where(top_p < 1, torch.minimum(last, top_k - 1), top_k - 1))


def _noise_key(request: SamplingState) -> int:
    name = b"%d:%d" % (request.sampling.seed, len(request.sequence.tokens))
    return int.from_bytes(blake2b(name, digest_size=8).digest(), signed=True)
