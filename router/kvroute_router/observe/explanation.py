"""What became of one request, and why each of its uncached tokens was not cached. No text is kept."""

import re
from typing import Literal

import msgspec

from kvroute_protocols.priority import PriorityClass
from kvroute_router.core.admission.line import WaitReason
from kvroute_router.core.policy.decision import Split, SplitReason
from kvroute_router.observe.calls import Call
from kvroute_router.observe.placement import Candidate, PassedOver, Placement
from kvroute_router.observe.places import MatchEnd, locate_match_end
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.text.model import TextModel

# Version, trace id, parent id and flags. Later versions may add fields; ids of zeros are invalid.
_TRACEPARENT = re.compile(
    r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?"
)


# Served, but past the targets; left by a client that had waited too long; left at once, with nothing.
Shortfall = Literal["slow", "gave_up", "left_early"]


class Misses(msgspec.Struct, kw_only=True, gc=False):
    """A prompt's uncached tokens by cause, in the order in which they follow the cached ones."""

    stale: int
    elsewhere: int
    unusable: int = 0
    disabled: int = 0
    evicted: int
    new: int
    tail: int

    @property
    def total(self) -> int:
        return sum(msgspec.structs.astuple(self))


CAUSES = Misses.__struct_fields__


class Migration(msgspec.Struct, gc=False):
    """One move away from a worker, and how many tokens had been sent by then."""

    from_worker: int
    reason: str
    output_tokens: int


class SplitChoice(msgspec.Struct, kw_only=True, gc=False):
    """Whether another worker did a request's prefill, and why."""

    # None if the request was served in place.
    prefill_worker: int | None
    reason: SplitReason
    message: str
    # What the two ways would cost, if they were compared.
    in_place_ms: float | None
    split_ms: float | None


class WastedPrefill(msgspec.Struct, gc=False):
    """The new tokens that only repeat an earlier prompt after a difference, and how to have them cached."""

    tokens: int
    place: str
    advice: str


class Summary(msgspec.Struct, kw_only=True, gc=False):
    """A request's outcome, times and token counts, as the admin API and the log show them."""

    id: str
    # Seconds since 1970.
    time: float
    model: str
    tenant: str
    priority: PriorityClass = "normal"
    # waiting, running, ok, cancelled, error or dry_run.
    outcome: str
    error: str | None = None
    # The HTTP status that the client got, if it was refused or failed.
    status: int | None = None
    streamed: bool = False
    # How it let its client down, other than by an error.
    shortfall: Shortfall | None = None
    # The worker that decoded last.
    worker: int | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    predicted_cached_tokens: int | None = None
    # The worker's own count.
    cached_tokens: int | None = None
    # With `cached_tokens` they add up to the prompt; if `estimated`, with the prediction.
    misses: Misses | None = None
    estimated: bool = False
    match_end: MatchEnd | None = None
    # Set once the request has ended, if it was examined and found wasteful.
    waste: WastedPrefill | None = None
    tokenize_ms: float | None = None
    queue_ms: float | None = None
    # What it last waited for in the router, if anything.
    waited_for: WaitReason | None = None
    ttft_ms: float | None = None
    duration_ms: float | None = None
    migrations: list[Migration] = []
    # Attempts repeated after a lost message or a refusal.
    retries: int = 0
    # How a reply that had begun went on after each move: by ids, restart or text. Or why it could not.
    continuations: list[str] = []
    unmovable: str | None = None
    # None in a fleet that has no prefill workers.
    split: SplitChoice | None = None
    failed_splits: int = 0
    trace_id: str | None = None
    # Who made the prompt's tokens: router, engine, unchecked or estimate; and why, with what would help.
    tokens: str = "router"
    tokens_note: str | None = None

    @property
    def has_moved(self) -> bool:
        """Whether the request left one worker and was finished by another."""
        return self.outcome == "ok" and bool(self.migrations)

    @property
    def tpot_ms(self) -> float | None:
        if self.ttft_ms is None or self.duration_ms is None or self.output_tokens < 2:
            return None
        return (self.duration_ms - self.ttft_ms) / (self.output_tokens - 1)


class Explanation(Summary, kw_only=True):
    """A summary, together with the workers that were considered and a plain-words account."""

    router: int
    # The rest in words: one sentence on why it failed, was slow or missed, and one for each detail.
    why: str = ""
    notes: list[str] = []
    policy: str | None = None
    cost_unit: str | None = None
    # The worker that the candidates competed to be: the one that prefilled.
    chosen: int | None = None
    pulled_from: int | None = None
    predicted_ttft_ms: float | None = None
    elsewhere: PassedOver | None = None
    # What would make the engine keep more windows and states, if it has such a setting.
    hybrid_remedy: str | None = None
    num_candidates: int = 0
    candidates: list[Candidate] = []
    num_filtered: int = 0
    filtered: list[PassedOver] = []


def attribute_misses(placement: Placement, prompt_tokens: int, cached_tokens: int) -> Misses:
    """Split the tokens that were not cached among the causes, by what was known at placement."""
    predicted = placement.predicted_cached_tokens
    cacheable = max(cached_tokens, predicted, placement.cacheable_tokens)
    stale_end = max(cached_tokens, predicted)
    held = placement.elsewhere.cached_tokens if placement.elsewhere else 0
    held_end = min(cacheable, max(stale_end, held))
    unusable_end = min(cacheable, max(held_end, placement.unusable_until))
    evicted_end = max(unusable_end, placement.once_cached_tokens)
    # A worker that keeps nothing has evicted nothing.
    disabled = 0 if placement.prefix_caching else evicted_end - unusable_end
    return Misses(
        stale=stale_end - cached_tokens,
        elsewhere=held_end - stale_end,
        unusable=unusable_end - held_end,
        disabled=disabled,
        evicted=evicted_end - unusable_end - disabled,
        new=cacheable - evicted_end,
        tail=prompt_tokens - cacheable,
    )


def summarize(
    trace: RequestTrace,
    placement: Placement | None,
    epoch_s: float,
    text: TextModel | None = None,
    *,
    dry_run: bool = False,
) -> Summary:
    """Summarize a request, ended or not. `epoch_s` is the Unix time at which the loop's clock read 0.

    With its model's `text`, the end of its match can be placed exactly.
    """
    request = trace.request
    prompt_tokens = request.num_prompt_tokens
    arrived_at_s = trace.received_at_s if request.arrived_at_s is None else request.arrived_at_s
    reported, counted = trace.cached_tokens, None
    if request.opaque:
        # It is not in the engine's tokens, so only the share of it that was cached can be compared.
        counted = trace.prompt_tokens
        reported = reported * prompt_tokens // counted if counted and reported is not None else None
    is_running = trace.decision is not None and not trace.is_between_workers
    misses = match_end = None
    if placement is not None and (dry_run or trace.was_prefilled):
        cached = placement.predicted_cached_tokens if reported is None else min(reported, prompt_tokens)
        misses = attribute_misses(placement, prompt_tokens, cached)
        new = range(prompt_tokens - misses.tail - misses.new, prompt_tokens - misses.tail)
        # The engine's count says too little about where an estimated prompt's match ends.
        new = placement.new_tokens if request.opaque else new
        match_end = locate_match_end(request, text, new, placement.block_size)
        if counted and trace.cached_tokens is not None:
            misses, prompt_tokens = _scaled(misses, max(0, counted - trace.cached_tokens)), counted
    return Summary(
        id=request.request_id,
        time=round(epoch_s + arrived_at_s, 3),
        model=trace.model,
        tenant=request.tenant,
        priority=request.priority_class,
        outcome="dry_run" if dry_run else trace.outcome or ("running" if is_running else "waiting"),
        error=trace.error_code,
        streamed=request.is_streamed,
        worker=None if trace.is_between_workers and not trace.outcome else trace.worker_id,
        prompt_tokens=prompt_tokens,
        output_tokens=trace.output_tokens,
        predicted_cached_tokens=None if placement is None else placement.predicted_cached_tokens,
        cached_tokens=trace.cached_tokens,
        misses=misses,
        estimated=misses is not None and reported is None,
        match_end=match_end,
        tokenize_ms=_ms(request.arrived_at_s, trace.received_at_s),
        queue_ms=_ms(trace.received_at_s, trace.placed_at_s),
        waited_for=trace.waiter.reason if trace.waiter else None,
        ttft_ms=_ms(arrived_at_s, trace.first_token_at_s),
        duration_ms=_ms(arrived_at_s, trace.ended_at_s),
        migrations=[Migration(*each) for each in trace.migrations],
        retries=trace.retries,
        continuations=list(trace.continuations),
        unmovable=trace.unmovable,
        split=_split_choice(trace.split) if trace.split else None,
        failed_splits=trace.failed_splits,
        trace_id=_trace_id(request),
        tokens=request.tokens,
        tokens_note=request.tokens_note or None,
    )


def summarize_refusal(call: Call, ended_at: float, took_s: float) -> Summary:
    """Summarize a call that ended before it could be placed. `ended_at` is a Unix time."""
    return Summary(
        id=call.request_id,
        time=round(ended_at - took_s, 3),
        model=call.model or call.unknown_model,
        tenant=call.tenant,
        outcome="error",
        error=call.reason,
        status=call.status,
        duration_ms=_ms(0.0, took_s),
    )


def explain(summary: Summary, placement: Placement | None, router_id: int) -> Explanation:
    """Add the details of a request's placement to its summary."""
    explanation = Explanation(**msgspec.structs.asdict(summary), router=router_id)
    if placement is None:
        return explanation
    return msgspec.structs.replace(
        explanation,
        policy=placement.policy,
        cost_unit=placement.cost_unit,
        chosen=placement.worker,
        pulled_from=placement.pulled_from,
        predicted_ttft_ms=_ms(0.0, placement.predicted_ttft_s),
        elsewhere=placement.elsewhere,
        hybrid_remedy=placement.hybrid_remedy,
        num_candidates=placement.num_candidates,
        candidates=placement.candidates(),
        num_filtered=placement.num_filtered,
        filtered=placement.filtered,
    )


def _scaled(misses: Misses, total: int) -> Misses:
    """Return misses in the same proportions that add up to `total`. The tail takes what rounding leaves."""
    scaled = {cause: getattr(misses, cause) * total // max(1, misses.total) for cause in CAUSES}
    scaled["tail"] += total - sum(scaled.values())
    return Misses(**scaled)


def _split_choice(split: Split) -> SplitChoice:
    return SplitChoice(
        prefill_worker=split.prefill.worker.id if split.prefill else None,
        reason=split.reason,
        message=split.message,
        in_place_ms=_ms(0.0, split.in_place_s),
        split_ms=_ms(0.0, split.split_s),
    )


def _trace_id(request: TokenRequest) -> str | None:
    """Return the trace id in the client's W3C `traceparent` header, if that is valid."""
    match = _TRACEPARENT.fullmatch(request.traceparent) if request.traceparent else None
    return match[1] if match else None


def _ms(start_s: float | None, end_s: float | None) -> float | None:
    return None if start_s is None or end_s is None else round(1e6 * (end_s - start_s)) / 1000
