"""Holds a request's tokens to what the engine reports once it has served them: its usage, and its events."""

import asyncio
import logging

import numpy as np
from msgspec.structs import replace

from kvroute_protocols.blocks import hash_blocks, reusable_blocks, root_id
from kvroute_router.core.load.booking import Booking
from kvroute_router.core.placer import Placer
from kvroute_router.pipeline.lifecycle.carrier import Attempt
from kvroute_router.pipeline.prompts.agreement import SERVED_OTHERWISE
from kvroute_router.pipeline.prompts.prompt_tokens import PromptTokens
from kvroute_router.pipeline.request.trace import RequestTrace

# The waits between looks for a prompt's events, which can trail the reply.
EVENT_WAITS_S = (0.02, 0.1, 0.5)
# So that a late timer leaves no moment without credit.
_OVERLAP_S = 0.02
logger = logging.getLogger(__name__)


class Confirmations:
    """Credits a prompt that an exact engine has served until its events show it.

    If they never do, the engine made other tokens of the request than expected, or does not report salts. The
    placement is then remembered like an approximate one, so a conversation still stays on its engine.
    """

    def __init__(self, placer: Placer) -> None:
        self.unconfirmed = 0
        # Prompts of which an engine has made other tokens than the router expected.
        self.misread = 0
        self._placer = placer

    def on_served(self, prompt: PromptTokens, trace: RequestTrace, attempt: Attempt) -> None:
        """Compare the prompt with the engine's count now, and with its events once they have come."""
        booking = attempt.prefill_booking or attempt.booking
        doubt = " ".join(attempt.member.token_doubt or ())
        # After a move, the engine's prompt may hold output too.
        is_comparable = prompt.agreement is not None and not trace.migrations
        agreement = prompt.agreement if is_comparable and attempt.member in prompt.matching_engines else None
        if is_comparable and trace.outcome == "ok" and trace.prompt_tokens:
            if trace.prompt_tokens != trace.request.num_prompt_tokens:
                if agreement:
                    prompt.on_mismatch(is_certain=True)
                agreement, doubt = None, doubt or SERVED_OTHERWISE
            elif agreement:
                agreement.has_same_count = True
                if booking.worker.approximate:
                    agreement.on_match()
        if trace.outcome == "ok" and trace.prompt_tokens and not trace.migrations:
            self._learn_count(prompt, trace, attempt)
        if doubt:
            trace.request = replace(trace.request, opaque=True, tokens="estimate", tokens_note=doubt)
        if trace.request.tokens_note == SERVED_OTHERWISE:
            self.misread += 1
            if self.misread.bit_count() == 1:
                request_id = trace.request.request_id
                logger.warning("Request %s (%d such so far): %s", request_id, self.misread, SERVED_OTHERWISE)
        if agreement or not booking.prompt.opaque:
            self._look_for_events(booking, prompt if agreement else None)
        if attempt.prefill_booking is not None and not booking.prompt.opaque:
            self._look_for_events(attempt.booking, None)

    def _learn_count(self, prompt: PromptTokens, trace: RequestTrace, attempt: Attempt) -> None:
        """Remember a miscounted prompt at its true length, which its next turn will have too."""
        booking, count = attempt.booking, trace.prompt_tokens
        if not count or not prompt.learn_count or count == prompt.num_tokens or booking.worker.gone:
            return
        if prompt.source != "estimate" and attempt.member not in prompt.matching_engines:
            return
        tokens, placer = prompt.learn_count(count), self._placer
        until_s = asyncio.get_running_loop().time() + placer.settings.router_ttl_secs
        for (base, size, adapter), ids in booking.prompt.chains.items():
            if ids == booking.ids:
                corrected = hash_blocks(root_id(base, size, trace.request.salt, adapter), tokens, size)
                placer.unconfirmed.remember(booking.worker.row, corrected, until_s)

    def _look_for_events(self, booking: Booking, checked: PromptTokens | None, looks: int = 0) -> None:
        """Check that a served prompt is in the index. If it stays missing, remember the placement."""
        worker, prompt, placer = booking.worker, booking.prompt, self._placer
        if worker.gone or worker.approximate or not (prompt.chains and worker.card.prefix_caching):
            return
        loop, size = asyncio.get_running_loop(), worker.card.block_size
        now = loop.time()
        indexed = placer.survey(prompt, np.array([worker.row]), now).indexed_tokens[0]
        if indexed >= reusable_blocks(prompt.num_tokens, size) * size:
            if indexed and checked and checked.agreement:
                checked.agreement.on_match()
            return
        if looks < len(EVENT_WAITS_S):
            placer.unconfirmed.remember(worker.row, booking.ids, now + EVENT_WAITS_S[looks] + _OVERLAP_S)
            loop.call_later(EVENT_WAITS_S[looks], self._look_for_events, booking, checked, looks + 1)
            return
        placer.unconfirmed.remember(worker.row, booking.ids, now + placer.settings.router_ttl_secs)
        if checked:
            checked.on_mismatch(is_certain=False)
        self.unconfirmed += 1
        if self.unconfirmed.bit_count() == 1:
            logger.warning(
                "The events of %s do not show a prompt that it has served (%d such so far), so the placement "
                "is remembered instead. If this goes on, `kvroute doctor` looks for the cause.",
                worker.card.engine_url,
                self.unconfirmed,
            )
