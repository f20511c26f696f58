"""Checks `simulate --find-workers` against plain runs that are five times as long, for docs/loadtest.md.

python -m benchmarks.harness.sizing [--first-seed 0] [--seeds 20]

Each seed draws a workload, a speed-up, a fleet, a policy and an SLO. Odd seeds size a short recording, which
names no sessions. The long run uses none of the search's code: a generator gets another seed, and a recording
is repeated by what only its generator knows, which of its blocks are system prompts.
"""

import argparse
import contextlib
import io
import json
import math
import random
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from kvroute.cli import main as kvroute
from kvroute_harness.generators import generate, parse_shape
from kvroute_harness.measures import Slo
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.simulator.run import Simulation
from kvroute_harness.workload import Workload
from kvroute_router.settings.placement import PlacementSettings
from kvroute_worker.engines.timing import PROFILES

GOAL, TIMES_AS_LONG, BLOCK = 0.9, 5, 512


class Case:
    """One question for `--find-workers`, and the means to check its answer."""

    def __init__(self, seed, load=1):
        rng = random.Random(seed)
        kind, changes, new_tokens = rng.choice(
            [
                ("shared-prefix", "prefix=2048,input=3000", 3000),
                ("chat", "context=6000,input=500,turns=3,pause=6", 2500),
                ("agents", "prefix=2048,context=6000,input=1500,turns=5", 2700),
                ("bursts", "context=6000,siblings=3", 2200),
            ]
        )
        self.is_recording = bool(seed % 2)
        self.speedup = rng.choice([3, 10, 30, 100] if self.is_recording else [1, 2, 3])
        # Prefill for one to four workers, if each were busy all the time.
        rate = load * rng.uniform(40_000, 160_000) / new_tokens / self.speedup
        self.spec = f"{kind}:{changes},output={rng.choice([8, 16])},rate={rate:.4f},block={BLOCK},seed={seed}"
        self.shape = parse_shape(self.spec)
        self.recorded_requests = rng.choice([100, 200, 400])
        self.policy = rng.choice(["latency", "latency", "dynamo", "round-robin"])
        self.timing = rng.choice(list(PROFILES))
        self.pool_tokens = rng.choice([2**17, 2**20])
        self.slo = Slo(slo_ttft_ms=rng.choice([500, 1000, 2000]), slo_tpot_ms=rng.choice([100, 200]))

    def find_workers(self, folder):
        """Return the line that the command prints with `--json`."""
        trace = self.spec
        if self.is_recording:
            trace = Path(folder) / "recording.jsonl"
            lines = (
                {"timestamp": r.timestamp_ms, "hash_ids": r.hash_ids}
                | {"input_length": r.input_length, "output_length": r.output_length}
                for r in self.recording()
            )
            trace.write_text("".join(json.dumps(line) + "\n" for line in lines))
        flags = (
            f"--find-workers --json --speedup {self.speedup} --policy {self.policy} --timing {self.timing} "
            f"--pool-tokens {self.pool_tokens} --slo-ttft-ms {self.slo.slo_ttft_ms} "
            f"--slo-tpot-ms {self.slo.slo_tpot_ms} --trace-block-size {BLOCK}"
        ).split()
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert kvroute(["simulate", str(trace), *(flags if self.is_recording else flags[:-2])]) == 0
        return json.loads(out.getvalue())

    def recording(self):
        """Return a stretch from the middle of the traffic, which cuts conversations at both ends."""
        count = self.recorded_requests
        return generate(replace(self.shape, requests=4 * count), "").requests[count : 2 * count]

    def long_workload(self, seconds):
        trace_s = seconds * self.speedup
        if not self.is_recording:
            count = math.ceil(trace_s * self.shape.rate)
            return generate(replace(self.shape, requests=count, seed=self.shape.seed + 10**6), "")
        once, system_ids = self.recording(), self.shape.prefixes * self.shape.prefix
        period_ms = (once[-1].timestamp_ms - once[0].timestamp_ms) * len(once) / (len(once) - 1)
        requests = [
            replace(
                request,
                timestamp_ms=request.timestamp_ms + repeat * period_ms,
                hash_ids=tuple(id_ if id_ < system_ids else id_ + repeat * 10**9 for id_ in request.hash_ids),
            )
            for repeat in range(math.ceil(1000 * trace_s / period_ms))
            for request in once
        ]
        return Workload(name="", requests=requests, block_size=BLOCK)

    def in_slo(self, workload, workers):
        """Return the share in SLO, or None as soon as the goal is out of reach."""
        simulation = Simulation(
            workload,
            FleetSpec(workers=workers, pool_tokens=self.pool_tokens),
            PlacementSettings(policy=self.policy),
            speedup=self.speedup,
            timing=PROFILES[self.timing],
        )
        count = left = len(workload.requests)
        for result in simulation.run():
            left -= not result.meets(self.slo)
            if left / count < GOAL:
                return None
        return left / count


def check(seed, folder, load=1):
    """Return whether the answer for a seed holds, and a line that says what was found."""
    case = Case(seed, load)
    found = case.find_workers(folder)
    source = f"{case.recorded_requests} requests of " * case.is_recording + case.spec.partition(":")[0]
    words = f"seed {seed}: {source} at {case.speedup} times, {case.policy}:"
    if (workers := found.get("workers_needed")) is None:
        return False, f"{words} no fleet was named; the best has {found['in_slo']:.1%}"
    search, workload = found["search"], case.long_workload(TIMES_AS_LONG * found["duration_s"])
    named = case.in_slo(workload, workers)
    words += (
        f" {workers} workers, said {found['in_slo']:.1%} ± {search.get('noise', 0):.1%}, got {_show(named)}"
    )
    if workers == 1:
        return named is not None, words
    fewer = case.in_slo(workload, workers - 1)
    said, noise = search["fewer_in_slo"], search.get("fewer_noise", 0)
    words += f"; one fewer, said {said:.1%} ± {noise:.1%}, got {_show(fewer)}"
    return named is not None and (fewer is None or fewer <= said + noise), words


def _show(share):
    return "a miss" if share is None else f"{share:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=20)
    options, held = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            holds, words = check(seed, folder)
            held += holds
            print("ok   " if holds else "WRONG", words, flush=True)
    print(f"{held} of {options.seeds} answers hold.")
    return held != options.seeds


if __name__ == "__main__":
    sys.exit(main())
