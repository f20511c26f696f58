"""What follows each kind of failed attempt."""

from typing import Literal

import msgspec

FailureKind = Literal[
    "invalid",
    "lost",
    "busy",
    "draining",
    "handed_over",
    "overloaded",
    "missing",
    "transfer",
    "handoff",
    "refused",
    "gone",
    "unreachable",
    "reset",
    "no_sockets",
    "diverged",
    "engine",
]
# With "time", the request pauses and tries again until the failover timeout.
Budget = Literal["retries", "moves", "time", "none"]
# With "sideline", one failure is enough to rest every rank at the worker's URL.
Blame = Literal["never", "now", "sideline", "if_another_succeeds"]
Leg = Literal["prefill", "decode"]


class AttemptFailure(msgspec.Struct, frozen=True):
    """Why an attempt failed. It is never on the bus, so kinds can be added freely."""

    kind: FailureKind
    message: str
    # An engine's own answer, which the client gets if no engine that is yet untried can take the request.
    has_answer: bool = False
    # Whose failure it is, in a split attempt. By default it is the prefill worker's until that has answered.
    leg: Leg | None = None


class RetryLimits(msgspec.Struct, frozen=True, kw_only=True):
    """How often a request may be sent again, and how long it may wait for a worker to move to."""

    moves: int
    retries: int = 8
    # From a failure to the next token.
    failover_timeout_s: float = 30.0


class Rule(msgspec.Struct, frozen=True):
    """How one kind of failure is treated."""

    # What another attempt is charged to.
    budget: Budget
    blame: Blame = "never"
    # Otherwise the same worker is tried again only when no other is left.
    keeps_worker: bool = False
    # Its name in explanations and error codes, if that is not its kind.
    reported_as: str = ""
    # The worker has no room, which a reply that has begun waits for.
    is_refusal: bool = False


_RULES: dict[FailureKind, Rule] = {
    # The request's own fault, which ends it.
    "invalid": Rule("none"),
    # The bus lost a message, so the worker, which has the cache, is still the best place.
    "lost": Rule("retries", keeps_worker=True),
    # Our worker turned the request away; or it began the reply and then had to stop.
    "busy": Rule("retries", is_refusal=True),
    "draining": Rule("retries", is_refusal=True),
    "handed_over": Rule("moves", reported_as="draining"),
    # An outside engine turned the request away; or lacks the stored response that it continues.
    "overloaded": Rule("moves", reported_as="busy", is_refusal=True),
    "missing": Rule("none"),
    "transfer": Rule("moves"),
    # The blocks did not get from one outside engine to the other; or one will not do its leg.
    "handoff": Rule("moves", "if_another_succeeds", reported_as="transfer"),
    "refused": Rule("moves", reported_as="transfer"),
    # It went silent, or its connection broke.
    "gone": Rule("moves", "now"),
    # No connection was made, so the request cannot be the cause.
    "unreachable": Rule("time", "sideline", reported_as="gone"),
    # The connection was reset with the request unread, as by a process that has been killed and still exits.
    "reset": Rule("retries", "now", reported_as="gone"),
    # This router could not open a connection, which is no fault of the engine's.
    "no_sockets": Rule("time", keeps_worker=True),
    # One way of continuing a reply did not work. The carrier may know another.
    "diverged": Rule("retries", keeps_worker=True),
    # It reported an error. So would every worker, if the request is the cause.
    "engine": Rule("moves", "if_another_succeeds"),
}


def kind_of_status(status: int) -> FailureKind | None:
    """Return the failure that an engine's HTTP status stands for, if another engine may do better."""
    if status in (429, 503):
        return "overloaded"
    return "engine" if status in (500, 502, 504) else None


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    """Whether a request is tried again, at what cost, and who is blamed."""

    tries_again: bool
    budget: Budget
    blame: Blame
    keeps_worker: bool
    # New requests are held back, so that this one gets the next place that a worker has.
    goes_first: bool
    reason: str


def after_failure(
    failure: AttemptFailure,
    retries: int,
    moves: int,
    limits: RetryLimits,
    *,
    has_begun: bool,
    has_fallback: bool,
) -> Verdict:
    """Decide what follows a failure. With `has_fallback`, a decode worker can do a failed prefill itself."""
    rule = _RULES[failure.kind]
    budget = "retries" if has_fallback else rule.budget
    if goes_first := has_begun and rule.is_refusal:
        budget = "time"
    has_budget = {"retries": retries < limits.retries, "moves": moves < limits.moves}.get(budget, True)
    # Where nothing may move, no other worker ever gets to show whose fault it was.
    is_sole_witness = rule.blame == "if_another_succeeds" and not limits.moves and not failure.has_answer
    return Verdict(
        tries_again=has_budget and failure.kind != "invalid",
        budget=budget,
        blame="now" if is_sole_witness else rule.blame,
        keeps_worker=rule.keeps_worker,
        goes_first=goes_first,
        reason=rule.reported_as or failure.kind,
    )
