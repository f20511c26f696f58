"""What the lifecycle and a carrier know of each other.

A carrier takes a request to the worker that it is given, and reports what happens there. It never places,
books, counts tries, blames or records.
"""

from typing import Protocol

import msgspec

from kvroute_router.core.load.booking import Booking
from kvroute_router.core.policy.decision import Decision
from kvroute_router.core.retry import AttemptFailure
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.request.trace import RequestTrace, ResumeMethod


class Unmovable(msgspec.Struct, frozen=True):
    """Why a reply cannot go on elsewhere: one of a few words, and a sentence for the client."""

    reason: str
    message: str


class Attempt(Protocol):
    """One try on one worker. Once it is over, reports are ignored."""

    member: Member
    booking: Booking
    decision: Decision
    # The worker that prefills for `member`, until it has done so.
    prefill_member: Member | None
    # Its booking, which stays here after that.
    prefill_booking: Booking | None

    def on_prefilled(self, cached_tokens: int | None, seq: int, *, sends_again: bool = True) -> None:
        """Report that the prefill worker has the blocks, as of its event batch `seq`.

        With `sends_again`, a `send` follows, for the decode leg.
        """

    def expect_no_tokens(self) -> None:
        """Report that the reply will come all at once."""

    def on_tokens(self, count: int, cached_tokens: int | None = None, seq: int = 0) -> None: ...

    def on_continued(self, method: ResumeMethod) -> None:
        """Report that this attempt has added to the output of an earlier one."""

    def on_usage(
        self, cached_tokens: int | None, output_tokens: int | None, prompt_tokens: int | None = None
    ) -> None:
        """Report an engine's own counts for the whole reply, where it gave them."""

    def on_failed(self, failure: AttemptFailure) -> bool:
        """Report a failure. Return False if the engine's own answer is to be passed on after all."""


class Carrier(Protocol):
    """Takes a request to a worker, and its reply back."""

    def send(self, attempt: Attempt) -> None: ...

    def shrink(self) -> None:
        """Let go of what the request can do without, since it may wait for long."""

    def abort(self) -> None:
        """End the attempt, and stop its worker if that is still at work."""

    def output_so_far(self) -> bytes | Unmovable:
        """Return the packed token ids that would join the prompt in another attempt."""

    def on_ended(self, trace: RequestTrace, attempt: Attempt | None) -> None:
        """Clean up, since the request has ended. `attempt` is the one that was under way, if any was."""


class Observer(Protocol):
    """Is told of placements and endings, and never raises."""

    def on_placed(self, trace: RequestTrace) -> None:
        """Note that `trace.decision` has been set, or replaced."""

    def on_ended(self, trace: RequestTrace) -> None: ...
