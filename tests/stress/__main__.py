"""Heavy and careless clients against real processes, with the router's memory capped at 1.5 GiB. Linux only.

python -m tests.stress [SCENARIO ...] [--carrier tokens|forward] [--processes N]

Each scenario gets a new router. Meanwhile streams must not pause for over 0.5 s, an ordinary chat must get
its first token within 1 s of its idle time, and each refusal must name its limit and be counted. Within a
minute after it, the router's and the workers' memory must be within 100 MiB of where it began.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections import Counter

import aiohttp

from tests.stress import fleet, loads, mass_events
from tests.stress.bystanders import bystanders, idle_ttft_s
from tests.support.metrics import Scrape

MAX_PAUSE_S, MAX_ADDED_TTFT_S, MAX_KEPT_MB, SETTLING_S = 0.5, 1.0, 100, 60
# Work that clients have left behind shows in this time.
AFTERMATH_S = 2
MAX_GROWTH, CPU_TICK_S = 10, 0.01

_TOO_LONG = {"400 context_length_exceeded", "400 engine"}
_NO_ROOM = {"503 memory_full"}
# By name: the load, the outcomes that its clients may see, and how its router is started.
SCENARIOS = {
    "bodies": (loads.large_bodies, _TOO_LONG | _NO_ROOM, {}),
    "wide": (loads.wide_bodies, {"left", *_TOO_LONG, *_NO_ROOM}, {}),
    "compressed": (loads.compressed_bodies, _TOO_LONG | _NO_ROOM, {}),
    "headers": (loads.large_headers, {"431 headers_too_large"}, {}),
    "connections": (
        loads.idle_connections,
        {"408 header_timeout", "408 body_timeout", "503 too_many_connections"},
        {"max_files": 256},
    ),
    "prompts": (loads.endless_prompts, {"left", "served", *_TOO_LONG, *_NO_ROOM}, {}),
    "oversized": (loads.oversized_bodies, {"413 body_too_large"}, {}),
    "choices": (loads.many_choices, {"left", "served", "503 worker_busy", "503 overloaded"}, {}),
    "log": (loads.logged_requests, {"served", "400 invalid_http"}, {"blocks_log": True}),
}
_ALONE = list(SCENARIOS.values())
SCENARIOS["together"] = (
    lambda: loads.together(*(make() for make, _, _ in _ALONE)),
    set().union(*(outcomes for _, outcomes, _ in _ALONE)),
    {"max_files": 256, "blocks_log": True},
)
# A request, and one ten times its size. kvroute's own workers take no images.
SIZES = {
    "tokens in a prompt": (lambda count: loads.chat(loads.words(count)), 100_000, fleet.CARRIERS),
    "images of 4 MB": (loads.image_chat, 1, ("forward",)),
}
_HEADING = (
    f"{'carrier':8}{'scenario':12}{'pause s':>8}{'TTFT +s':>8}{'own lag':>8}{'peak MiB':>9}{'kept':>6}"
    f"{'worker':>7}{'kept':>6}  answers"
)


async def stress(processes, worker, carrier, name, flags):
    """Prints a row of the table, and returns what was missed."""
    make, outcomes, options = SCENARIOS[name]
    load = make()
    async with fleet.capped_router(processes, *flags, **options) as router:
        idle_s, watched = await idle_ttft_s(router.url), (router, worker)
        before_mb = list(map(fleet.resident_mb, watched))
        for process in watched:
            fleet.reset_peak(process)
        async with bystanders(router.url, idle_s) as seen:
            answers = await asyncio.to_thread(load, router.port)
            await asyncio.sleep(AFTERMATH_S)
        if router.popen.poll() is not None:
            return [f"the router ended: {router.log[-2000:]}"]
        kept_mb, peaks_mb = await _settled(watched, before_mb), list(map(fleet.peak_mb, watched))
        async with aiohttp.request("GET", router.url + "/metrics") as reply:
            scrape = Scrape(await reply.text())
    counts = Counter(answer.outcome for answer in answers)
    print(
        f"{carrier:8}{name:12}{seen.longest_pause_s:8.2f}{seen.longest_ttft_s:8.2f}{seen.own_lag_s:8.2f}"
        f"{peaks_mb[0]:9.0f}{kept_mb[0]:+6.0f}{peaks_mb[1]:7.0f}{kept_mb[1]:+6.0f} ",
        ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()),
        flush=True,
    )
    checks = {
        "a stream paused": seen.longest_pause_s > MAX_PAUSE_S,
        "a first token was late": seen.longest_ttft_s > MAX_ADDED_TTFT_S,
        "memory did not come back": max(kept_mb) > MAX_KEPT_MB,
        f"{len(seen.failures)} ordinary requests failed: {seen.failures[:1]}": seen.failures,
    }
    faults = _faults_in(answers, outcomes, scrape, "max_files" in options)
    return [words for words, is_missed in checks.items() if is_missed] + faults


async def _settled(watched, before_mb):
    deadline_s = time.monotonic() + SETTLING_S
    while True:
        kept_mb = [fleet.resident_mb(each) - mb for each, mb in zip(watched, before_mb, strict=True)]
        if max(kept_mb) <= MAX_KEPT_MB or time.monotonic() > deadline_s:
            return kept_mb
        await asyncio.sleep(0.5)


def _faults_in(answers, outcomes, scrape, lacks_files):
    faults, counted = [], Counter()
    for sample in scrape.samples:
        if sample.name == "kvroute_router_unserved_requests_total":
            counted[f"{sample.labels['code']} {sample.labels['reason']}"] += sample.value
    for answer, count in Counter(answers).items():
        is_our_refusal = answer.message and answer.outcome != "400 engine"
        names_limit = "limit" in answer.message or "maximum" in answer.message
        if answer.outcome not in outcomes:
            faults.append(f"{count} got {answer}")
        elif answer.is_cut and not lacks_files:
            # To hear a refused upload out takes a descriptor.
            faults.append(f"{count} were cut off while sending, before {answer}")
        elif is_our_refusal and not (names_limit or answer.outcome == "400 invalid_http"):
            faults.append(f"no limit is named in {answer}")
        elif is_our_refusal and counted[answer.outcome] < count:
            faults.append(f"{answer.outcome} was not counted")
    return faults


async def grow(processes, carrier, name, flags):
    """The router's cost of one request, and of one ten times its size."""
    (make, count, _), costs, missed = SIZES[name], [], []
    for size in (count, 10 * count):
        runs, peaks_mb = [], []
        async with fleet.capped_router(processes, *flags) as router:
            await idle_ttft_s(router.url)
            before_mb = fleet.resident_mb(router)
            fleet.reset_peak(router)
            for body in [make(size) for _ in range(3)]:
                began_s, began_cpu_s = time.monotonic(), fleet.cpu_s(router)
                answer = await asyncio.to_thread(loads.post, router.port, body)
                runs.append((time.monotonic() - began_s, fleet.cpu_s(router) - began_cpu_s))
                missed += [f"{size:,} {name}: {answer}"] * (answer.outcome != "served")
                peaks_mb.append(fleet.peak_mb(router))
        # The memory of the first alone, since the router's caches keep something of each.
        costs.append((*map(min, zip(*runs, strict=True)), peaks_mb[0] - before_mb))
        print(
            f"{carrier:8}{size:,} {name}: %.2f s, %.2f s of the router's CPU, %.0f MiB" % costs[-1],
            flush=True,
        )
    for what, small, large in zip(("time", "CPU", "memory"), *costs, strict=True):
        # The kernel counts CPU in whole ticks.
        if large > MAX_GROWTH * (small + (CPU_TICK_S if what == "CPU" else 0)):
            missed.append(f"ten times the {name} took {large / small:.1f} times the {what}")
    return missed


async def run(options):
    missed, flags = [], ["--processes", options.processes]
    print(_HEADING)
    for carrier in [options.carrier] if options.carrier else fleet.CARRIERS:
        if not set(options.scenarios) & {*SCENARIOS, "sizes"}:
            break
        with fleet.workers(carrier) as (processes, worker):
            for name in [each for each in options.scenarios if each in SCENARIOS]:
                missed += [
                    f"{carrier} {name}: {each}"
                    for each in await stress(processes, worker, carrier, name, flags)
                ]
            for name in [
                each for each in SIZES if "sizes" in options.scenarios and carrier in SIZES[each][2]
            ]:
                missed += [f"{carrier}: {each}" for each in await grow(processes, carrier, name, flags)]
    for name in [each for each in options.scenarios if each in mass_events.EVENTS]:
        seen = await mass_events.measure(name)
        missed += [f"{name}: a stream paused"] * (seen.longest_pause_s > MAX_PAUSE_S)
        missed += [f"{name}: {each}" for each in seen.failures[:1]]
    return missed


def main():
    names = [*SCENARIOS, "sizes", *mass_events.EVENTS, "overload"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", default=names, metavar="SCENARIO", help=", ".join(names))
    parser.add_argument("--carrier", choices=fleet.CARRIERS)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(names):
        parser.error(f"there is no scenario {unknown.pop()}")
    missed = asyncio.run(run(options))
    if "overload" in options.scenarios and subprocess.call([sys.executable, "-m", "benchmarks.live.flood"]):
        missed.append("overload: see above")
    if missed:
        raise SystemExit("\n".join(["Missed:", *missed]))
    print("Every target was met.")


if __name__ == "__main__":
    main()
