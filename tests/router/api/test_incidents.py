"""Incidents in which a dashboard could mislead, each read in a real browser on a desktop and on a phone.

Those with outside engines are in tests/engines/test_dashboard.py.
"""

import asyncio
import functools

import pytest

from kvroute.diagnosis.status import print_status
from kvroute_router.observe.worker_page import WorkerQuery
from tests.support.browser import needs_chromium
from tests.support.crowd import Crowd
from tests.support.dashboard import (
    PATIENT,
    column,
    each_size,
    heard_again,
    kill,
    look_up,
    lose,
    open_dashboard,
    refreshed,
    rows,
)
from tests.support.memory_network import MemoryNetwork
from tests.support.metrics import Scrape
from tests.support.waiting import eventually

pytestmark = needs_chromium

CHAT = "/v1/chat/completions"
TENANTS = ("ops", "shop", "search", "support")


@pytest.fixture
def calm(serve):
    return functools.partial(serve, **PATIENT)


@pytest.fixture
def dashboard(chromium):
    return lambda site, **options: open_dashboard(chromium, site.server.url, **options)


@pytest.fixture
def keys(tmp_path):
    """Each tenant's key is its name. That of "ops" is an admin's, and "search" may have one request open."""
    rights = {"ops": "admin = true", "search": "max_concurrent = 1"}
    tables = (f'[[keys]]\nkey = "{name}"\ntenant = "{name}"\n{rights.get(name, "")}\n' for name in TENANTS)
    (path := tmp_path / "keys.toml").write_text("".join(tables))
    return str(path)


def of(tenant, request_id=None):
    return {"authorization": f"Bearer {tenant}"} | ({"x-request-id": request_id} if request_id else {})


async def status_text(site, capsys):
    print_status("", await site.router.whole.overview(WorkerQuery()))
    return capsys.readouterr().out


async def kill_all(site):
    await heard_again(site.router, site.fleet.workers)
    for worker in list(site.fleet.workers):
        await site.fleet.kill(worker)
        await lose(site.router, worker.id)


async def open_streams(site, count):
    sockets = [await site.open_socket(site.body(f"{n} " * 20, stream=True)) for n in range(count)]
    await eventually(lambda: len(site.router.monitor.running) == count)
    return [writer for _, writer in sockets]


async def test_a_fleet_whose_clients_all_give_up_is_failing(calm, dashboard, capsys):
    site = await calm(workers=None, policy="round-robin")
    # Their steps take hours.
    await site.fleet.add_mock_workers(4, model="echo", speedup=1e-6)
    clients = await open_streams(site, 40)
    async with dashboard(site) as page:
        now, last = asyncio.get_running_loop().time, max(t.received_at_s for t in site.router.monitor.running)
        await eventually(lambda: now() > last + 1.1)
        for client in clients:
            client.close()
        await eventually(lambda: not site.router.monitor.running)
        async for _ in each_size(page):
            await page.shows("#verdict", "Failing")
            await page.shows("#summary", "served 0 of 40 requests")
            await page.shows("#tile-gave-up .figure", "40")
            assert set(await column(page, "requests", "Outcome")) == {"gave up"}
            assert await column(page, "models", "State") == ["failing"]
        # Between the two sizes a table is wider than the screen, and says so.
        await page.resize(800, 800)
        await refreshed(page)
        await page.shows(".remark", "Scroll sideways for more columns")
    assert (await status_text(site, capsys)).startswith('Failing. The model "echo" served 0 of 40 requests')
    await kill_all(site)


async def test_a_tenant_that_starts_its_prompts_with_the_time_is_named(calm, dashboard, keys, capsys):
    site = await calm(api_keys=keys)
    rules = " ".join(f"Rule {n}: answer question {n * n} in {n + 3} words." for n in range(60))
    for turn in range(12):
        for tenant, opening in (
            ("shop", f"It is 09:{turn:02}:{7 * turn % 60:02}. "),
            ("search", ""),
            ("support", ""),
        ):
            messages = [
                {"role": "system", "content": opening + rules},
                {"role": "user", "content": f"{turn}?"},
            ]
            assert (await site.post({"messages": messages, "max_tokens": 1}, headers=of(tenant)))[0] == 200

    async def findings():
        return (await (await site.http.get("/admin/waste", headers=of("ops"))).json())["findings"]

    await eventually(findings)
    async with dashboard(site, key="ops") as page:
        async for _ in each_size(page):
            await page.shows("#verdict", "Needs attention")
            await page.shows("#summary", 'The tenant "shop" wastes')
            [row], [finding] = await rows(page, "waste"), await findings()
            assert (row["Tenant"], row["Place"]) == ("shop", "messages[0]")
            assert row["Tokens"] == f"{finding['tokens']:,}" and "such as a time" in row["What to change"]
            first, *others = await rows(page, "tenants")
            assert (first["Tenant"], first["Served"]) == ("shop", "12")
            assert int(first["Share of prefill"].rstrip("%")) > 75
            assert {each["Tenant"]: each["Wasted tokens"] for each in others} == {
                "search": "–",
                "support": "–",
            }
    text = await status_text(site, capsys)
    assert f"shop, echo, messages[0]: {finding['tokens']:,} tokens" in text and finding["advice"] in text


async def test_streams_that_lose_every_worker_wait_and_then_count_as_not_continued(
    calm, dashboard, monkeypatch
):
    site = await calm(workers={"num_workers": 2, "echo_delay_ms": 50}, failover_timeout=0.01)
    reacquire, time_runs_out = site.router.leases.reacquire, asyncio.Event()

    async def reacquire_slowly(*arguments):
        await time_runs_out.wait()
        return await reacquire(*arguments)

    # The wait for another worker lasts for as long as the page is being read.
    monkeypatch.setattr(site.router.leases, "reacquire", reacquire_slowly)
    site.fleet.excuse_predictions("workers die")
    body = site.body("x" * 9000, stream=True)
    replies = [await site.http.post(CHAT, json=body, headers={"x-request-id": f"s{n}"}) for n in range(3)]
    await kill_all(site)
    async with dashboard(site, link="#request=s0") as page:
        async for _ in each_size(page):
            await page.shows("dialog .lead", "waiting for a")
            assert "running" not in (await page.texts("dialog .lead"))[0]
            await page.shows("#tile-waiting", "3 in the router")
            assert await column(page, "waiting", "Waiting for") == ["a worker, having lost one"]
        time_runs_out.set()
        for reply in replies:
            assert b"no_workers" in await reply.read()
        async for _ in each_size(page):
            # The dialog has stayed open, and has followed the request.
            await page.shows("dialog .lead", "It failed with 503 after")
            await page.shows("#tile-failed", "3 streams could not be continued")
            assert await page.texts("#tile-failed .figure") == ["3"]
        await page.press("Escape")
        await eventually(lambda: page.evaluate("location.hash === ''"))
    metric = Scrape(await site.router.whole.metrics())
    assert metric("kvroute_router_unmovable_streams_total", reason="no_worker") == 3


async def test_a_cordon_outlives_the_only_router_and_the_page_says_that_it_restarted(calm, dashboard):
    site = await calm(workers={"num_workers": 3})
    cordoned = site.fleet.workers[0]
    await site.post({}, f"/admin/workers/{cordoned.id}/cordon")
    await eventually(lambda: site.router.membership.members[cordoned.id].heartbeat.cordon)
    await site.fleet.remove_router(site.router)
    site = await calm(workers=None, policy="round-robin")
    for _ in range(6):
        async with site.http.post(CHAT, json=site.body()) as reply:
            assert reply.ok and reply.headers["x-kvroute-worker"] != str(cordoned.id)
    async with dashboard(site) as page:
        async for _ in each_size(page):
            await page.shows("#notices", "This router started or restarted")
            await page.shows("#summary", "2 workers serving (1 cordoned), and 6 of 6 requests served")
            first = (await rows(page, "workers"))[0]
            assert (first["Worker"], first["State"]) == (str(cordoned.id), "cordoned")


async def test_caching_that_is_off_is_not_blamed_on_evictions(calm, dashboard):
    site = await calm(workers={"enable_prefix_caching": False})
    for number in range(21):
        await site.post(site.body("same " * 100, max_tokens=1), headers={"x-request-id": f"r{number}"})
    async with dashboard(site, link="#request=r20") as page:
        async for _ in each_size(page):
            await page.shows("dialog .lead", "prefix caching is off on worker")
            await page.shows("#summary", "mostly because prefix caching is off")
            assert await column(page, "workers", "Index") == ["caching off"]
            assert "evicted\t0.0%" in await page.evaluate("$('causes').innerText")


async def test_requests_that_wait_inside_workers_count_as_waiting(calm, dashboard):
    site = await calm(workers={"num_workers": 2, "max_num_seqs": 1, "echo_delay_ms": 50}, policy="dynamo")
    site.fleet.excuse_predictions("no request ends")
    sockets = [await site.open_socket(site.body(f"{n} " * 3000, stream=True)) for n in range(16)]
    await eventually(lambda: sum(each.waiting_requests for each in site.router.status.workers()) == 14)
    async with dashboard(site) as page:
        async for _ in each_size(page):
            await page.shows("#tile-waiting", "0 in the router, 14 in workers")
            assert (
                await page.texts("#tile-waiting .figure") == await column(page, "models", "Waiting") == ["14"]
            )
            assert sum(map(int, await column(page, "workers", "Waiting"))) == 14
    for _, writer in sockets:
        writer.close()


async def test_the_slowest_failed_and_uncached_requests_are_listed_by_tenant_and_model(calm, dashboard, keys):
    site = await calm(workers={"model_name": "acme/chat", "echo_delay_ms": 1}, api_keys=keys)
    await site.fleet.add_workers(engine="echo", model_name="umbra/chat", echo_delay_ms=0)

    async def ask(tenant, request_id, text="hello", **fields):
        body = site.body(text, **{"model": "acme/chat", "max_tokens": 1} | fields)
        return (await site.post(body, headers=of(tenant, request_id)))[1]

    reply = await ask("shop", "cold", "new " * 2500, model="umbra/chat")
    await ask("support", "lost", model="gpt-nine")
    async with site.http.post(
        CHAT, json=site.body("x" * 9000, model="acme/chat", stream=True), headers=of("search")
    ):
        await ask("search", "limited")
    await eventually(site.is_idle)
    # They push all of those out of the latest.
    for number in range(52):
        await ask("support", f"later-{number}")
    kept = (await (await site.http.get("/admin/requests?limit=1000", headers=of("ops"))).json())["requests"]
    waits = {each["id"]: each["ttft_ms"] or each["duration_ms"] for each in kept}

    async def listed(*clicks, **choices):
        for selector in clicks:
            await page.click(selector)
        for name, value in choices.items():
            choice = f"$('request-{name}')"
            await page.evaluate(f"{choice}.value = {value!r}, {choice}.dispatchEvent(new Event('change'))")
        await refreshed(page)
        return await column(page, "requests", "Request")

    async with dashboard(site, key="ops") as page:
        async for _ in each_size(page):
            assert (await listed("[value=recent]", tenant="", model=""))[:2] == ["later-51", "later-50"]
            slowest = await listed("[data-list=slowest]")
            assert [waits[each] for each in slowest] == sorted(waits.values(), reverse=True)[:50]
            assert (await listed("[data-list=uncached]"))[0] == "cold"
            assert {"limited", "lost"} <= set(await listed("[data-list=failed]"))
            assert await listed(tenant="support") == ["lost"]
            assert await listed("[value=recent]", tenant="", model="umbra/chat") == ["cold"]
            assert await listed("[aria-label='List the requests of shop']") == ["cold"]
            assert await column(page, "models", "Model") == ["acme/chat", "umbra/chat"]
            refusals = {row["Answer"]: (row["Tenant"], row["Model"]) for row in await rows(page, "unserved")}
            await page.shows("#top, #problems", '(429, to the tenant "search")')
            assert refusals["429 rate limit exceeded"][0] == "search"
            assert refusals["404 model not found"] == ("support", "gpt-nine")
            for request_id, words in (
                ("limited", '"search"'),
                ("lost", '"gpt-nine"'),
                (reply["id"], "missed"),
            ):
                await look_up(page, request_id)
                await page.shows("dialog .lead", words)
            await page.shows("#full-id", "cold")


async def test_only_the_table_with_the_focus_holds_still(calm, dashboard):
    site = await calm(workers={"num_workers": 5})
    await site.chat()
    top = "Math.round(document.activeElement.getBoundingClientRect().top)"
    async with dashboard(site) as page:
        async for _ in each_size(page):
            await page.evaluate(
                "document.activeElement.blur(), document.querySelector('#requests tbody button').focus()"
            )
            await page.press("Enter")
            await page.shows("dialog .lead", "served it")
            await page.press("Escape")
            await eventually(lambda: page.evaluate("location.hash === ''"))
            held, place = await column(page, "requests", "Request"), await page.evaluate(top)
            await site.post(site.body(model="unknown"))
            await kill(site, dead := site.fleet.workers[0])
            await page.shows("#down", str(dead.id))
            assert len(await page.texts("#problems li")) == 2
            assert await page.evaluate(
                "$('problems').closest('section').offsetHeight >= Math.max(20, $('problems').scrollHeight)"
            )
            assert await column(page, "requests", "Request") == held
            assert abs(await page.evaluate(top) - place) <= 1
            await page.shows(".held-note", "Held while in use")


async def test_cordoning_a_models_last_worker_comes_with_a_warning(calm, dashboard):
    site = await calm(workers={"num_workers": 2})
    first, second = site.fleet.workers
    async with dashboard(site) as page:
        async for _ in each_size(page):
            await page.press("Escape")
            site.router.controls.cordon(second.id, False)
            await refreshed(page)
            await page.click(f"[aria-label='Cordon worker {first.id}']")
            await page.shows("dialog .primary", f"Cordon worker {first.id}")
            assert await page.texts("dialog .callout") == []
            # Another operator takes the other one away while the dialog is open.
            site.router.controls.cordon(second.id, True)
            await refreshed(page)
            await page.shows("dialog .callout", 'This is the last worker that serves "echo"')


async def test_crashed_workers_are_missing_only_until_they_are_replaced(calm, dashboard):
    site = await calm()
    crowd = Crowd(site.fleet.bus, site.fleet.workers[0].card, 63 + 24, ["echo"])
    ids, members = list(crowd.cards), site.router.membership.members
    crashed, survivors, replacements = ids[:24], ids[24:63], ids[63:]
    for _ in range(2):
        await crowd.beat(crashed + survivors)
    await eventually(lambda: len(members) == 64)
    # These come before the router has noticed the crash.
    await crowd.beat(replacements[:4])
    await eventually(lambda: len(members) == 68)
    await lose(site.router, *crashed)
    async with dashboard(site) as page:
        await page.shows("#tile-workers", "44/64")
        await page.shows("#summary", "20 workers went silent")
        await crowd.beat(replacements)
        async for _ in each_size(page):
            await page.shows("#tile-workers", "64/64")
            assert await page.texts("#verdict") == ["All is well"] and await page.texts("#down") == []
    await crowd.beat(state="gone")


async def test_workers_and_their_need_go_by_role_and_splits_are_counted(calm, dashboard, capsys):
    site = await calm(workers=None, min_remote_prefill_tokens=200)
    network = MemoryNetwork()
    for role in ("prefill", "decode", "decode"):
        await site.fleet.add_mock_workers(1, model="echo", role=role, network=network, speedup=0)
    for text in ("long " * 200, "short", "brief"):
        await site.chat(text, max_tokens=1)
    await eventually(lambda: site.router.status.demand.needed()["echo"].prefill_workers)
    async with dashboard(site) as page:
        async for _ in each_size(page):
            [model], [splits] = await rows(page, "models"), await rows(page, "splits")
            assert model["Workers"] == "decode: 2 serving\nprefill: 1 serving"
            assert model["Workers needed"] == "decode 1\nprefill 1"
            assert (splits["Split"], splits["Why the others were not split"]) == ("1 of 3", "2 short")
    assert "Split: 1 of 3 (0 attempts failed). Not split: short 2." in await status_text(site, capsys)
    metric = Scrape(await site.router.whole.metrics())
    assert [metric("kvroute_router_serving_workers", role=each) for each in ("prefill", "decode")] == [1, 2]
    assert metric("kvroute_router_workers_needed", role="prefill") == 1
    assert metric("kvroute_router_split_requests_total") == 1
    assert metric("kvroute_router_unsplit_requests_total", reason="short") == 2
