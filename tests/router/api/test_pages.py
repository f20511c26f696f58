"""The router's pages in a real browser, used as an operator would in an incident."""

import asyncio
from collections import Counter

import pytest

from tests.support.browser import needs_chromium, open_page
from tests.support.crowd import Crowd
from tests.support.dashboard import NEVER_S, kill, open_dashboard, refreshed
from tests.support.metrics import Scrape
from tests.support.waiting import eventually

pytestmark = needs_chromium

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)"
KEYS = """
[[keys]]
key = "admin"
tenant = "<b>ops</b>"
admin = true
[[keys]]
key = "one-at-a-time"
tenant = "t"
max_concurrent = 1
"""
CHAT = "/v1/chat/completions"
WORKER_IDS = "#workers tbody td:first-child"


@pytest.fixture
def dashboard(chromium):
    return lambda site, *size, **options: open_dashboard(chromium, site.server.url, *size, **options)


async def test_the_counts_equal_the_clients_and_the_metrics_in_an_incident(serve, dashboard, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(KEYS)
    site = await serve(
        workers={"model_name": HOSTILE, "num_workers": 2, "echo_delay_ms": 5},
        api_keys=str(keys),
        failover_timeout=0.2,
        liveness_timeout=NEVER_S,
        target_tpot_ms=None,
    )
    await site.fleet.add_workers(engine="echo", model_name="doomed", echo_delay_ms=5)
    site.fleet.excuse_predictions("streams move")
    site.http.headers["authorization"] = "Bearer admin"
    seen = Counter()

    async def send(key="admin", text="hello", **fields):
        headers = {"authorization": f"Bearer {key}"}
        return await site.http.post(
            CHAT, json=site.body(text, **{"model": HOSTILE} | fields), headers=headers
        )

    async def finish(reply):
        is_broken = reply.status == 200 and b'"error"' in await reply.read()
        seen["failed" if is_broken or reply.status >= 500 else "served" if reply.ok else "refused"] += 1
        return reply.headers["x-request-id"]

    async def interrupted(**fields):
        reply = await send(stream=True, text="word " * 30, **fields)
        (worker,) = [w for w in site.fleet.workers if str(w.id) == reply.headers["x-kvroute-worker"]]
        await kill(site, worker)
        return await finish(reply)

    async with dashboard(site) as page:
        await page.shows("#login", "Admin key")
        await page.submit("#key", "one-at-a-time")
        await page.shows("#summary", "not an admin key")
        assert await page.texts("main") == []
        await page.submit("#key", "admin")
        await page.shows("#verdict", "All is well")

        for _ in range(5):
            await finish(await send())
        abandoned = await send("one-at-a-time", "x" * 9000, stream=True)
        limited = [await finish(await send("one-at-a-time")) for _ in range(3)]
        abandoned.close()
        await finish(await send("wrong"))
        await finish(await send(max_tokens=-1))
        await eventually(site.is_idle)
        moved, broken = await interrupted(), await interrupted(model="doomed")
        unplaced = [await finish(await send(model="doomed")) for _ in range(2)]
        assert seen == {"served": 6, "refused": 5, "failed": 3}

        await refreshed(page)
        metric = Scrape(await (await site.http.get("/metrics")).text())
        for name, status in (("served", "success"), ("refused", "rejected"), ("failed", "error")):
            assert await page.texts(f"#tile-{name} .figure") == [str(seen[name])]
            assert metric("kvroute_frontend_requests_total", status=status) == seen[name]
        await page.shows("#tile-served", "1 client left")
        assert metric("kvroute_frontend_requests_total", status="cancelled") == 1
        # Two requests lost their worker, but only one of them was finished elsewhere.
        assert await page.texts("#tile-moved .figure") == ["1"]
        await page.shows("#tile-moved", "1 stream continued")
        assert metric("kvroute_router_moved_requests_total") == 1
        assert metric("kvroute_router_continued_streams_total") == 1
        reasons = [
            [cell.strip() for cell in row.split("\t")[:2]] for row in await page.texts("#unserved tbody tr")
        ]
        assert reasons[:2] == [["503 no workers", "3"], ["429 rate limit exceeded", "3"]]
        assert metric("kvroute_router_unserved_requests_total", code="503", reason="no_workers") == 3
        assert metric("kvroute_router_unserved_requests_total", code="429") == 3

        # The router is still ready, for the other model.
        assert site.router.status.ready and await page.texts("#verdict") == ["Failing"]
        await page.shows("#summary", 'The model "doomed" is down: it has no workers.')
        await page.shows(
            "#problems", "3 of 15 requests failed in the last minute because no worker was ready"
        )
        await page.shows("#tile-workers", "1/3")
        await page.shows("#down", "it went silent")

        for request_id, words in (
            (limited[0], "It was refused with 429 because the key had too many requests open, or"),
            (unplaced[0], "It failed with 503 because no worker was ready."),
            (broken, "It failed with 503 after"),
            ("<i>unknown", "No router has a record of the request '<i>unknown'"),
            (moved, "It had to leave worker"),
        ):
            await page.press("Escape")
            await page.evaluate("$('request-id').value = ''")
            await page.submit("#request-id", request_id)
            await page.shows("#dialog-body > :first-child", words)
        await page.shows("dialog .facts", "<b>ops</b>")
        await page.shows("dialog .facts", HOSTILE)
        await page.click_at(await page.point_at("#full-id + button"))
        await page.shows("#full-id + button", "Copied")
        assert await page.evaluate("getSelection().toString()") == moved and len(moved) == 32
        assert await page.evaluate("document.querySelectorAll('img, b, script').length") == 1
        # Had some markup slipped through, the page's policy would have stopped it.
        assert "TrustedHTML" in await page.evaluate("try { tiles.innerHTML = '<b>' } catch (e) { e.message }")
        page.errors = [each for each in page.errors if "TrustedHTML" not in str(each)]


async def test_a_poor_hit_rate_and_a_queue_are_shown_and_old_values_never_pass_for_live(serve, dashboard):
    site = await serve(workers={"num_workers": 7}, policy="round-robin", target_tpot_ms=None)
    await site.post(site.body("new " * 100, max_tokens=1), headers={"x-request-id": "first"})
    async with dashboard(site, link="#request=first") as page:
        await page.shows("dialog .lead", "missed the cache")
        await page.click("#close")
        assert await page.texts("#tile-hits .toned") == []
        for number in range(21):
            await site.chat(str(number // 7) * 300, max_tokens=1)
        (queue := site.router.catalog.get("echo").queue).suspend(float("inf"))
        waiting = asyncio.create_task(site.post(site.body(), headers={"x-request-id": "patient"}))
        await eventually(lambda: len(queue))
        await refreshed(page)
        await page.shows("#tile-hits .warning")
        await page.shows("#top, #problems", "was possible, mostly because requests went past the workers")
        await page.shows("#waiting", "patient")
        queue.suspended_until_s = 0
        await waiting

        # Focus on a control keeps nothing from changing. This one comes by the page's own poll.
        await page.evaluate("$('policy').focus()")
        await site.post({"policy": "dynamo"}, "/admin/policy")
        await page.shows("#policy", "dynamo")
        await page.press("Enter")
        await page.evaluate("document.querySelector('dialog select').focus()")
        await page.press("End")
        (chosen,) = await page.texts("dialog .primary")
        await page.press("Tab")
        await page.press("Enter")
        await eventually(lambda: site.router.placer.policy_name != "dynamo")
        assert chosen == f"Switch every router to {site.router.placer.policy_name}"
        await page.hides("dialog")

        await page.click("#pause")
        await page.shows("#top", "Paused")
        await page.shows("#summary", "The values below are from")
        await page.click("#pause")
        await page.shows("#verdict", "Needs attention")
        # As when the router accepts a connection and then says nothing.
        assert (
            await page.evaluate("live.updatedAt -= 4000, showTopLine(), document.title")
            == "Not live · kvroute"
        )
        await site.server.stop()
        await refreshed(page)
        await page.shows("#summary", "The router does not answer. The values below are from")


async def test_rows_stay_in_place_and_an_action_names_its_target(serve, dashboard):
    site = await serve(workers={"num_workers": 4}, liveness_timeout=NEVER_S)
    first, second, third, last = sorted(site.fleet.workers, key=lambda worker: worker.id)
    rows = "[...$('workers').tBodies[0].rows].map((r) => [r.cells[0].innerText, r.getBoundingClientRect().y])"

    def cordoned():
        return [each.id for each in site.router.status.workers() if each.state == "cordoned"]

    async with dashboard(site) as page:
        await page.shows("#tile-workers", "4/4")
        spot = await page.point_at("#workers tr:nth-child(3) .action")
        before = await page.evaluate(rows)
        # Each of these would move the third row: one sorts first, and one leaves and opens a table above.
        site.router.controls.cordon(last.id, True)
        await kill(site, first)
        await eventually(lambda: len(site.router.status.workers()) == 3)
        await refreshed(page)
        assert await page.evaluate(rows) == before
        assert await page.texts("#workers td:nth-child(2)") == ["gone", "serving", "serving", "cordoned"]
        await page.shows(".held-note", "Held while in use")
        await page.shows("#summary", f"Worker {first.id} went silent")

        for verb, expected in (("Cordon", {third.id, last.id}), ("Release", {last.id})):
            await page.click_at(spot)
            assert await page.texts("dialog .primary") == [f"{verb} worker {third.id}"]
            confirm = await page.point_at("dialog .primary")
            await page.evaluate("lastUsedAt.clear(), refresh()")
            assert await page.evaluate(rows) == before
            await page.click_at(confirm)
            await page.send("Input.dispatchMouseEvent", type="mouseMoved", **spot)
            await page.hides("dialog")
            assert set(cordoned()) == expected

        await page.point_at("#verdict")
        await page.hides("#workers .left")
        await page.shows("#down", str(first.id))
        assert await page.texts(WORKER_IDS) == [str(each.id) for each in (last, second, third)]


async def test_a_thousand_workers_by_keyboard_on_a_phone(serve, dashboard):
    site = await serve(liveness_timeout=NEVER_S, stall_timeout=NEVER_S)
    crowd = Crowd(site.fleet.bus, site.fleet.workers[0].card, 999, [f"model-{n}" for n in range(9)])
    await crowd.beat()
    await eventually(lambda: len(site.router.membership.members) == 1000)

    async def tab_to(selector):
        for _ in range(20):
            await page.press("Tab")
            if await page.evaluate(f"document.activeElement.matches({selector!r})"):
                return
        raise AssertionError(f"Tab does not reach {selector}")

    async with dashboard(site, 390, 800) as page:
        await page.shows("#worker-range", "1–64 of 1,000 workers")
        assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        await tab_to("#models button")
        await page.press("End")
        await page.press("Enter")
        await page.shows("#worker-range", "1–64 of 111 workers, filtered from 1,000")
        await tab_to("#next")
        await page.press("Enter")
        await page.shows("#worker-range", "65–111 of 111")
        await tab_to("#workers th:nth-child(9) button")
        await page.press("Enter")
        await page.shows("#workers [aria-sort=descending]", "Running")
        running = [each.running_requests for each in site.router.status.workers() if each.model == "model-8"]
        shown = await page.texts("#workers td:nth-child(9)")
        assert list(map(int, shown)) == sorted(running, reverse=True)[:64]

        await tab_to("#workers .action")
        await page.press("End")
        await page.press("ArrowUp")
        before = await page.texts(WORKER_IDS)
        heading_is_seen = """{
            const {x, y, height} = workerTable.headings[0].getBoundingClientRect();
            workerTable.box.scrollTop > 0 && document.elementFromPoint(x + 9, y + height / 2).innerText
        }"""
        assert await page.evaluate(heading_is_seen) == "Worker"
        # Under the focus the order is held, but every value is new, even of rows that have left this page.
        await crowd.beat()
        await refreshed(page)
        now_running = {str(each.id): str(each.running_requests) for each in site.router.status.workers()}
        assert await page.texts(WORKER_IDS) == before
        assert await page.texts("#workers td:nth-child(9)") == [now_running[each] for each in before] != shown
        await page.press("Enter")
        await tab_to("dialog .primary")
        await page.press("Enter")
        await page.hides("dialog")
        await page.shows(f"[aria-label='Release worker {before[-2]}']:focus")

        await page.submit("#worker-search", "CORDONED model-8")
        await page.shows("#worker-range", "1 worker, filtered")
        assert await page.texts(WORKER_IDS) == [before[-2]]
        coloured = (
            "[...document.querySelectorAll('#verdict, .pill, .toned')].filter((e) => e.checkVisibility())"
        )
        signs = await page.evaluate(
            f"{coloured}.map((e) => e.innerText && getComputedStyle(e, '::before').content)"
        )
        assert {sign[1] for sign in signs} == {"✓", "▲"}
    await crowd.beat(state="gone")


async def test_the_api_page_sends_a_chat_with_nothing_from_another_host(serve, chromium):
    site = await serve(root_path="/llm")
    async with open_page(chromium, f"{site.server.url}/llm/docs") as page:
        await page.shows(".opblock-summary", "Continue a chat")
        await page.click(".opblock-summary-control")
        await page.shows("button.execute")
        await page.click("button.execute")
        await page.shows(".live-responses-table", '"finish_reason": "length"')
        assert page.errors == []
        assert all(url.startswith((f"{site.server.url}/llm/", "data:")) for url in page.requested)
