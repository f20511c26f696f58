"""Mixed requests with cancellations, moves and a restart. The usage log is held to what clients were told."""

import asyncio
import random
import signal
from collections import Counter
from contextlib import suppress

import aiohttp

from benchmarks.router.front_load import text
from benchmarks.teams.fleet import ADMIN, new_conversation, open_fleet
from tests.support.metrics import Scrape
from tests.support.teams import counts_in, read_log, replace_file, rollout
from tests.support.waiting import eventually

USERS, BREAKS = 16, 4


async def send(fleet, router, count, seed, replies, on_request=lambda left: None):
    """Add `count` requests' replies to `replies`, as (what was told, whether the client left)."""

    async def user(rng):
        nonlocal count
        while count > 0:
            conversation = new_conversation(rng, max_tokens=rng.randint(4, 16))
            for _ in range(3):
                if (count := count - 1) < 0:
                    return
                on_request(count)
                stream = rng.random() < 0.7
                options = {"leaves": stream and rng.random() < 0.15, "wants_usage": rng.random() < 0.7}
                told = await conversation.say(
                    fleet.http, text(rng, 10), stream=stream, url=router.url, temperature=0, **options
                )
                replies.append((told, options["leaves"]))

    async def until_refused(rng):
        with suppress(aiohttp.ClientError):
            await user(rng)

    await asyncio.gather(*(until_refused(random.Random(f"{seed} {each}")) for each in range(USERS)))


def sums(counts):
    return [sum(column) for column in zip(*counts, strict=True)]


async def compare_counters(fleet, router, first_line):
    async def read():
        async with fleet.http.get(router.url + "/metrics", headers=ADMIN) as reply:
            scrape = Scrape(await reply.text())
        lines = read_log(fleet.log)[first_line:]
        assert scrape("kvroute_frontend_inflight_requests") == 0
        assert scrape("kvroute_frontend_requests_total") == len(lines)
        return scrape, lines

    scrape, lines = await eventually(read, interval_s=0.2)
    counted = [
        int(scrape("kvroute_router_tenant_tokens_total", kind=each))
        for each in ("prompt", "cached", "output")
    ]
    moved = int(scrape("kvroute_router_moved_requests_total"))
    print(f"  {len(lines)} lines, {moved} moved: counters {counted}, log {sums(map(counts_in, lines))}")


async def run(engines, requests):
    async with open_fleet(engines, can_break=True) as fleet:
        replace_file(fleet.aliases, rollout(50))
        print("Usage log, as prompt, cached and output tokens")
        replies, half = [], requests // 2

        def break_some(left):
            if left % (half // BREAKS * 2) == half // BREAKS:
                fleet.break_replies()

        async def stop_under_load(router, number, into):
            await send(
                fleet,
                router,
                10 * USERS,
                number,
                into,
                lambda left: left == 5 * USERS and router.signal(number),
            )
            await router.exit_status()

        router = await fleet.router()
        await send(fleet, router, half, "first", replies, break_some)
        await compare_counters(fleet, router, 0)
        await stop_under_load(router, signal.SIGTERM, replies)
        first_line, router = len(read_log(fleet.log)), await fleet.router()
        await send(fleet, router, half, "second", replies, break_some)
        await compare_counters(fleet, router, first_line)
        report(replies, read_log(fleet.log))

        await stop_under_load(router, signal.SIGKILL, last := [])
        logged = {line["request_id"] for line in read_log(fleet.log)}
        whole = [told for told, has_left in last if told.usage and not has_left]
        lost = sum(told.headers["x-request-id"] not in logged for told in whole)
        print(f"  SIGKILL with {USERS} requests open: {lost} of {len(whole)} whole replies have no line")


def report(replies, lines):
    by_id = {line["request_id"]: line for line in lines}
    pairs = [(told, has_left, by_id.get(told.headers["x-request-id"])) for told, has_left in replies]
    whole = [(told.usage, line) for told, has_left, line in pairs if line and not (has_left or told.error)]
    stated = [(usage, counts_in(line)) for usage, line in whole if usage]
    silent = [bool(line["estimated"]) for usage, line in whole if not usage]
    outcomes = Counter(line["outcome"] for line in lines)
    estimates = Counter((line["outcome"], *line["estimated"]) for line in lines if line["estimated"])
    print(f"  {len(replies)} requests, {len(lines)} lines: {dict(outcomes)}")
    print(f"  without a line {sum(line is None for *_, line in pairs)}, with two {len(lines) - len(by_id)}")
    print(f"  failed {[told.error for told, *_ in pairs if told.error]}")
    print(f"  {len(stated)} replies stated counts, and {sum(a != b for a, b in stated)} differ from the log")
    print(f"  told {sums(told for told, _ in stated)}, log {sums(line for _, line in stated)}")
    print(f"  {len(silent)} streams did not ask, and {sum(silent)} of them have an estimate")
    print(f"  estimates: {dict(estimates)}")
