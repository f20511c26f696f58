"""One `--engine-discovery` or `--prefill-discovery`: its latest list, which stands while its source fails."""

import asyncio
import logging
import re
import time
from collections.abc import Callable

from msgspec.structs import replace

from kvroute_protocols.errors import UserError
from kvroute_worker.sidecar.discovery.dns import DnsSource
from kvroute_worker.sidecar.discovery.file import FileSource
from kvroute_worker.sidecar.discovery.kubernetes import KubernetesSource
from kvroute_worker.sidecar.discovery.source import Engine, Listing, Source, SourceError

RETRY_S = 1.0
MAX_ENGINES = 1024
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_DNS = re.compile(r"dns:([\w.-]{1,253}):([0-9]{1,5})")
_KUBERNETES = re.compile(rf"k8s:({_LABEL})/({_LABEL}):(?:([0-9]{{1,5}})|({_LABEL}))")

logger = logging.getLogger(__name__)


class Watch:
    """Follows one source of engines. Raises UserError for one that cannot be used."""

    def __init__(self, name: str, *, is_prefill: bool = False) -> None:
        self.name, self._is_prefill = name, is_prefill
        try:
            self.source = _open_source(name)
        except SourceError as error:
            flag = "--prefill-discovery" if is_prefill else "--engine-discovery"
            raise UserError(f"Cannot use {flag} {name}: {error}.") from None
        self.listing = Listing()
        # Why the source fails, and since when by the wall clock.
        self.problem, self.problem_since = "", 0.0
        self.has_tried = asyncio.Event()

    @property
    def ready(self) -> list[Engine]:
        """The engines that may get requests, in the role that this source gives them."""
        return [replace(engine, is_prefill=self._is_prefill) for engine in self.listing.ready]

    async def run(self, on_change: Callable[[], None]) -> None:
        """Follow the source for ever, and call `on_change` whenever its list is new."""
        while True:
            try:
                async for listing in self.source.listings():
                    if len(listing.ready) + len(listing.unready) > MAX_ENGINES:
                        self._set_problem(f"it lists more than {MAX_ENGINES} engines")
                        continue
                    before, self.listing = self.listing, listing
                    is_news = listing != before or not self.has_tried.is_set()
                    if is_news and not (listing.ready or listing.problem):
                        logger.warning("%s lists no engine that is ready.", self.name)
                    self._set_problem(listing.problem)
                    if is_news:
                        on_change()
            except SourceError as error:
                self._set_problem(str(error))
            await asyncio.sleep(RETRY_S)

    def _set_problem(self, problem: str) -> None:
        """Note the source's problem, or with an empty string that it works, and log any change."""
        count = len(self.listing.ready)
        if problem and problem != self.problem:
            logger.warning("%s fails, so its last list stands (%d engines): %s.", self.name, count, problem)
        elif self.problem and not problem:
            logger.info("%s works again (%d engines).", self.name, count)
        if not self.problem:
            self.problem_since = time.time()
        self.problem = problem
        self.has_tried.set()


def _open_source(name: str) -> Source:
    if name.startswith("file:") and (path := name.removeprefix("file:")):
        return FileSource(path)
    if match := _DNS.fullmatch(name):
        return DnsSource(match[1], _port(match[2]))
    if match := _KUBERNETES.fullmatch(name):
        return KubernetesSource(match[1], match[2], match[4] or _port(match[3]))
    raise SourceError("it must be written as file:PATH, dns:NAME:PORT or k8s:NAMESPACE/SERVICE:PORT")


def _port(text: str) -> int:
    if not 0 < int(text) < 2**16:
        raise SourceError("a port is from 1 to 65535")
    return int(text)
