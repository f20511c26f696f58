"""Finds the coefficients that best explain a recording's equations."""

import itertools

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvroute_harness.calibration.timeline import COLUMNS, FREE_TOKENS, TOKEN_TERMS, Floats
from kvroute_worker.engines.timing import NO_TIME, TERMS, MockTiming

# An equation counts for less if it is off by more than this share, and by more than so many median errors:
# its request was preempted or stalled. Where all are noisy none is discounted, so that their mean is fitted.
_OUTLIER_SHARE, _OUTLIER_MEDIANS = 0.15, 5.0
_REWEIGHTINGS = 8
# A term must cut the error by this share, since one that fits only noise extrapolates wildly.
_WORTHWHILE_GAIN = 0.03
# A fit has at most one term of each of these.
_ALTERNATIVES = (
    ("step_base_ms", "decode_base_ms"),
    (None, "prefill_linear_ms", *TOKEN_TERMS),
    *((None, term) for term in ("prefill_base_ms", "prefill_attention_ms", "prefill_quadratic_ms")),
    *((None, term) for term in ("decode_request_ms", "decode_context_ms", "curve", "request_ms")),
)
_SUBSETS = np.array(
    [
        [name in terms for name in COLUMNS]
        for terms in itertools.product(*_ALTERNATIVES)
        # Every step must take time, also one that only prefills a few tokens.
        if {"step_base_ms", "prefill_base_ms", "prefill_linear_ms"} & set(terms)
    ]
)
# Every engine has these, and they stay tame beyond the recorded loads, so they need not earn their place.
_PLAIN_TERMS = ("step_base_ms", "prefill_base_ms", "prefill_linear_ms", "decode_request_ms", "request_ms")
_PENALTIES = (1 - _WORTHWHILE_GAIN) ** -(_SUBSETS & ~np.isin(COLUMNS, _PLAIN_TERMS)).sum(axis=1)


def fit_terms(work: Floats, duration_ms: Floats, period: NDArray[np.int64]) -> Floats:
    """Fit by robust least squares in relative errors, trying every subset of terms, with none negative.

    Each period has a slowness of its own, with a mean of 1. Requests pile up on a worker that something else
    slows for a while, and without that the pile would get the blame.
    """
    scales = np.maximum((work / duration_ms[:, None]).max(axis=0), 1e-300)
    work, weights, slowness = work / scales, 1 / duration_ms**2, np.ones(len(work))
    for _ in range(_REWEIGHTINGS):
        slowed = work * slowness[:, None]
        weighted = slowed.T * weights
        best = _best_subset(weighted @ slowed, weighted @ duration_ms, float(weights @ duration_ms**2))
        # Relative to the prediction, since errors relative to what was seen would favour the quick replies.
        predicted_ms = np.maximum(work @ best, duration_ms / 100)
        errors = abs(duration_ms / (predicted_ms * slowness) - 1)
        inlier_weights = 1 / (
            1 + (errors / max(_OUTLIER_SHARE, _OUTLIER_MEDIANS * float(np.median(errors)))) ** 2
        )
        slowness = (
            np.bincount(period, inlier_weights * duration_ms / predicted_ms)[period]
            / np.bincount(period, inlier_weights)[period]
        )
        slowness /= slowness.mean()
        weights = inlier_weights / (predicted_ms * slowness) ** 2
    fit: Floats = best / scales
    return fit


def _best_subset(gram: Floats, target: Floats, total: float) -> Floats:
    """Solve the normal equations for every subset of terms, and return the best solution."""
    # The ridge settles terms that a recording cannot tell apart, and holds those left out at 0.
    grams = gram * _SUBSETS[:, :, None] * _SUBSETS[:, None, :] + np.diag(1e-9 * np.diag(gram) + 1e-12)
    solutions = np.linalg.solve(grams, (target * _SUBSETS)[:, :, None])[:, :, 0]
    losses = np.maximum(total - solutions @ target, 1e-6 * total) * _PENALTIES
    best: Floats = solutions[np.where(solutions.min(axis=1) >= 0, losses, np.inf).argmin()]
    return best


def as_timing(fit: Floats) -> MockTiming:
    """Turn fitted coefficients into a mock engine's timing."""
    values = dict(zip(COLUMNS, fit.tolist(), strict=True))
    terms = {name: value for name, value in values.items() if name in TERMS}
    terms |= {"decode_linear_ms": values["curve"], "decode_quadratic_ms": -values["curve"] / 2}
    for free, name in zip(FREE_TOKENS, TOKEN_TERMS, strict=True):
        if values[name]:
            terms |= {"step_free_tokens": free, "step_token_ms": values[name]}
    return replace(NO_TIME, **terms)
