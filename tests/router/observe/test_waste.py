"""The report of wasted prefill, against what workers compute before and after its advice is followed."""

import asyncio
import pickle
import random

import msgspec
import pytest

from kvroute_protocols.codec import Reader, encode
from kvroute_router.observe.waste import finder, sketches
from kvroute_router.observe.waste.chunks import cut
from kvroute_router.observe.waste.report import WINDOW_S
from kvroute_router.observe.waste.sketches import Sketch
from tests.support.applications import (
    HEALTHY,
    PATHS,
    RARER,
    WASTEFUL,
    Application,
    Prompt,
    noise,
    prose,
    system_place,
    tool,
    turn_place,
)
from tests.support.tenant_traffic import on_an_engine, on_own_workers, smol_model
from tests.support.virtual_time import run_virtual

CHAT, PLAIN = PATHS[0], PATHS[3]


def expected(habit, path):
    """The kind, the place, and words of the advice."""
    system, tools = system_place(path), "prompt" if path == PLAIN else "tools"
    return {
        "timestamp": ("changing_value", system, "near the start"),
        "coarse_clock": ("changing_value", system, "near the start"),
        "request_id": ("changing_value", system, "of the way through"),
        "value_last": ("changing_value", system, "of the way through"),
        "value_in_question": ("changing_value", turn_place(path, 0), "move it to the end"),
        "shuffled_tools": ("reordered", tools, "changing order"),
        "shuffled_keys": ("reordered", tools, "changing order"),
        "shuffled_rules": ("reordered", system, "changing order"),
        "value_in_tool": ("changing_value" if path == PLAIN else "changed_tools", tools, "chang"),
        "sliding_window": ("rewritten_history", turn_place(path, 0), "Only append"),
        "pruned_results": ("rewritten_history", turn_place(path, 16), "Only append"),
    }[habit]


async def check(traffic, habit, seed, path, num_requests=12):
    application, tenant = Application(habit, seed, num_requests), f"{habit}-{seed}"
    before = await traffic.prefill_of(application.prompts(), path, tenant)
    if habit in HEALTHY:
        assert not traffic.findings_of(tenant)
        return
    (finding,) = traffic.findings_of(tenant)
    kind, place, words = expected(habit, path)
    assert (finding.model, finding.kind, finding.place) == ("m", kind, place), tenant
    assert words in finding.advice and "another change" not in finding.advice, tenant
    after = await traffic.prefill_of(application.prompts(mended=True), path, f"{tenant}-mended")
    assert before - after == pytest.approx(finding.tokens, rel=0.2), tenant
    assert not traffic.findings_of(f"{tenant}-mended")


def on_virtual_workers(test, **fleet):
    async def run():
        async with on_own_workers(**fleet) as traffic:
            await test(traffic)

    run_virtual(run())


@pytest.mark.parametrize("is_real", [False, True], ids=["bytes", "real vocabulary"])
def test_each_habit_is_named_with_its_place_and_saving(is_real):
    async def test(traffic):
        for number, habit in enumerate(WASTEFUL + RARER + HEALTHY):
            seed = number + 2 * is_real
            await check(traffic, habit, seed, PATHS[seed % 4])
            await asyncio.sleep(10)

    on_virtual_workers(test, **(smol_model() if is_real else {}))


def test_of_five_tenants_at_once_the_three_that_waste_are_named():
    habits = ("timestamp", "request_id", "shuffled_tools", "chats", "all_new")

    async def prefills(traffic, mended):
        sent = (traffic_of(traffic, habit, mended) for habit in habits)
        return dict(zip(habits, await asyncio.gather(*sent), strict=True))

    def traffic_of(traffic, habit, mended):
        return traffic.prefill_of(Application(habit, 20).prompts(mended=mended), CHAT, habit + "*" * mended)

    async def test(traffic):
        before, after = await prefills(traffic, False), await prefills(traffic, True)
        findings = traffic.report().findings
        places = {"timestamp": "messages[0]", "request_id": "messages[0]", "shuffled_tools": "tools"}
        assert sorted((each.tenant, each.place) for each in findings) == sorted(places.items())
        for each in findings:
            assert before[each.tenant] - after[each.tenant] == pytest.approx(each.tokens, rel=0.2)

    on_virtual_workers(test)


@pytest.mark.parametrize("tokenizes", [True, False], ids=["exact tokens", "estimated tokens"])
async def test_an_outside_engine_gives_the_same_findings(tmp_path, monkeypatch, tokenizes):
    # The clock is real, and so would be the budget.
    monkeypatch.setattr(finder, "BURST_S", 60)
    options = {} if tokenizes else {"dialect": "openai", "tokenizes": False, "events": False, "root": None}
    async with on_an_engine(tmp_path, state="exact" if tokenizes else "approximate", **options) as traffic:
        for number, habit in enumerate(("timestamp", "shuffled_tools", "request_id", "chats")):
            await check(traffic, habit, 3, PATHS[(number + tokenizes) % 4], num_requests=6)


def test_routers_know_the_turns_that_the_others_have_served():
    async def test(traffic):
        await traffic.prefill_of(Application("chats", 0).prompts(), CHAT, "so that they hear of each other")
        for habit in ("coarse_clock", "sliding_window", "agent"):
            await check(traffic, habit, 1, CHAT)

    on_virtual_workers(test, num_routers=3)


def stamped(count, text="Follow the rules. " * 60):
    return [Prompt(f"It is {number * 7919}. {text}", [], ["Hello."]) for number in range(count)]


def test_prompts_are_compared_only_within_a_tenant_and_a_salt():
    async def test(traffic):
        for number, prompt in enumerate(stamped(12)):
            # Not even tenants who share a cache are compared.
            await traffic.prefill_of([prompt], CHAT, f"t{number}", shares_cache=True)
            await traffic.send(CHAT, prompt.on(CHAT) | {"cache_salt": f"user {number}"}, "salted")
        for number, prompt in enumerate(stamped(24)[12:]):
            await traffic.prefill_of([prompt], CHAT, f"t{number}", shares_cache=True)
        assert not traffic.report().findings
        await traffic.prefill_of(stamped(25)[24:], CHAT, "t0", shares_cache=True)
        assert [(each.tenant, each.requests) for each in traffic.report().findings] == [("t0", 2)]

    on_virtual_workers(test)


def test_two_causes_are_one_finding_that_names_both():
    async def test(traffic):
        rng = random.Random(0)
        tools = [tool(rng, f"t{number}") for number in range(8)]
        prompts = [Prompt(each.system, rng.sample(tools, 8), each.turns) for each in stamped(8)]
        before = await traffic.prefill_of(prompts, PATHS[1], "both")
        after = await traffic.prefill_of(
            [Prompt(prompts[0].system, tools, ["Hello."])] * 8, PATHS[1], "mended"
        )
        (finding,) = traffic.report().findings
        assert 'near the start of the field "system"' in finding.advice and "The tools" in finding.advice
        assert finding.tokens == pytest.approx(before - after, rel=0.2)

    on_virtual_workers(test)


def test_a_long_healthy_conversation_is_seldom_examined_and_yet_its_rewriting_is_seen():
    async def test(traffic):
        rng, waste = random.Random(0), traffic.routers[0].monitor.waste
        turns, remembered = [prose(rng, 100) for _ in range(101)], 0
        for _ in range(60):
            size_bytes = waste.recent.size_bytes
            await traffic.send(CHAT, Prompt("Be brief.", [], turns).on(CHAT), "agent")
            assert not traffic.report().findings
            remembered += waste.recent.size_bytes > size_bytes
            turns += [prose(rng, 100), prose(rng, 100)]
        assert remembered <= 10
        mended = await traffic.prefill_of([Prompt("Be brief.", [], turns)], CHAT, "other")
        prompts = [Prompt("Be brief.", [], turns[20:]), Prompt("Be brief.", [], [*turns[40:], "Yes.", "No."])]
        rewritten = await traffic.prefill_of(prompts, CHAT, "agent")
        (finding,) = traffic.report().findings
        assert finding.kind == "rewritten_history" and rewritten > mended
        assert finding.tokens == pytest.approx(rewritten - 300, rel=0.2)

    on_virtual_workers(test)


def test_beyond_its_budget_it_examines_a_sample_and_still_gives_the_whole_saving(monkeypatch):
    monkeypatch.setattr(finder, "BURST_S", 0.001)
    monkeypatch.setattr(finder, "CORE_SHARE", 0.001)
    monkeypatch.setattr(sketches, "MAX_SKETCH_BYTES", 4000)

    async def test(traffic):
        prompts, waste = stamped(80), traffic.routers[0].monitor.waste
        before = await traffic.prefill_of(prompts, CHAT, "busy")
        (finding,) = traffic.report().findings
        (minute,) = waste.tally.minutes(asyncio.get_running_loop().time())
        assert minute.prefills["busy", "m"].examined < before / 4
        assert 0 < waste.recent.size_bytes <= 4000
        after = await traffic.prefill_of(prompts[:1] * 80, CHAT, "mended")
        assert finding.tokens == pytest.approx(before - after, rel=0.2)

    on_virtual_workers(test)


def test_findings_come_largest_first_with_their_shares_and_then_expire():
    async def test(traffic):
        total = await traffic.prefill_of(stamped(3), CHAT, "small")
        total += await traffic.prefill_of(stamped(9), CHAT, "large")
        await asyncio.sleep(100)
        report = traffic.report()
        assert [(each.tenant, each.requests) for each in report.findings] == [("large", 8), ("small", 2)]
        largest = report.findings[0]
        assert (report.prefilled_tokens, largest.share) == (total, round(largest.tokens / total, 4))
        assert (largest.example, round(largest.last_seen_s)) == ("r11", 100)
        await asyncio.sleep(WINDOW_S - 100 + 60)
        assert (traffic.report().findings, traffic.report().prefilled_tokens) == ([], 0)

    on_virtual_workers(test)


def test_no_text_and_no_tokens_are_kept_or_sent_to_peers():
    async def test(traffic):
        secret, waste = "the password is swordfish ", traffic.routers[0].monitor.waste
        for path in PATHS:
            await traffic.prefill_of(stamped(3, secret * 40), path, path)
        assert len(traffic.report().findings) == 4
        kept = pickle.dumps({name: value for name, value in vars(waste).items() if not callable(value)})
        assert b"sword" not in kept and "sword".encode("utf-32-le") not in kept

    on_virtual_workers(test)


def test_a_wasteful_requests_own_explanation_has_the_advice():
    async def test(traffic):
        first, second = [await traffic.explained(CHAT, each.on(CHAT)) for each in stamped(2)]
        assert first["waste"] is None and "seen this prompt before" in first["why"]
        assert second["waste"]["tokens"] == pytest.approx(second["misses"]["new"], rel=0.1)
        assert second["why"].endswith("repeat an earlier prompt, but after a difference in messages[0].")
        assert any("Remove it" in note for note in second["notes"])

    on_virtual_workers(test)


def test_a_worker_with_caching_off_makes_no_finding():
    async def test(traffic):
        await traffic.prefill_of(stamped(4), CHAT, "t")
        assert not traffic.report().findings

    on_virtual_workers(test, prefix_caching=False)


def test_a_malformed_sketch_from_the_bus_is_refused():
    sketch, heard = Sketch(router=1, scope=1, digests=b"1234", sizes=b"1234", ending=0), []
    reader = Reader(Sketch, heard.append)
    reader(encode(sketch))
    for digests in (b"123", b"12345678", bytes(2**20)):
        reader(
            encode(sketch)[:1]
            + msgspec.msgpack.encode(
                msgspec.to_builtins(sketch, builtin_types=[bytes]) | {"digests": digests}
            )
        )
    assert (heard, reader.refused) == ([sketch], 3)


@pytest.mark.parametrize("seed", range(5))
def test_an_insertion_changes_only_the_chunks_beside_it(seed):
    rng = random.Random(seed)
    for text in (prose(rng, 3000), noise(rng, 3000), "Be brief. " * 300, "x" * 1500 + "y" * 1500):
        data, at = text.encode(), rng.choice((0, 3000)) if "xx" in text else rng.randrange(3000)
        digests, sizes = cut(data, seed)
        assert sum(sizes) == len(data)
        changed = zip(*cut(data[:at] + b"12:34:56 " + data[at:], seed), strict=True)
        assert sum(size for digest, size in changed if digest not in digests) < 200


def test_no_edit_of_a_prompt_breaks_its_record_or_saves_more_than_was_computed(caplog):
    def edited(rng, items, make):
        items, at = list(items), rng.randrange(len(items) + 1)
        items[at : at + rng.choice((0, 1, 2))] = [make() for _ in range(rng.choice((0, 1, 2)))]
        return rng.sample(items, len(items)) if rng.random() < 0.1 else items

    async def test(traffic):
        rng = random.Random(0)

        def text():
            return rng.choice((prose(rng, 300), noise(rng, 30), "x" * 200, "ok", " "))

        for path in PATHS:
            rules, tools, turns, prefilled = [text()] * 3, [], [text()], 0
            for _ in range(40):
                rules = edited(rng, rules, text) if rng.random() < 0.4 else rules
                tools = edited(rng, tools, lambda: tool(rng, "t")) if rng.random() < 0.3 else tools
                turns = [*edited(rng, turns[-12:], text), text()]
                prefilled += await traffic.prefill_of([Prompt("".join(rules), tools, turns)], path, path)
            assert 0 < sum(each.tokens for each in traffic.findings_of(path)) < prefilled

    on_virtual_workers(test)
    assert not caplog.records
