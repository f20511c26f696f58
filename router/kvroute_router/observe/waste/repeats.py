"""Compares a prompt with earlier ones: how far it repeats one after they differ, and what differs."""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import compress, groupby, pairwise
from operator import ne
from typing import Literal, NamedTuple

import msgspec

from kvroute_protocols.apis.outline import Outline
from kvroute_router.observe.waste.sketches import Chunks, Sketch

Kind = Literal["changing_value", "reordered", "changed_tools", "rewritten_history"]

_MIN_REPEATED_BYTES = 128
# What repeats must be this many times what differs. Otherwise the prompts only happen to share a document.
_REPEATED_PER_CHANGED = 1.5
_MAX_DIFFERENCES = 4


class Difference(NamedTuple):
    """One thing that keeps the rest of a prompt from being cached."""

    kind: Kind
    # The index of the part that it is in, and of its first chunk.
    part: int
    chunk: int


class Repeat(msgspec.Struct, kw_only=True):
    """A prompt's chunks from the first that differs from an earlier prompt's to the last that repeats it."""

    earlier: Sketch
    start: int
    end: int
    # Whether the earlier prompt has each of the chunks from `start` on.
    is_known: list[bool]
    repeated_bytes: int
    # It has the earlier prompt's last message, and goes on from there.
    is_later_turn: bool = False
    differences: list[Difference] = []

    def gaps(self) -> list[range]:
        """Return the runs of chunks within it that the earlier prompt lacks."""
        runs = groupby(range(self.start, self.end), lambda chunk: self.is_known[chunk - self.start])
        return [range(run[0], run[-1] + 1) for is_known, each in runs if not is_known and (run := list(each))]


def find_repeat(chunks: Chunks, outline: Outline, candidates: list[Sketch]) -> Repeat | None:
    """Return the longest repeat of any of the earlier prompts, or None if the prompt is simply new."""
    repeats, continued = [], 0
    for earlier in candidates:
        theirs = array("I", earlier.digests).tolist()
        start = _common_chunks(chunks, outline, earlier, theirs)
        if start == len(theirs):
            continued = max(continued, start)
        elif repeat := _compare(chunks, outline, earlier, theirs, start):
            repeats.append(repeat)
    # Where it goes on from an earlier turn of its own, it cannot be blamed for differing from another's.
    repeats = [each for each in repeats if each.start >= continued]
    return max(repeats, key=lambda each: (each.end, each.start, each.repeated_bytes), default=None)


def _common_chunks(chunks: Chunks, outline: Outline, earlier: Sketch, theirs: list[int]) -> int:
    """Return how many chunks the two prompts begin with."""
    shorter = min(len(theirs), len(chunks.digests))
    count = next(compress(range(shorter), map(ne, chunks.digests, theirs)), shorter)
    if outline.tools and _tools_differ(chunks.sketch, earlier) == "reordered":
        # The order of a tool's keys does not show in its chunk.
        return min(count, chunks.starts[outline.tools.start])
    return count


def _compare(
    chunks: Chunks, outline: Outline, earlier: Sketch, theirs: list[int], start: int
) -> Repeat | None:
    """Return what repeats an earlier prompt after chunk `start`, or None if too little does."""
    their_rest, their_sizes = set(theirs[start:]), array("I", earlier.sizes)
    is_known = [digest in their_rest for digest in chunks.digests[start:]]
    if not outline.is_plain:
        # A message that has moved to the front is in chunks here, and was whole there.
        for part in range(max(0, chunks.part_of(start)), outline.first_reply):
            if chunks.wholes[part] in their_rest and (run := chunks.of_part(part)).start >= start:
                is_known[run.start - start : run.stop - start] = [True] * len(run)
    sizes = chunks.sizes[start:]
    # Text that says one thing over and over is known throughout, but repeats no more than there was of it.
    scores, left_bytes = [0], sum(their_sizes[start:])
    for known, size in zip(is_known, sizes, strict=True):
        scores.append(scores[-1] + (size if known else -size))
        if known and (left_bytes := left_bytes - size) <= 0:
            break
    length = scores.index(max(scores))
    repeated_bytes = sum(compress(sizes[:length], is_known))
    if repeated_bytes < _MIN_REPEATED_BYTES:
        return None

    repeat = Repeat(
        earlier=earlier, start=start, end=start + length, is_known=is_known, repeated_bytes=repeated_bytes
    )
    their_end, removed_bytes = _their_side(chunks, repeat, theirs, their_sizes)
    added_bytes = sum(sizes[:length]) - repeated_bytes
    if outline.is_plain:
        repeat.is_later_turn = their_end >= earlier.ending and repeat.end < len(chunks.digests)
        has_lost_history = repeat.is_later_turn and removed_bytes > 2 * added_bytes
    else:
        rest = outline.parts[chunks.part_of(repeat.end - 1) + 1 :]
        has_reply = any(part.speaker == "model" for part in rest)
        has_lost_history = repeat.is_later_turn = their_end >= earlier.ending and has_reply
    repeat.differences = _differences(chunks, outline, repeat, theirs, has_lost_history)
    if any(each.kind == "rewritten_history" for each in repeat.differences):
        return repeat
    is_mostly_repeated = repeated_bytes >= _REPEATED_PER_CHANGED * max(added_bytes, removed_bytes)
    return repeat if repeat.differences and is_mostly_repeated else None


def _their_side(chunks: Chunks, repeat: Repeat, theirs: list[int], sizes: Sequence[int]) -> tuple[int, int]:
    """Return the chunk where a repeat ends in the earlier prompt, and how many bytes before it are gone."""
    ours = {*chunks.digests[repeat.start : repeat.end], *chunks.wholes}
    end, removed_bytes, missing_bytes, run_bytes = repeat.start, 0, 0, 0
    for index in range(repeat.start, len(theirs)):
        if theirs[index] not in ours:
            missing_bytes, run_bytes = missing_bytes + sizes[index], 0
        # A few bytes may be the same by chance.
        elif (run_bytes := run_bytes + sizes[index]) >= _MIN_REPEATED_BYTES // 2:
            end, removed_bytes = index + 1, missing_bytes
    return end, removed_bytes


def _differences(
    chunks: Chunks, outline: Outline, repeat: Repeat, theirs: list[int], may_be_history: bool
) -> list[Difference]:
    """Return what differs within a repeat, at most one thing for each part, in the order of the parts."""
    found: dict[int, Difference] = {}
    tools = range(0) if outline.is_plain else outline.tools
    firsts = [repeat.start, *(gap.start for gap in repeat.gaps())]
    if kind := _tools_differ(chunks.sketch, repeat.earlier):
        found[tools.start] = Difference(
            kind, tools.start, chunks.starts[min(tools.start, len(chunks.starts) - 1)]
        )
        # Where a tool is missing, the prompts first differ at whatever has taken its place.
        firsts = firsts[chunks.part_of(repeat.start) >= tools.start :]
    for chunk in firsts:
        if (part := chunks.part_of(chunk)) in tools or part in found:
            continue
        run = chunks.of_part(part)
        within = range(max(run.start, repeat.start), min(run.stop, repeat.end))
        is_known = repeat.is_known[within.start - repeat.start : within.stop - repeat.start]
        # A value changes a little of a message. A message that is dropped or replaced changes all or nothing.
        is_partly_changed = not all(is_known) and (any(is_known) or chunk > run.start)
        if may_be_history and (outline.is_plain or (part >= tools.stop and not is_partly_changed)):
            found[part] = Difference("rewritten_history", part, chunk)
            break
        is_reordered = _is_reordered(chunks, within, theirs[repeat.start :])
        found[part] = Difference("reordered" if is_reordered else "changing_value", part, chunk)
        if len(found) == _MAX_DIFFERENCES:
            break
    return [found[part] for part in sorted(found)]


def _tools_differ(ours: Sketch, theirs: Sketch) -> Kind | None:
    if ours.tool_set != theirs.tool_set:
        return "changed_tools"
    return "reordered" if ours.tool_spelling != theirs.tool_spelling else None


def _is_reordered(chunks: Chunks, within: range, theirs: list[int]) -> bool:
    """Return whether chunks that each prompt has just once come in another order."""
    ours = chunks.digests[within.start : within.stop]
    counts = Counter(ours) + Counter(theirs)
    positions = {digest: position for position, digest in enumerate(theirs) if counts[digest] == 2}
    order = [positions[digest] for digest in ours if digest in positions]
    return any(earlier > later for earlier, later in pairwise(order))
