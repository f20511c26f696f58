"""Works out how many tokens a prompt would have found cached, had it not differed where it does."""

from collections.abc import Callable
from functools import partial

from kvroute_protocols.apis.outline import Outline
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_router.observe.places import Layout
from kvroute_router.observe.waste.chunks import MEAN_CHUNK_BYTES
from kvroute_router.observe.waste.repeats import Repeat
from kvroute_router.observe.waste.sketches import Chunks


def saved_tokens(
    chunks: Chunks, outline: Outline, repeat: Repeat, layout: Layout | None, new: range, block_size: int
) -> int:
    """Return how many of the `new` tokens would have been cached. A plain prompt needs no layout."""
    token_before: Callable[[int, int], int] = (
        partial(_plain_token, chunks) if layout is None else partial(_token, chunks, layout)
    )
    # A change spoils the whole chunk that it is in, of which on average half is the same on either side.
    last_part = chunks.part_of(repeat.end - 1)
    ends_within_part = repeat.end < chunks.of_part(last_part).stop
    if layout is None or ends_within_part:
        end = token_before(
            repeat.end, min(MEAN_CHUNK_BYTES, sum(chunks.sizes[repeat.end : repeat.end + 1])) // 2
        )
    else:
        later = (span.start for part, span in layout.spans.items() if part > last_part)
        end = new.stop if (start := min(later, default=None)) is None else layout.token_at(start)
    if repeat.is_later_turn:
        end += min(repeat.earlier.output_tokens, _reply_tokens(outline, layout, last_part + 1))

    # A value that is moved to the end still has to be computed there.
    with_values = {each.part for each in repeat.differences if each.kind == "changing_value"}
    moved = 0
    for gap in repeat.gaps():
        if (part := chunks.part_of(gap.start)) in with_values:
            last = min(gap.stop, chunks.of_part(part).stop) - 1
            first = token_before(gap.start, MEAN_CHUNK_BYTES)
            moved += max(0, token_before(last, chunks.sizes[last]) - max(first, new.start))
    return max(0, min(end - moved, new.stop) // block_size * block_size - new.start)


def _plain_token(chunks: Chunks, chunk: int, offset: int) -> int:
    return (sum(chunks.sizes[:chunk]) + offset) // TOKEN_BYTES


def _token(chunks: Chunks, layout: Layout, chunk: int, offset: int) -> int:
    """Return the token that is `offset` bytes into a chunk, or 0 if the template has left its part out."""
    if (span := layout.spans.get(part := chunks.part_of(chunk))) is None:
        return 0
    return layout.token_at(span.end - sum(chunks.sizes[chunk : chunks.of_part(part).stop]) + offset)


def _reply_tokens(outline: Outline, layout: Layout | None, part: int) -> int:
    """Return the length of the model's reply that begins with a part, or no limit if that is not known."""
    if layout is None:
        return 2**31
    spans = []
    while part < len(outline.parts) and outline.parts[part].speaker == "model":
        spans += [layout.spans[part]] if part in layout.spans else []
        part += 1
    return layout.token_at(spans[-1].end) - layout.token_at(spans[0].start) if spans else 0
