"""Which workers have room in their caches for another conversation."""

from itertools import takewhile

from kvroute_router.core.admission.line import Waiter
from kvroute_router.core.index.chains import Ints, spans_at
from kvroute_router.core.load.booking import Prompt, Session
from kvroute_router.core.load.ledger import Ledger
from kvroute_router.core.load.sessions import FULL_SHARE

# Newcomers fill a cache up to this share. The rest lets conversations grow.
ADMITTED_SHARE = 0.9
# After this wait, a prompt takes the place of conversations that have had their turn.
TURN_AFTER_S = 100.0
LEAST_STAY_S = 150.0
# A prompt this many times smaller than a worker's largest conversation does not wait for room there.
SHORT_RATIO = 16


def home_row(waiter: Waiter, rows: Ints) -> Ints:
    """Return the worker of the admitted conversation that the prompt continues, if that is among `rows`."""
    session = waiter.session
    if session is None or session.held is None or session.open_requests > 1:
        return rows[:0]
    home: Ints = rows[rows == session.row]
    return home


def needs_room(ledger: Ledger, prompt: Prompt, session: Session | None) -> bool:
    """Return False if the conversation has room already, or prompts of its kind are not worth holding."""
    if session is not None and session.held is not None:
        return False
    return ledger.sessions.pauses[prompt.model, session is not None].hold_s > 0


def rows_with_room(
    ledger: Ledger,
    prompt: Prompt,
    session: Session | None,
    rows: Ints,
    now: float,
    waiter: Waiter | None = None,
) -> Ints:
    """Return those of `rows` that may admit the prompt. One that has waited long may displace others."""
    table, sessions = ledger.table, ledger.sessions
    reason, waited_s = (waiter.reason, now - waiter.arrived_at_s) if waiter else (None, 0.0)
    used, capacity = table.working_blocks[rows], table.cache_blocks[rows]
    shared = [span for ids in prompt.chains.values() for span in sessions.working_set.match(ids)]
    added = prompt.num_tokens // table.block_size[rows] + 1 - spans_at(shared, len(table.by_row), rows)
    # A host tier holds only idle blocks. A prompt that cannot run yet would hold up the turns behind it.
    can_run = table.prompt_blocks[rows] + added <= table.num_blocks[rows]
    fits = (can_run & (used + added <= ADMITTED_SHARE * capacity)) | (used == 0)
    if fits.all():
        return rows
    lacking = used + added - FULL_SHARE * capacity
    if reason is None and session is not None:
        # It has only just lost its room, and its blocks may well be there still.
        fits |= (rows == session.row) & (lacking <= 0)
    if not fits.any():
        for position, row in enumerate(rows.tolist()):
            admitted = sessions.admitted[row]
            if reason != "cache":
                fits[position] = SHORT_RATIO * added[position] <= max(each.own_blocks for each in admitted)
            elif waited_s >= TURN_AFTER_S:
                # Only the longest idle can make way, since theirs are the blocks that the worker will evict.
                yielding = takewhile(
                    lambda each: now - each.admitted_at_s >= LEAST_STAY_S, sessions.idle(row)
                )
                fits[position] = lacking[position] <= sum(each.own_blocks for each in yielding)
    with_room: Ints = rows[fits]
    return with_room
