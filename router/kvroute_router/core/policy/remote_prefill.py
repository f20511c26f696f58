"""When a prompt is prefilled on another worker than the one that decodes it, and who could do that."""

import numpy as np
from msgspec.structs import replace

from kvroute_protocols.cards import can_transfer
from kvroute_router.core.index.chains import Ints
from kvroute_router.core.load.booking import Booking, Prompt
from kvroute_router.core.load.workers import WorkerTable


def prefill_rows(decode: Booking, rows: Ints, table: WorkerTable, min_tokens: int) -> Ints:
    """Return those of `rows` whose blocks the decode worker could use.

    Unless `min_tokens` is 0: none if it lacks fewer than that, or has been fetching slower than it computes.
    """
    if not len(rows) or decode.prefill_tokens < min_tokens:
        return rows[:0]
    if min_tokens and table.copy_token_s[decode.worker.row] > table.prefill_token_s[decode.worker.row]:
        return rows[:0]
    fitting = rows[table.max_tokens[rows] > decode.prompt.num_tokens].tolist()
    others = (table[row] for row in fitting if table[row] is not decode.worker)
    return np.array([each.row for each in others if can_transfer(each.card, decode.worker.card)], np.int64)


def prefill_prompt(decode: Booking) -> Prompt:
    return replace(decode.prompt, max_output_tokens=1, expected_output_tokens=1)
