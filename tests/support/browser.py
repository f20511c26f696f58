"""Real Chromium, driven over its DevTools socket. It can resolve no name, so it reaches only loopback."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from tests.support.waiting import eventually

CHROMIUM = (
    os.environ.get("KVROUTE_TEST_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
)
needs_chromium = pytest.mark.skipif(
    not CHROMIUM, reason="The pages were NOT tested: no chromium on PATH or KVROUTE_TEST_CHROMIUM"
)
_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-dev-shm-usage"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--remote-debugging-port=0"),
    # It refuses to start as root otherwise.
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]
_POLL_S = 0.05
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "End": 35, "ArrowUp": 38, "ArrowDown": 40}


class Page:
    def __init__(self, socket):
        self._socket = socket
        self._numbers = itertools.count(1)
        # Exceptions and refusals by the security policy; every address asked for.
        self.errors, self.requested = [], []

    async def send(self, method, **params):
        number = next(self._numbers)
        await self._socket.send_json({"id": number, "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=60)).get("id") != number:
            await self._on_event(message.get("method"), message.get("params"))
        assert "error" not in message, message
        return message["result"]

    async def _on_event(self, method, params):
        if method == "Runtime.exceptionThrown":
            self.errors.append(params["exceptionDetails"])
        elif method == "Log.entryAdded" and params["entry"]["source"] == "security":
            self.errors.append(params["entry"]["text"])
        elif method == "Network.requestWillBeSent":
            self.requested.append(params["request"]["url"])

    async def evaluate(self, expression):
        result = await self.send(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    async def texts(self, selector):
        """Of the elements that can be seen."""
        visible = f"[...document.querySelectorAll({json.dumps(selector)})].filter(e => e.checkVisibility())"
        return await self.evaluate(f"{visible}.map(e => e.innerText)")

    async def shows(self, selector, text=""):
        async def is_shown():
            texts = await self.texts(selector)
            assert any(text in each for each in texts), (selector, texts, self.errors)
            return True

        await eventually(is_shown, 30, _POLL_S)

    async def hides(self, selector):
        async def is_hidden():
            return not await self.texts(selector)

        await eventually(is_hidden, 30, _POLL_S)

    async def click(self, selector):
        await self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    async def submit(self, selector, text):
        await self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        await self.send("Input.insertText", text=text)
        await self.press("Enter")

    async def press(self, key):
        code = _KEY_CODES[key]
        text = {"text": "\r"} if key == "Enter" else {}
        await self.send("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, **text)
        await self.send("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    async def point_at(self, selector):
        """Moves the real pointer there, and returns where that is."""
        spot = await self.evaluate(f"""{{
            const node = document.querySelector({json.dumps(selector)});
            node.scrollIntoView({{block: "nearest"}});
            const box = node.getBoundingClientRect();
            ({{x: box.x + box.width / 2, y: box.y + box.height / 2}})
        }}""")
        await self.send("Input.dispatchMouseEvent", type="mouseMoved", **spot)
        return spot

    async def click_at(self, spot):
        for kind in ("mouseMoved", "mousePressed", "mouseReleased"):
            await self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **spot)

    async def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.send("Emulation.setDeviceMetricsOverride", **size)

    async def screenshot(self):
        return base64.b64decode((await self.send("Page.captureScreenshot"))["data"])


@contextlib.contextmanager
def start_chromium(folder):
    """Gives the file in which it will name its port. It may serve several tests, each with its own loop."""
    process = subprocess.Popen(
        [CHROMIUM, *_FLAGS, f"--user-data-dir={folder}", "about:blank"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        # A cold start can take much of the minute that a dashboard shows, so it comes before any test.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, _warm_up(port_file := folder / "DevToolsActivePort")).result()
        yield port_file
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


async def _warm_up(port_file):
    async with open_page(port_file, "data:text/html,<p>ready") as page:
        await page.shows("p", "ready")


@contextlib.asynccontextmanager
async def open_page(port_file, url, width=1360, height=900):
    port = (await eventually(lambda: port_file.exists() and port_file.read_text().split(), 60))[0]
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
        tab = await (await http.put("/json/new")).json()
        try:
            async with http.ws_connect(f"/devtools/page/{tab['id']}", max_msg_size=0) as socket:
                page = Page(socket)
                for domain in ("Runtime", "Log", "Network", "Page"):
                    await page.send(f"{domain}.enable")
                await page.resize(width, height)
                await page.send("Page.navigate", url=url)
                yield page
        finally:
            await (await http.get(f"/json/close/{tab['id']}")).read()
