"""The dashboard in a real browser, read at the size of a small desktop and of a phone."""

import contextlib

from tests.support.browser import open_page
from tests.support.waiting import eventually

DESKTOP, PHONE = (1280, 800), (390, 800)
# For timeouts that a test must not meet, however long its processes stall.
NEVER_S = 3600
# A stalled test process must not make a request slow, or a worker silent.
PATIENT = {
    "liveness_timeout": NEVER_S,
    "stall_timeout": NEVER_S,
    "target_ttft_ms": 1e9,
    "target_tpot_ms": None,
}

# Names and request ids may end in an ellipsis, and have a title that gives them whole. Nothing else is cut.
_LAYOUT_FAULTS = """{
    const seen = (selector) => [...document.querySelectorAll(selector)].filter((e) => e.checkVisibility());
    const overflows = (e) => e.scrollWidth > e.clientWidth;
    const lines = (e) => {
        const range = document.createRange();
        range.selectNodeContents(e);
        return new Set([...range.getClientRects()].map((box) => Math.round(box.y))).size;
    };
    [
        ...seen("html, dialog, .scroll, #tiles .card").filter(overflows).map((e) => ["too wide", e]),
        ...seen(".scroll :is(th, td):not(:has([title]))").filter(overflows).map((e) => ["cut", e]),
        ...seen(".mono").filter((e) => lines(e) > 1).map((e) => ["broken", e]),
    ].map(([fault, e]) => `${fault}: ${e.closest("[id]")?.id} ${e.innerText.slice(0, 60)}`)
}"""


@contextlib.asynccontextmanager
async def open_dashboard(chromium, url, *size, link="", key=None):
    """Checks at the end that the page had no error, and asked no other host for anything."""
    async with open_page(chromium, f"{url}/dashboard{link}", *size) as page:
        if key:
            await page.shows("#login", "Admin key")
            await page.submit("#key", key)
        yield page
        assert page.errors == []
        assert all(each.startswith((url, "data:")) for each in page.requested)


async def refreshed(page):
    """Sooner than its own next poll, which may overtake it."""
    await page.shows("main")
    await page.evaluate("""(async () => {
        const before = live.overview;
        do await refresh(); while (live.overview === before && !live.failure);
    })()""")


async def each_size(page):
    """Yields once at each size, and then checks that nothing was cut off, off the screen or broken in two."""
    for size in (DESKTOP, PHONE):
        await page.resize(*size)
        await refreshed(page)
        yield size
        await check_layout(page)


async def check_layout(page):
    assert await page.evaluate(_LAYOUT_FAULTS) == []


async def rows(page, table):
    """Each row as a map from its columns' titles to their text."""
    cells = "[...row.cells].map((cell) => [cell.dataset.label, cell.innerText.trim()])"
    return await page.evaluate(f"[...$({table!r}).tBodies[0].rows].map((row) => Object.fromEntries({cells}))")


async def column(page, table, title):
    return [row[title] for row in await rows(page, table)]


async def look_up(page, request_id):
    await page.press("Escape")
    await page.evaluate("$('request-id').value = ''")
    await page.submit("#request-id", request_id)


async def heard_again(router, workers):
    """A worker that dies before its second heartbeat may count as replaced by one that started beside it."""
    members = [router.membership.members[each.id] for each in workers]
    before = [each.heartbeat.beat for each in members]
    await eventually(lambda: all(m.heartbeat.beat > beat for m, beat in zip(members, before, strict=True)))


async def kill(site, worker):
    await heard_again(site.router, [worker])
    await site.fleet.kill(worker)
    await lose(site.router, worker.id)


async def lose(router, *worker_ids):
    """Makes the router find that the liveness timeout of these dead workers has passed."""

    def are_gone():
        left = [router.membership.members[each] for each in worker_ids if each in router.membership.members]
        for member in left:
            member.heard_at_s -= 2 * NEVER_S
        return not left

    await eventually(are_gone)
