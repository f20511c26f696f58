"""Tracks whether the router makes the same tokens of a request as the engine does."""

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


class TokenizerAgreement:
    """The evidence for one shape of request: from asking the engine, and from what it has then served."""

    def __init__(self) -> None:
        self.has_differed = False
        self.is_comparing = False
        # The engine has served such a prompt as it was tokenized; or, lately, has not.
        self.is_proved = False
        self.is_doubted = False
        # The engine has reported the same number of tokens for such a prompt.
        self.has_same_count = False
        self._agreements = 0
        self._unseen = 0
        self._sample_at_s = 0.0

    @property
    def is_local(self) -> bool:
        """Whether the router's own tokens may be used without asking."""
        return self._agreements >= (AGREEMENTS_AFTER_DIFFERENCE if self.has_differed else AGREEMENTS_TO_TRUST)

    def wants_comparison(self, now: float) -> bool:
        """Return whether this request's tokens should be compared with the engine's."""
        is_new = not self.has_differed and not self.is_local
        return not self.is_comparing and (is_new or now >= self._sample_at_s)

    def on_compared(self, agrees: bool | None, now: float) -> None:
        """Record a comparison. `agrees` is None if the engine could not be asked."""
        self.is_comparing, self._sample_at_s = False, now + SAMPLE_INTERVAL_S
        if agrees:
            self._agreements += 1
        elif agrees is not None:
            self._agreements, self.has_differed = 0, True

    def on_match(self) -> None:
        """Record that the engine has served a prompt with the tokens that we expected."""
        self.is_proved, self.is_doubted, self._unseen = True, False, 0

    def on_mismatch(self, *, is_certain: bool) -> None:
        """Record that it has served other tokens, or that its events do not show the expected ones."""
        self._unseen += 1
        self.is_doubted |= is_certain or self._unseen >= UNSEEN_TO_DOUBT
