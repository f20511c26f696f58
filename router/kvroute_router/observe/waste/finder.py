"""Decides which prompts are examined for waste, within a budget of CPU, and tallies what is found."""

import math
from collections.abc import Callable

from kvroute_protocols.apis.outline import MAX_PARTS, PLAIN_PLACE, Outline
from kvroute_protocols.messages import Message
from kvroute_router.observe.explanation import Summary, WastedPrefill
from kvroute_router.observe.placement import Placement
from kvroute_router.observe.places import Layout
from kvroute_router.observe.waste.repeats import Difference, find_repeat
from kvroute_router.observe.waste.report import Cause, Waste, WasteTally, advice_for
from kvroute_router.observe.waste.saving import saved_tokens
from kvroute_router.observe.waste.sketches import Chunks, RecentSketches, Sketch, Sketcher
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import RequestTrace
from kvroute_router.text.model import TextModel

MIN_PROMPT_TOKENS, _MIN_SAVED_TOKENS = 128, 32
# A prompt is compared with others if its new tokens make it this many times as long. A healthy conversation
# is only remembered, each time that it has grown so much, and most of its turns cost nothing.
GROWTH = 1.1
# The share of a core that examining may take, and how much may be saved up. Hearing peers may take as much.
CORE_SHARE, BURST_S = 0.02, 0.5
# Costs are reckoned from sizes, since the pipeline's tests run on a virtual clock. These are as measured.
_SKETCH_S, _CUT_BYTE_S, _CHUNK_S, _COMPARED_CHUNK_S, _READ_TOKEN_S = 50e-6, 15e-9, 0.1e-6, 0.5e-6, 0.1e-6
_HEARD_CHUNK_S = 0.02e-6
# A router that has heard no other sends a sketch only this often, so that one which starts will learn of it.
_HAIL_EVERY_S = 10.0


def is_worth_remembering(new: range) -> bool:
    """Return whether a prompt's `new` tokens take it past a power of GROWTH."""
    if new.stop < MIN_PROMPT_TOKENS or not new:
        return False
    return not new.start or int(math.log(new.stop, GROWTH)) > int(math.log(new.start, GROWTH))


class _Budget:
    """Seconds of CPU. It may go into debt, so that a long prompt is as likely to be taken as a short one."""

    def __init__(self) -> None:
        self.left_s, self._at_s = BURST_S, -math.inf

    def has_any(self, now: float) -> bool:
        self.left_s = min(BURST_S, self.left_s + CORE_SHARE * max(0.0, now - self._at_s))
        self._at_s = max(self._at_s, now)
        return self.left_s > 0


class WasteFinder:
    """Is told of each request that was prefilled, and of the sketches that other routers have made."""

    def __init__(self, router_id: int, tell_peers: Callable[[Message], None], *, has_siblings: bool) -> None:
        self._router_id, self._tell_peers = router_id, tell_peers
        self._sketcher, self.recent = Sketcher(router_id), RecentSketches()
        self._budget, self._peers_budget = _Budget(), _Budget()
        self.tally = WasteTally()
        self.has_peers, self._hails_at_s = has_siblings, -math.inf

    def on_sketch(self, sketch: Sketch, now: float) -> None:
        if sketch.router != self._router_id and self._peers_budget.has_any(now):
            self.has_peers = True
            self._peers_budget.left_s -= _SKETCH_S / 4 + _HEARD_CHUNK_S * len(sketch.digests) / 4
            self.recent.add(sketch)

    def add(
        self, trace: RequestTrace, placement: Placement, summary: Summary, text: TextModel | None
    ) -> None:
        """Count a request that was prefilled and has ended, and note any waste in its summary."""
        assert summary.misses is not None and summary.match_end is not None
        request, outline, now = trace.request, trace.request.outline, trace.ended_at_s or 0.0
        prefill = self.tally.add_prefill(owner := (request.tenant, trace.model), summary.misses.total, now)
        # The worker may have had more than the router knew of.
        new = range(summary.match_end.token, placement.cacheable_tokens)
        is_cached = placement.prefix_caching and not request.bypasses_cache
        if outline is None or not (is_cached and is_worth_remembering(new)):
            return
        is_suspect = new.stop >= GROWTH * new.start
        prefill.suspect += is_suspect * len(new)
        if not self._budget.has_any(now) or not (outline.is_plain or 0 < len(outline.parts) <= MAX_PARTS):
            return
        cut_bytes = self._sketcher.cut_bytes
        chunks = self._sketcher.chunks_of(request, outline, trace.model, trace.output_tokens)
        cut_bytes = self._sketcher.cut_bytes - cut_bytes
        self._budget.left_s -= _SKETCH_S + _CUT_BYTE_S * cut_bytes + _CHUNK_S * len(chunks.digests)
        if is_suspect:
            prefill.examined += len(new)
            tokens, causes = self._examine(request, outline, text, chunks, new, placement.block_size)
            # An estimated prompt's misses are restated in the engine's tokens.
            tokens = tokens * summary.prompt_tokens // request.num_prompt_tokens
            if tokens >= _MIN_SAVED_TOKENS:
                waste = Waste(tokens=tokens, causes=causes, example=request.request_id, seen_at_s=now)
                self.tally.add_waste(owner, waste, now)
                summary.waste = WastedPrefill(tokens, causes[0].place, advice_for(causes))
        self.recent.add(chunks.sketch)
        if self.has_peers or now >= self._hails_at_s:
            self._hails_at_s = now + _HAIL_EVERY_S
            self._tell_peers(chunks.sketch)

    def _examine(
        self,
        request: TokenRequest,
        outline: Outline,
        text: TextModel | None,
        chunks: Chunks,
        new: range,
        block_size: int,
    ) -> tuple[int, tuple[Cause, ...]]:
        """Return how many tokens the prompt has wasted, and why."""
        candidates = self.recent.like(chunks)
        compared = sum(max(len(chunks.digests), len(each.digests) // 4) for each in candidates)
        self._budget.left_s -= _SKETCH_S + _COMPARED_CHUNK_S * compared
        if (repeat := find_repeat(chunks, outline, candidates)) is None:
            return 0, ()
        layout = None if outline.is_plain else Layout(request, outline, text)
        self._budget.left_s -= _SKETCH_S + (_READ_TOKEN_S * request.num_prompt_tokens if layout else 0)
        causes = tuple(_cause(chunks, outline, each) for each in repeat.differences)
        return saved_tokens(chunks, outline, repeat, layout, new, block_size), causes


def _cause(chunks: Chunks, outline: Outline, difference: Difference) -> Cause:
    """Name a difference's place as its client would."""
    kind, part, chunk = difference
    if kind == "changed_tools" or (not outline.is_plain and part in outline.tools):
        return Cause(kind, "tools")
    run = chunks.of_part(part)
    offset_bytes, size_bytes = sum(chunks.sizes[run.start : chunk]), sum(chunks.sizes[run.start : run.stop])
    place = PLAIN_PLACE if outline.is_plain else outline.place(part)
    return Cause(kind, place, offset_bytes, offset_bytes / max(1, size_bytes))
