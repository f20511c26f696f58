"""The index against Dynamo's RadixTree, on the same events.

    python benchmarks/router/index.py TRACE --dynamo-python PATH

TRACE is in Mooncake's format. PATH is the interpreter of an environment that has `ai-dynamo-runtime`.
Each side runs in a process of its own, in turn, and gets its events ready-made in its own format.
"""

import argparse
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import time
from hashlib import blake2b
from itertools import islice

TRACE_BLOCK_TOKENS, BLOCK_TOKENS = 512, 64
NUM_WORKERS, NUM_PROMPTS = 64, 6000
# Eviction takes a prompt's tail in pieces, as pools do.
EVICTED_BLOCKS_PER_EVENT = 64


def read_prompts(path):
    parts = TRACE_BLOCK_TOKENS // BLOCK_TOKENS
    with open(path, encoding="utf-8-sig") as lines:
        for request in map(json.loads, islice(lines, NUM_PROMPTS)):
            blocks = [block * parts + part for block in request["hash_ids"] for part in range(parts)]
            yield blocks[: request["input_length"] // BLOCK_TOKENS]


def make_events(prompts):
    """Stores as (worker, parent, blocks), and removals of all of them, leaves first."""
    rng, held, stores = random.Random(0), [set() for _ in range(NUM_WORKERS)], []
    for prompt in prompts:
        worker = rng.randrange(NUM_WORKERS)
        hit = next((at for at, block in enumerate(prompt) if block not in held[worker]), len(prompt))
        if hit < len(prompt):
            held[worker].update(prompt)
            stores.append((worker, prompt[hit - 1] if hit else None, prompt[hit:]))
    removals = [
        (worker, blocks[start - 1] if start else parent, blocks[start : start + EVICTED_BLOCKS_PER_EVENT])
        for worker, parent, blocks in reversed(stores)
        for start in reversed(range(0, len(blocks), EVICTED_BLOCKS_PER_EVENT))
    ]
    return stores, removals


def block_id(block):
    return blake2b(b"%d" % block, digest_size=16).digest()


def ours(prompts, stores, removals):
    from kvroute_protocols.blocks import Run
    from kvroute_router.core.index.tree import PrefixIndex

    def pack(blocks):
        return b"".join(map(block_id, blocks))

    def runs(events):
        return [
            (worker, Run(b"" if parent is None else block_id(parent), pack(blocks)))
            for worker, parent, blocks in events
        ]

    index = PrefixIndex()
    for _ in range(NUM_WORKERS):
        index.open_slot()
    calls = (
        (index.store, runs(stores)),
        (index.match, [(pack(p),) for p in prompts]),
        (index.remove, runs(removals)),
    )
    return calls, lambda match: max((depth for _, depth in match[0]), default=0)


def dynamo(prompts, stores, removals):
    from dynamo._core import RadixTree

    def hashes(blocks):
        return [int.from_bytes(block_id(block)[:7], "little") for block in blocks]

    def event(number, worker, data):
        return worker, json.dumps({"event_id": number, "data": data}).encode()

    def stored(parent, blocks):
        return {
            "parent_hash": None if parent is None else hashes([parent])[0],
            "blocks": [{"block_hash": each, "tokens_hash": each} for each in hashes(blocks)],
        }

    tree = RadixTree()
    store_events = [event(n, worker, {"stored": stored(*run)}) for n, (worker, *run) in enumerate(stores)]
    removal_events = [
        event(len(stores) + n, worker, {"removed": {"block_hashes": hashes(blocks)[::-1]}})
        for n, (worker, _, blocks) in enumerate(removals)
    ]
    lookups = [(hashes(prompt),) for prompt in prompts]
    calls = (tree.apply_event, store_events), (tree.find_matches, lookups), (tree.apply_event, removal_events)
    return calls, lambda match: max(match.scores.values(), default=0)


def resident_bytes():
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def seconds(call, inputs):
    """By the clock, and of CPU in all threads: Dynamo hands each call to a thread of its own."""
    wall_s, cpu_s = time.perf_counter(), time.process_time()
    for arguments in inputs:
        call(*arguments)
    return {"wall": time.perf_counter() - wall_s, "cpu": time.process_time() - cpu_s}


def measure(side, trace):
    prompts = list(read_prompts(trace))
    stores, removals = make_events(prompts)
    (store, lookup, remove), deepest = side(prompts, stores, removals)
    gc.collect()
    gc.freeze()
    before, store_s = resident_bytes(), seconds(*store)
    grown, lookup_s = resident_bytes() - before, seconds(*lookup)
    find, queries = lookup
    assert [deepest(find(*query)) for query in queries[::50]] == [len(prompt) for prompt in prompts[::50]]
    remove_s = seconds(*remove)
    assert not any(deepest(find(*query)) for query in queries[::50])
    blocks = sum(len(blocks) for _, _, blocks in stores)
    times = {
        "store_us_per_block": (store_s, blocks),
        "remove_us_per_block": (remove_s, blocks),
        "lookup_us": (lookup_s, len(prompts)),
    }
    return {
        **{
            f"{name}, {clock}": 1e6 * spent[clock] / count
            for name, (spent, count) in times.items()
            for clock in spent
        },
        "bytes_per_block": grown / blocks,
        "bytes_per_distinct_block": grown / len({block for prompt in prompts for block in prompt}),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace")
    parser.add_argument("--dynamo-python")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--side", choices=("ours", "dynamo"), help="Measure one side once, in this process.")
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure({"ours": ours, "dynamo": dynamo}[args.side], args.trace)))
        return
    if not args.dynamo_python:
        parser.error("--dynamo-python is needed")
    runs = {"ours": [], "dynamo": []}
    for _ in range(args.runs):
        for side, python in (("ours", sys.executable), ("dynamo", args.dynamo_python)):
            runs[side].append(
                json.loads(subprocess.check_output([python, __file__, args.trace, "--side", side]))
            )
    print(f"{'':26}{'kvroute':>10}{'Dynamo':>10}{'ratio':>8}")
    for name in runs["ours"][0]:
        mine, theirs = (statistics.median(run[name] for run in side) for side in runs.values())
        print(f"{name:26}{mine:10.2f}{theirs:10.2f}{mine / theirs:8.2f}")


if __name__ == "__main__":
    main()
