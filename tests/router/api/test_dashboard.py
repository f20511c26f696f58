import asyncio
import contextlib
import itertools

import pytest

from tests.support.browser import CHROMIUM, open_page
from tests.support.waiting import eventually

HOSTILE = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"
KEYS = '[[keys]]\nkey = "admin"\ntenant = "<b>ops</b>"\nadmin = true\n[[keys]]\nkey = "user"\ntenant = "t"'


@contextlib.asynccontextmanager
async def under_load(site):
    stopping = False

    async def converse(client):
        for turn in itertools.takewhile(lambda _: not stopping, itertools.count()):
            body = site.body(f"{client} says: " + "words " * (20 + turn % 50), model=HOSTILE, max_tokens=20)
            assert (await site.post(body))[0] == 200

    clients = asyncio.gather(*map(converse, range(8)))
    try:
        yield
    finally:
        stopping = True
        await clients


@pytest.mark.skipif(
    not CHROMIUM, reason="The dashboard was NOT tested: no chromium on PATH or KVROUTE_TEST_CHROMIUM"
)
async def test_an_operator_logs_in_watches_asks_why_and_steers(serve, tmp_path):
    (keys := tmp_path / "keys.toml").write_text(KEYS)
    site = await serve(
        workers={"model_name": HOSTILE, "num_workers": 3, "echo_delay_ms": 5}, api_keys=str(keys)
    )
    site.fleet.excuse_predictions("concurrent requests store the same prefixes")
    site.http.headers["authorization"] = "Bearer admin"

    async with open_page(f"{site.server.url}/dashboard", tmp_path / "profile") as page, under_load(site):
        await page.shows("#login", "Admin key")
        assert await page.texts("main") == []
        await page.submit("#key", "user")
        await page.shows("#problem", "not an admin key")
        await page.submit("#key", "admin")
        await page.shows("#tiles", "3 of 3")
        assert await page.texts("#workers .name") == [HOSTILE] * 3
        await page.shows("#requests .name", HOSTILE)
        shown = await page.texts("#requests .link")

        async def is_live():
            has_line = await page.evaluate(
                "document.querySelector('#hit-chart path.cached').getAttribute('d')"
            )
            return has_line and await page.texts("#requests .link") != shown

        await eventually(is_live)
        await page.click("#requests .link")
        await page.shows("dialog", "Candidates: 3 of 3")
        await page.shows("dialog .facts", HOSTILE)
        await page.shows("dialog .facts", "<b>ops</b>")
        await page.click("#close")
        await page.submit("#request-id", "<i>unknown")
        await page.shows("dialog", "No router has a record of the request '<i>unknown'")
        await page.click("#close")
        assert await page.evaluate("document.querySelectorAll('img, b, script').length") == 1

        await page.click("#workers button")
        await page.shows("#workers", "cordoned")
        assert sorted(each.state for each in site.router.status.workers()) == [
            "cordoned",
            "serving",
            "serving",
        ]
        await page.click("#workers button")
        await page.shows("#tiles", "3 of 3")
        await page.evaluate("policy.value = 'random'; policy.dispatchEvent(new Event('change'))")
        await eventually(lambda: site.router.placer.policy_name == "random")

        assert page.errors == [] and page.dialogs == ["Switch every router to the random policy?"]
        assert all(url.startswith((site.server.url, "data:")) for url in page.requested)
        # Had some markup slipped through, the page's policy would have stopped it.
        assert "TrustedHTML" in await page.evaluate("try { tiles.innerHTML = '<b>' } catch (e) { e.message }")
