"""For one shape of request: whether our tokens are those that the engine gives, and those it serves."""

from collections.abc import Callable, Container

import msgspec

from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.request.token_request import TokenSource

AGREEMENTS_TO_TRUST = 2
# One difference shows that agreement can be luck, so far more is then needed.
AGREEMENTS_AFTER_DIFFERENCE = 20
SAMPLE_INTERVAL_S = 15.0
# Events can be late, or a prompt evicted at once, so a single prompt that they do not show proves nothing.
UNSEEN_TO_DOUBT = 2

RENDER_REMEDY = "If it is vLLM, start it with --enable-scale-out, so that kvroute can ask it for the prompt."
SERVED_OTHERWISE = f"The engine served other tokens than were expected of such a request. {RENDER_REMEDY}"
DIFFERS = (
    "The router's tokens differ from the engine's for such a request, so the engine is asked. If that is so "
    "for plain chats, give kvroute the engine's MODEL and --chat-template to save the round trip."
)


class Trust:
    def __init__(self) -> None:
        self.has_differed = False
        self.is_comparing = False
        # The engine has served such a prompt as it was tokenized; or, lately, has not.
        self.is_proved = False
        self.is_doubted = False
        self._agreements = 0
        self._unseen = 0
        self._sample_at_s = 0.0

    @property
    def is_local(self) -> bool:
        """Whether the router's own tokens may be used without asking."""
        return self._agreements >= (AGREEMENTS_AFTER_DIFFERENCE if self.has_differed else AGREEMENTS_TO_TRUST)

    def wants_comparison(self, now: float) -> bool:
        is_new = not self.has_differed and not self.is_local
        return not self.is_comparing and (is_new or now >= self._sample_at_s)

    def on_compared(self, agrees: bool | None, now: float) -> None:
        """None if the engine could not be asked."""
        self.is_comparing, self._sample_at_s = False, now + SAMPLE_INTERVAL_S
        if agrees:
            self._agreements += 1
        elif agrees is not None:
            self._agreements, self.has_differed = 0, True

    def on_served_as_said(self) -> None:
        self.is_proved, self.is_doubted, self._unseen = True, False, 0

    def on_served_otherwise(self, *, is_certain: bool) -> None:
        self._unseen += 1
        self.is_doubted |= is_certain or self._unseen >= UNSEEN_TO_DOUBT


class PromptTokens(msgspec.Struct, kw_only=True):
    """A request's tokens, and what is claimed for them."""

    tokens: bytes
    source: TokenSource
    # Why they are an estimate, or why the engine had to be asked; and what would help.
    note: str = ""
    message_ends: Callable[[], list[int]] | None = None
    # None if nothing that the engine reports can be compared with them.
    trust: Trust | None = None
    # The engines that should make them. What any other serves says nothing about the shape.
    witnesses: Container[Member] = ()
    # Asks the engine about the router's own tokens after all, and passes the fault on if they agree.
    recheck: Callable[[bool], None] | None = None

    def on_served_otherwise(self, *, is_certain: bool) -> None:
        if self.recheck is not None:
            self.recheck(is_certain)
        elif self.trust is not None:
            self.trust.on_served_otherwise(is_certain=is_certain)
