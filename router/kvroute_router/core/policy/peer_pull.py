"""Fetching a prefix from a peer: who could, and what it would save."""

import numpy as np

from kvroute_protocols.cards import can_transfer
from kvroute_router.core.load.workers import Worker, WorkerTable
from kvroute_router.core.policy.decision import COPY_COST, Candidates

# A transfer must save at least this, for its connection and the steps that it waits for.
TRANSFER_SETUP_S = 0.02


def offer_peer(c: Candidates, table: WorkerTable) -> Worker | None:
    """Return the candidate with the longest confirmed prefix, and lower the work of those who can pull it."""
    holder = int(c.indexed_tokens.argmax())
    peer, lacking = table[c.rows[holder]], c.indexed_tokens[holder] - c.cached_tokens
    # A prefill worker is sent no instruction to fetch.
    if not c.indexed_tokens[holder] or peer.card.role == "prefill":
        return None
    token_s, copy_s = table.prefill_token_s[c.rows], table.copy_token_s[c.rows]
    # At most all of it, so that no speed, however bad, makes a cost that is not a number.
    saved_share = 1 - np.where(copy_s > 0, np.minimum(copy_s / token_s, 1), COPY_COST)
    saved_s = saved_share * lacking * token_s
    gaining = (saved_s > TRANSFER_SETUP_S).nonzero()[0].tolist()
    able = [position for position in gaining if can_transfer(peer.card, table[c.rows[position]].card)]
    c.peer_tokens = np.zeros_like(lacking)
    c.peer_tokens[able] = lacking[able]
    c.work_tokens -= saved_share * c.peer_tokens
    return peer
