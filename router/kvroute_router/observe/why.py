"""A request's record in words: one sentence on why it failed, was slow or missed the cache, and notes."""

from collections.abc import Iterator

from kvroute_protocols.apis.outline import PLAIN_PLACE
from kvroute_router.observe.calls import meaning_of
from kvroute_router.observe.explanation import CAUSES, Explanation, SplitChoice
from kvroute_router.observe.places import MatchEnd
from kvroute_router.observe.shortfall import allowed_ms
from kvroute_router.observe.wording import counted, duration, quoted
from kvroute_router.settings.placement import PlacementSettings

# A cause of misses is worth the sentence from this share of the prompt on.
_NOTABLE_SHARE = 0.25

WAITS_FOR = {"cache": "room in a cache", "compute": "a worker to prefill it", None: "a worker"}
_PASSED_OVER = {
    "cost": "its cost was higher",
    "chance": "it lost a tie or a draw",
    "busy": "it was over a busy threshold",
    "kept_apart": "it has another tokenizer or chat template",
    "role": "it has the other role",
    "not_named": "the request named another worker",
    "too_small": "the request does not fit it",
    "tried": "it had already failed this request",
    "tried_or_unreachable": "it had failed this request, or cannot send its blocks",
}
_UNMOVABLE = {
    "not_repeatable": "it was sampled without a seed",
    "diverged": "another engine did not go on from the same text",
    "too_long": "it was too long to be kept",
    "unreadable": "the router cannot read this kind of reply",
}
_WAYS = {"ids": "from its token ids", "restart": "by being made again and compared", "text": "from its text"}


def why(record: Explanation, targets: PlacementSettings) -> str:
    """Return one sentence on how a request went. It was slow if it missed the router's latency targets."""
    match record.outcome:
        case "error":
            return _failure(record)
        case "waiting" if record.migrations:
            move = record.migrations[-1]
            left = f"It had to leave worker {move.from_worker} after {counted(move.output_tokens, 'token')}"
            return f"{left}, and is waiting for another worker."
        case "waiting":
            return f"It is still in the router, waiting for {WAITS_FOR[record.waited_for]}."
        case "running":
            return f"It is still running on worker {record.worker}, {_progress(record)}."
        case "cancelled":
            verb = "gave up" if record.shortfall == "gave_up" else "left"
            return f"Its client {verb} after {duration(record.duration_ms or 0)}, {_progress(record)}."
        case "dry_run":
            return f"It would go to worker {record.worker}."
    return _slowness(record, targets) or _move(record) or _miss(record) or _success(record)


def notes(record: Explanation) -> Iterator[str]:
    """Yield a sentence for each detail of a request that is worth knowing."""
    if record.priority == "batch":
        yield "It has batch priority, so it gets only the capacity that other requests leave."
    if (end := record.match_end) and end.place is not None:
        yield f"The prompt is new from {_position(end)}."
    if record.waste is not None:
        yield record.waste.advice
    if record.split is not None:
        yield _split(record.split, is_dry_run=record.outcome == "dry_run")
    if record.failed_splits:
        yield f"{counted(record.failed_splits, 'attempt')} to split it failed."
    if other := record.elsewhere:
        yield f"Worker {other.worker} had {other.cached_tokens:,} tokens, but {_passed_over(other.reason)}."
    if record.pulled_from is not None:
        yield f"The cached prefix was fetched from worker {record.pulled_from}."
    if record.estimated and record.outcome != "dry_run":
        yield "The worker gave no count of cached tokens, so the hit and the causes are estimates."
    if record.tokens_note:
        yield record.tokens_note
    for move in record.migrations:
        sent = counted(move.output_tokens, "token")
        yield f"It left worker {move.from_worker} ({move.reason}) after {sent}."
    for way in record.continuations:
        yield f"The reply went on {_WAYS[way]}."
    for each in record.filtered:
        yield f"Worker {each.worker} was left out: {_passed_over(each.reason)}."
    if unlisted := record.num_filtered - len(record.filtered):
        yield f"{counted(unlisted, 'more worker')} could not be chosen either."


def _failure(record: Explanation) -> str:
    """Return a sentence on when and why a request was refused or failed."""
    verb = "was refused" if record.status and record.status < 500 else "failed"
    status = f" with {record.status}" if record.status else ""
    if record.output_tokens:
        when = f" after {counted(record.output_tokens, 'token')}"
    elif record.waited_for and record.worker is None:
        when = f" after waiting {duration(record.duration_ms or 0)} for {WAITS_FOR[record.waited_for]}"
    else:
        when = ""
    cause = meaning_of(record.error or "invalid_request")
    if record.error == "model_not_found" and record.model:
        cause = f"the model {quoted(record.model)} is not served here"
    elif record.status == 429 and record.tenant:
        cause += f" (tenant {quoted(record.tenant)})"
    if record.unmovable:
        cause += f", and the reply could not move, since {_UNMOVABLE[record.unmovable]}"
    elif record.migrations:
        cause += f" when it had to leave worker {record.migrations[-1].from_worker}"
    return f"It {verb}{status}{when} because {cause}."


def _progress(record: Explanation) -> str:
    if record.worker is None:
        return f"while it waited for {WAITS_FOR[record.waited_for]}"
    return f"with {counted(record.output_tokens, 'token')} sent"


def _slowness(record: Explanation, targets: PlacementSettings) -> str | None:
    """Return a sentence on why a request missed its latency targets, or None if it did not."""
    ttft_ms, tpot_ms = record.ttft_ms, record.tpot_ms
    if ttft_ms and targets.target_ttft_ms and ttft_ms > targets.target_ttft_ms:
        return f"Its first token took {duration(ttft_ms)}, mostly because {_delay(record, ttft_ms)}."
    if tpot_ms and targets.target_tpot_ms and tpot_ms > targets.target_tpot_ms and not record.migrations:
        others = sum(each.requests for each in record.candidates if each.worker == record.worker)
        pace = f"Its tokens came slowly, {duration(tpot_ms)} apart"
        return f"{pace}, on worker {record.worker}, which had {counted(others, 'other request')}."
    if record.shortfall == "slow" and not record.migrations:
        took = f"It took {duration(record.duration_ms or 0)} for {counted(record.output_tokens, 'token')}"
        allowed = duration(allowed_ms(record.output_tokens - 1, targets))
        waited = f", and {duration(record.queue_ms or 0)} of that in the router" if record.waited_for else ""
        return f"{took} on worker {record.worker}{waited}. That is slow: the targets allow {allowed}."
    return None


def _delay(record: Explanation, ttft_ms: float) -> str:
    """Return the main cause of a late first token, as a clause that can follow "because"."""
    tokenize_ms, queue_ms = record.tokenize_ms or 0.0, record.queue_ms or 0.0
    longest_ms = max(tokenize_ms, queue_ms, ttft_ms - tokenize_ms - queue_ms)
    if longest_ms == queue_ms:
        return f"it waited {duration(queue_ms)} in the router for {WAITS_FOR[record.waited_for]}"
    if longest_ms == tokenize_ms:
        return f"reading and tokenizing it took {duration(tokenize_ms)}"
    if record.migrations and not record.migrations[0].output_tokens:
        return f"worker {record.migrations[0].from_worker} failed it, and it had to start again"
    own = record.misses.total if record.misses else record.prompt_tokens
    ahead = sum(each.prefill_tokens for each in record.candidates if each.worker == record.chosen)
    if ahead > own:
        return f"worker {record.chosen} had {ahead:,} tokens of other prompts to prefill first"
    return f"worker {record.chosen} took {duration(longest_ms)} to start it, with {own:,} tokens to prefill"


def _move(record: Explanation) -> str | None:
    if not record.migrations:
        return None
    move = record.migrations[0]
    left = f"It had to leave worker {move.from_worker} after {counted(move.output_tokens, 'token')}"
    return f"{left} because {meaning_of(f'worker_{move.reason}')}, and worker {record.worker} finished it."


def _miss(record: Explanation) -> str | None:
    """Return a sentence on the largest cause of a request's miss, or None if that is small."""
    if (misses := record.misses) is None:
        return None
    cause = max((name for name in CAUSES if name != "tail"), key=lambda name: getattr(misses, name))
    if getattr(misses, cause) < _NOTABLE_SHARE * record.prompt_tokens:
        return None
    if cause == "elsewhere" and (other := record.elsewhere):
        reason = f"worker {other.worker} had them, but {_passed_over(other.reason)}"
    elif cause == "new" and (waste := record.waste):
        reason = f"{waste.tokens:,} of them repeat an earlier prompt, but after a difference in {waste.place}"
    elif cause == "new" and (end := record.match_end) and end.token:
        reason = f"the prompt is new from {_position(end)}"
    elif cause == "new":
        reason = "no worker is known to have seen this prompt before"
    elif cause == "unusable":
        reason = "a worker held them, but not the model's windows or states at their end"
        reason += f". {record.hybrid_remedy.removesuffix('.')}" if record.hybrid_remedy else ""
    elif cause == "disabled":
        reason = f"prefix caching is off on worker {record.chosen}"
    elif cause == "evicted":
        reason = "they had been evicted since they were last used"
    else:
        reason = f"worker {record.chosen} no longer had what the router expected"
    return f"It missed the cache for {misses.total:,} of {record.prompt_tokens:,} prompt tokens: {reason}."


def _success(record: Explanation) -> str:
    took = f"worker {record.worker} served it in {duration(record.duration_ms or 0)}"
    if record.misses is None or not record.prompt_tokens:
        return f"Nothing went wrong: {took}."
    share = 1 - record.misses.total / record.prompt_tokens
    about = "an estimated " if record.estimated else ""
    return f"Nothing went wrong: {took}, with {about}{share:.0%} of its prompt cached."


def _split(split: SplitChoice, *, is_dry_run: bool) -> str:
    sentences = [f"If it were sent now: {split.message}" if is_dry_run else split.message]
    if split.prefill_worker is not None:
        sentences.append(f"Its prefill went to worker {split.prefill_worker}.")
    if split.in_place_ms is not None and split.split_ms is not None:
        in_place, apart = duration(split.in_place_ms), duration(split.split_ms)
        sentences.append(f"The cost was put at {in_place} in place and {apart} split.")
    return " ".join(sentences)


def _position(end: MatchEnd) -> str:
    if end.place in (None, PLAIN_PLACE):
        return f"token {end.token:,}"
    through = "" if end.through_place == end.place else f" to {end.through_place}"
    count = "" if end.message is None or end.through_message is None else f" of {end.num_messages}"
    return f"token {end.token:,}, {'probably ' * end.is_approximate}in {end.place}{through}{count}"


def _passed_over(reason: str) -> str:
    return _PASSED_OVER.get(reason, f"it was {reason}")
