"""Processes of sidecars that find their engines in the file `site.file`."""

from kvroute_worker.launch.group import start_workers
from kvroute_worker.settings.worker import WorkerSettings
from tests.support.fleet import NAMESPACE


class Line:
    """One process's connection to the bus, which a test can cut as its death would."""

    def __init__(self, bus):
        self._bus, self.is_cut = bus, False

    def __getattr__(self, name):
        return getattr(self._bus, name)

    def publish(self, subject, payload):
        if not self.is_cut:
            self._bus.publish(subject, payload)

    async def subscribe(self, subject, handler):
        return await self._bus.subscribe(subject, lambda payload: self.is_cut or handler(payload))


def put_on_the_list(site, *engines):
    site.file.write_text("".join(f"{engine.url}\n" for engine in engines))


async def start_sidecars(site, **settings):
    settings = {"heartbeat_interval_s": 0.1, "engine_discovery": (f"file:{site.file}",), **settings}
    line = Line(site.bus)
    site.groups.append(await start_workers(WorkerSettings(engine="vllm", **settings), line, NAMESPACE))
    site.groups[-1].line = line
    return site.groups[-1]
