"""The part of the verdict that follows from what clients got: errors, refusals, silence and slow replies."""

from collections.abc import Iterator

from kvroute_router.observe.overview import Level, Overview, Problem
from kvroute_router.observe.traffic import Traffic, Unserved
from kvroute_router.observe.why import WAITS_FOR
from kvroute_router.observe.wording import be, counted, duration, quoted
from kvroute_router.settings.placement import PlacementSettings

# Shares of the last minute's calls. Any failure is a warning, and so is any refusal for a key's limit.
FAILING_SHARE = 0.01
REFUSED_SHARE = 0.05
# Of calls whose clients gave up: the share that is a warning, and with errors, the share that is a failure.
GAVE_UP_SHARE, LET_DOWN_SHARE = 0.05, 0.25
# Of the calls that were served.
SLOW_SHARE = 0.1
# Fewer clients than this may be chance, so they make no failure, and single out no model or tenant.
MIN_CLIENTS = 3
LONG_WAIT_S = 2.0


def client_problems(overview: Overview, targets: PlacementSettings) -> Iterator[Problem]:
    """Yield a problem for each way in which clients were let down in the last minute, or are now."""
    minute = overview.last_minute
    # A busy model or tenant must not hide a quiet one that fares badly.
    parts = [(f" for {quoted(each.name)}", each.last_minute) for each in overview.models]
    parts += [(f" of the tenant {quoted(each.name)}", each.last_minute) for each in overview.tenants]
    yield from (failing := list(_failing_models(overview)))
    yield from _unserved(overview)
    names = {each.model for each in failing}
    told = sum(_given_up(each.last_minute) for each in overview.models if each.name in names)
    for whose, traffic in [("", minute), *parts]:
        left = _given_up(traffic)
        if left > told and left > GAVE_UP_SHARE * traffic.requests and left >= (MIN_CLIENTS if whose else 1):
            who = f"{left:,} of {counted(traffic.requests, 'client')}{whose}"
            yield Problem("warning", "gave_up", f"{who} gave up waiting in the last minute.")
            break
    for whose, traffic in [("", minute), *parts]:
        if traffic.slow > SLOW_SHARE * traffic.served and traffic.slow >= (MIN_CLIENTS if whose else 1):
            slow = f"{traffic.slow:,} of {counted(traffic.served, 'served request')}{whose}"
            text = (
                f"{slow} {be(traffic.slow, past=True)} slow in the last minute. {_against(traffic, targets)}"
            )
            yield Problem("warning", "slow", text.rstrip())
            break
    yield from _waiting(overview)


def _given_up(traffic: Traffic) -> int:
    # Clients that leave at once are normal, unless they are all there is.
    is_all = not traffic.served and traffic.gave_up + traffic.left_early >= MIN_CLIENTS
    return traffic.gave_up + traffic.left_early * is_all


def _failing_models(overview: Overview) -> Iterator[Problem]:
    """Yield a problem for each model that has workers, and yet lets many of its clients down."""
    for model in overview.models:
        traffic = model.last_minute
        unanswered = 0 if traffic.served else model.unanswered
        let_down, calls = traffic.errors + _given_up(traffic) + unanswered, traffic.requests + unanswered
        if model.state == "ready" and let_down >= max(MIN_CLIENTS, LET_DOWN_SHARE * calls):
            ways = (
                (traffic.errors, "failed"),
                (_given_up(traffic), "had clients that gave up"),
                (unanswered, "still wait for an answer"),
            )
            served = f"served {traffic.served:,} of {counted(calls, 'request')} in the last minute"
            how = ", and ".join(f"{count:,} {words}" for count, words in ways if count)
            yield Problem("failure", "served", f"The model {quoted(model.name)} {served}: {how}.", model.name)


def _unserved(overview: Overview) -> Iterator[Problem]:
    """Yield a problem if calls failed, and one if many were refused."""
    minute = overview.last_minute

    def sentence(count: int, verb: str, groups: list[Unserved]) -> str:
        text = f"{count:,} of {counted(minute.requests, 'request')} {verb} in the last minute"
        if not groups:
            return f"{text}."
        first = groups[0]
        alike = [each for each in groups if (each.status, each.code) == (first.status, first.code)]
        share = "" if (most := sum(each.count for each in alike)) == count else f", {most:,} of them"
        return f"{text}{share} because {first.meaning} ({first.status}{_whose(first)})."

    if minute.errors:
        level: Level = "failure" if minute.errors >= FAILING_SHARE * minute.requests else "warning"
        yield Problem(level, "errors", sentence(minute.errors, "failed", overview.unserved))
    refusals = [each for each in overview.unserved if each.status < 500]
    if minute.rejected <= REFUSED_SHARE * minute.requests:
        refusals = [each for each in refusals if each.status == 429]
    if refusals or minute.rejected > REFUSED_SHARE * minute.requests:
        verb = f"{be(minute.rejected, past=True)} refused"
        yield Problem("warning", "rejected", sentence(minute.rejected, verb, refusals))


def _whose(group: Unserved) -> str:
    if group.unknown_models:
        return f", for {', '.join(map(quoted, group.unknown_models))}"
    return f", to the tenant {quoted(group.tenant)}" if group.tenant and group.status == 429 else ""


def _against(traffic: Traffic, targets: PlacementSettings) -> str:
    """Return a sentence that sets the latency that is most to blame against its target, if it was sampled."""
    ttft_ms, tpot_ms = targets.target_ttft_ms, targets.target_tpot_ms
    for what, seen_ms, target_ms in (
        ("median time to the first token", traffic.ttft_p50_ms, ttft_ms),
        ("median time per token", traffic.tpot_p50_ms, tpot_ms),
        ("p99 of the time to the first token", traffic.ttft_p99_ms, ttft_ms),
    ):
        if seen_ms and target_ms and seen_ms > target_ms:
            return f"The {what} is {duration(seen_ms)}, and its target is {duration(target_ms)}."
    if traffic.duration_p99_ms is None:
        return ""
    return f"The longest took about {duration(traffic.duration_p99_ms)}."


def _waiting(overview: Overview) -> Iterator[Problem]:
    """Yield a problem for a long queue, for requests without a worker, and for those that are overdue."""
    # Batch work is meant to wait. The longest wait comes first.
    groups = [each for each in overview.waiting if each.priority != "batch"]
    queued = next((each for each in groups if each.reason in WAITS_FOR), None)
    if queued is not None and queued.longest_s > LONG_WAIT_S:
        count, need = overview.queued_requests, WAITS_FOR[queued.reason]
        oldest = f"The oldest has waited {duration(1000 * queued.longest_s)} for {need}."
        yield Problem("warning", "waiting", f"{counted(count, 'request')} {be(count)} in the queue. {oldest}")
    for reason, words in (
        ("worker", "between workers, after losing one"),
        ("answer", "at a worker, and long overdue for an answer"),
        ("tokens", "far behind the target for the time per token"),
    ):
        if alike := [each for each in groups if each.reason == reason]:
            count, oldest = sum(each.count for each in alike), duration(1000 * alike[0].longest_s)
            text = f"{counted(count, 'open request')} {be(count)} {words}. The oldest came {oldest} ago."
            yield Problem("warning", "waiting", text)
