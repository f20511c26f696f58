"""Which requests of a trace are turns of one conversation, and what each turn's whole prompt is."""

import itertools
from collections.abc import Sequence

from kvroute_harness.traces.entry import Entry
from kvroute_router.observe.recorder import MAX_TOKENS

# A prompt ends in the opening of the reply, which its next turn may write differently.
_TAIL_BLOCKS = 2
# A client may have a reply's last event, or reach a router whose clock is behind, before the reply "ends".
_OVERLAP_MS = 50.0
# Whole prompts of a conversation seldom get shorter.
_SHRINKING_SHARE = 0.25
_MAX_HISTORY_IDS = 100_000_000


def find_sessions(entries: Sequence[Entry], block_size: int) -> None:
    """Set a sorted recording's sessions: a request continues the ended one whose last blocks it has.

    Blocks that an earlier conversation had too, such as a system prompt's, tie nothing together.
    """
    first_user: dict[int | str, int] = {}
    latest: dict[int | str, Entry] = {}
    for number, entry in enumerate(entries):
        if entry.session_id is not None:
            continue
        ids = (entry.hash_ids or ())[: entry.input_length // block_size]
        known = next((count for count in range(len(ids), 0, -1) if ids[count - 1] in first_user), 0)
        session = first_user[ids[known - 1]] if known else number
        if not (session in latest and _continues(entry, latest[session], ids[known - 1], block_size)):
            session = number
        entry.session_id, latest[session] = session, entry
        first_user.update(dict.fromkeys(ids[known:], session))


def _continues(entry: Entry, before: Entry, deepest_id: int | str, block_size: int) -> bool:
    whole_ids = (before.hash_ids or ())[: before.input_length // block_size]
    has_ended = entry.timestamp + _OVERLAP_MS >= before.timestamp + (before.ended_ms or 0)
    return has_ended and entry.input_length > before.input_length and deepest_id in whole_ids[-_TAIL_BLOCKS:]


def follow_ups(entries: Sequence[Entry]) -> list[tuple[Entry, Entry]]:
    """Return every pair of consecutive turns of a session."""
    latest: dict[int | str, Entry] = {}
    pairs = []
    for entry in entries:
        if entry.session_id is not None:
            if before := latest.get(entry.session_id):
                pairs.append((before, entry))
            latest[entry.session_id] = entry
    return pairs


def add_histories(pairs: list[tuple[Entry, Entry]], block_size: int, warnings: list[str]) -> None:
    """Put each session's history in front of its turns, if they hold only what is new, as in AIPerf."""
    if not pairs or any(a.hash_ids and b.hash_ids and a.hash_ids[0] == b.hash_ids[0] for a, b in pairs):
        return
    if sum(turn.input_length < before.input_length for before, turn in pairs) < _SHRINKING_SHARE * len(pairs):
        warnings.append(
            "No turn shares a block with the one before it. Each was read as a whole prompt, "
            "whereas AIPerf would put its session's history in front."
        )
        return
    warnings.append("Its turns hold only what is new, so each got its session's history, as in AIPerf.")
    fresh_ids, ids_left = (f"history {number}" for number in itertools.count()), _MAX_HISTORY_IDS
    for before, turn in pairs:
        turn.input_length += before.input_length + before.output_length
        ids_left -= turn.input_length // block_size
        if turn.input_length > MAX_TOKENS or ids_left < 0:
            raise ValueError(f"with their histories, the turns of session {turn.session_id!r} are too long")
        ids: tuple[int | str, ...] = before.hash_ids or ()
        for entry in (before, turn):
            blocks = entry.input_length // block_size
            entry.hash_ids = ids = (*ids[:blocks], *itertools.islice(fresh_ids, max(0, blocks - len(ids))))
