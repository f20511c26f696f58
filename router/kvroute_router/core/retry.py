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
    "gone",
    "engine",
]
Budget = Literal["retries", "moves", "none"]
Blame = Literal["never", "now", "if_another_succeeds"]


class AttemptFailure(msgspec.Struct, frozen=True):
    """Never on the bus, so kinds can be added freely."""

    kind: FailureKind
    message: str
    # An engine's own answer, which the client gets if no engine that is yet untried can take the request.
    has_answer: bool = False


class RetryLimits(msgspec.Struct, frozen=True, kw_only=True):
    moves: int
    retries: int = 8


class Rule(msgspec.Struct, frozen=True):
    # What another attempt is charged to.
    budget: Budget
    blame: Blame = "never"
    # Otherwise the same worker is tried again only when no other is left.
    keeps_worker: bool = False
    # Its name in explanations and error codes, if that is not its kind.
    reported_as: str = ""


_RULES: dict[FailureKind, Rule] = {
    # The request's own fault, which ends it.
    "invalid": Rule("none"),
    # The bus lost a message, so the worker, which has the cache, is still the best place.
    "lost": Rule("retries", keeps_worker=True),
    # Our worker turned the request away; or it began the reply and then had to stop.
    "busy": Rule("retries"),
    "draining": Rule("retries"),
    "handed_over": Rule("moves", reported_as="draining"),
    # An outside engine turned the request away; or lacks the stored response that it continues.
    "overloaded": Rule("moves", reported_as="busy"),
    "missing": Rule("none"),
    "transfer": Rule("moves"),
    # It went silent, or its connection broke.
    "gone": Rule("moves", "now"),
    # It reported an error. So would every worker, if the request is the cause.
    "engine": Rule("moves", "if_another_succeeds"),
}


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    tries_again: bool
    budget: Budget
    blame: Blame
    keeps_worker: bool
    reason: str


def after_failure(
    failure: AttemptFailure, retries: int, moves: int, limits: RetryLimits, *, has_fallback: bool = False
) -> Verdict:
    """`has_fallback` is for a prefill worker's failure, when the decode worker may do the prefill itself."""
    rule = _RULES[failure.kind]
    budget = "retries" if has_fallback else rule.budget
    has_budget = {"retries": retries < limits.retries, "moves": moves < limits.moves, "none": True}[budget]
    # Where nothing may move, no other worker ever gets to show whose fault it was.
    is_sole_witness = rule.blame != "never" and not limits.moves and not failure.has_answer
    return Verdict(
        tries_again=has_budget and failure.kind != "invalid",
        budget=budget,
        blame="now" if is_sole_witness else rule.blame,
        keeps_worker=rule.keeps_worker,
        reason=rule.reported_as or failure.kind,
    )
