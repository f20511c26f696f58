"""The CPU of a turn of 100,000 tokens when 400 agents take turns, against that with 4.

    python -m benchmarks.router.many_agents DIR

DIR is the folder given to dynamo-peer.sh, for its tokenizer. One router forwards to four stand-in engines,
four requests at a time. An agent's first turn, in which all its text is new, is not counted.
"""

import argparse
import asyncio
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.router.forward_cost import fronted_by, kvroute
from benchmarks.router.front_cost import MODEL
from benchmarks.router.front_load import LONG, Conversations
from tests.support.processes import KVROUTE

LOAD = replace(LONG, history_messages=500, later_words=50)
# So many that admission holds no agent back.
POOL_PAGES = 2**22


async def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("peer", type=Path)
    parser.add_argument("--program", default=KVROUTE, help="the kvroute to measure")
    parser.add_argument("--agents", type=int, default=400)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    start = partial(kvroute, args.program)
    with tempfile.TemporaryDirectory() as folder:
        async with fronted_by(start, args.peer / "model", folder, num_pages=POOL_PAGES) as (url, pids):
            few = Conversations(url, MODEL, pids, LOAD, "few")
            many = Conversations(
                url, MODEL, pids, replace(LOAD, conversations=args.agents // LOAD.clients), "many"
            )
            await few.take_turns(3)
            await many.take_turns(1)
            runs = [(await few.take_turns(20), await many.take_turns(1)) for _ in range(args.runs)]
    few_ms, many_ms = (
        statistics.median(each["cpu_ms_per_request"] for each in side) for side in zip(*runs, strict=True)
    )
    print(*runs, sep="\n")
    print(f"4 agents {few_ms:g} ms, {args.agents} agents {many_ms:g} ms ({many_ms / few_ms:.2f}x)")


if __name__ == "__main__":
    asyncio.run(main())
