"""Which workers have room in their caches for another conversation, or for a batch request."""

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
# After this many times as long, it does so even on a worker that the admitted keep busy.
OVERDUE_FACTOR = 1.4
# A turn lasts this long, and until the conversation has saved this many times the prefill of its prompt.
LEAST_STAY_S = 150.0
LEAST_SAVED_PREFILLS = 4.0
# A waiter that has used this share of its patience no longer waits for those savings.
URGENT_SHARE = 0.7
# A prompt this many times smaller than a worker's largest conversation does not wait for room there.
SHORT_RATIO = 16


def home_row(waiter: Waiter, rows: Ints) -> Ints:
    """Return the worker of the admitted conversation that the prompt continues, if that is among `rows`."""
    session = waiter.session
    if session is None or session.held is None or session.open_requests > 1:
        return rows[:0]
    home: Ints = rows[rows == session.row]
    return home


def is_due(waiter: Waiter, now: float) -> bool:
    """Return whether a prompt has waited long enough to displace a conversation."""
    return now - waiter.since_s >= TURN_AFTER_S


def is_overdue(waiter: Waiter, now: float) -> bool:
    """Return whether a prompt has waited long enough to go before the turns of admitted conversations."""
    return now - waiter.since_s >= OVERDUE_FACTOR * TURN_AFTER_S


def needs_room(ledger: Ledger, prompt: Prompt, session: Session | None) -> bool:
    """Return False if the conversation has room already, or prompts of its kind are not worth holding."""
    if session is not None and session.held is not None:
        return False
    return ledger.sessions_of(prompt).pauses[prompt.model, session is not None].hold_s > 0


def rows_with_room(
    ledger: Ledger,
    prompt: Prompt,
    session: Session | None,
    rows: Ints,
    now: float,
    waiter: Waiter | None = None,
    used_patience: float = 0.0,
) -> Ints:
    """Return those of `rows` that may admit the prompt. One that has waited long may displace others."""
    table, sessions = ledger.table, ledger.sessions_of(prompt)
    reason, has_turn = (waiter.reason, is_due(waiter, now)) if waiter else (None, False)
    used, capacity = table.working_blocks[rows], table.cache_blocks[rows]
    if prompt.priority == "batch":
        used = used + table.batch_working_blocks[rows]
    shared = [span for ids in prompt.chains.values() for span in sessions.working_set.match(ids)]
    added = prompt.num_tokens // table.block_size[rows] + 1 - spans_at(shared, len(table.by_row), rows)
    # A host tier holds only idle blocks. A prompt that cannot run yet would hold up the turns behind it.
    can_run = table.prompt_blocks[rows] + added <= table.num_blocks[rows]
    can_run |= (is_late := waiter is not None and is_overdue(waiter, now))
    fits = (can_run & (used + added <= ADMITTED_SHARE * capacity)) | (used == 0)
    if fits.all():
        return rows
    lacking = used + added - FULL_SHARE * capacity
    if reason is None and session is not None:
        # It has only just lost its room, and its blocks may well be there still.
        fits |= (rows == session.row) & (lacking <= 0)

    # Once the line is long, swapping at its pace would leave no time for anything but the first prefills.
    needs_savings = is_late and used_patience < URGENT_SHARE

    def has_had_its_turn(each: Session) -> bool:
        has_paid = each.reused_blocks >= LEAST_SAVED_PREFILLS * each.num_blocks
        return now - each.admitted_at_s >= LEAST_STAY_S and (has_paid or not needs_savings)

    if not fits.any():
        for position, row in enumerate(rows.tolist()):
            if reason != "cache":
                largest = max(each.own_blocks for each in sessions.admitted[row])
                fits[position] = SHORT_RATIO * added[position] <= largest
            elif has_turn:
                # Only the longest idle can make way, since theirs are the blocks that the worker will evict.
                yielding = takewhile(has_had_its_turn, sessions.idle(row))
                freed = sum(each.own_blocks for each in yielding)
                if is_late and capacity[position] > table.num_blocks[row]:
                    # With a host tier a turn may wait for a minute, behind blocks that nobody needs.
                    freed -= sessions.passed_blocks(row)
                fits[position] = can_run[position] and lacking[position] <= freed
    with_room: Ints = rows[fits]
    return with_room


def rows_for_batch(ledger: Ledger, waiter: Waiter, rows: Ints, reply_tokens: float) -> Ints:
    """Return those of `rows` on which a batch request would push out no interactive conversation.

    A worker evicts what it has used least recently. So an idle conversation is lost once enough blocks have
    passed through the cache since its last turn, however few of them were there at once.
    """
    table = ledger.table
    size, requests = table.block_size[rows], table.requests[rows]
    # The replies that are being written are in no count yet, and are taken to be as long as this one.
    added = waiter.uncached_tokens // size + (requests + 1) * (int(reply_tokens) // size + 1)
    fits = (table.prompt_blocks[rows] + added <= ADMITTED_SHARE * table.num_blocks[rows]) | (requests == 0)
    spare = FULL_SHARE * table.cache_blocks[rows] - (table.working_blocks + table.batch_working_blocks)[rows]
    for position in (fits & (table.working_blocks[rows] > 0)).nonzero()[0].tolist():
        passed = ledger.sessions.passed_blocks(rows.item(position))
        fits[position] = passed + added[position] <= spare[position]
    with_room: Ints = rows[fits]
    return with_room
