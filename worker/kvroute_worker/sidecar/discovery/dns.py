"""Engines from the addresses of one name, such as a headless Service's or a compose service's."""

import asyncio
import socket
from collections.abc import AsyncIterator

from kvroute_worker.sidecar.discovery.source import Engine, Listing, SourceError, url_of

POLL_S = 1.0
TIMEOUT_S = 10.0


class DnsSource:
    """Lists the engines again and again by resolving a name."""

    def __init__(self, name: str, port: int) -> None:
        self._name = name
        self._port = port

    async def listings(self) -> AsyncIterator[Listing]:
        while True:
            yield Listing(frozenset(Engine(url_of(host, self._port)) for host in await self._addresses()))
            await asyncio.sleep(POLL_S)

    async def _addresses(self) -> list[str]:
        """Resolve the name. No address is a failure too, since a resolver in trouble can answer so."""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                loop = asyncio.get_running_loop()
                found = await loop.getaddrinfo(self._name, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise SourceError(f"the name was not resolved ({str(error) or 'no answer'})") from None
        # An engine with an address of each family must count once.
        family = socket.AF_INET if any(each[0] == socket.AF_INET for each in found) else socket.AF_INET6
        return [str(each[4][0]) for each in found if each[0] == family]
