"""`kvroute status` prints a router's overview."""

import asyncio

import msgspec

from kvroute.diagnosis.settings import DEFAULT_URL, ClientSettings


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags of `kvroute status`."""

    client: ClientSettings


def run(settings: Settings) -> int:
    """Print the overview, and return the exit status."""
    return asyncio.run(show(settings.client))


async def show(settings: ClientSettings) -> int:
    """Print the overview. Return the exit status, which is 0 if the router could serve a request."""
    from kvroute.diagnosis.client import open_client
    from kvroute.diagnosis.status import print_status
    from kvroute_router.observe.overview import Overview

    async with open_client(settings.url or DEFAULT_URL, settings.api_key) as client:
        overview = await client.call("/admin/overview", Overview)
    if settings.json:
        print(msgspec.json.encode(overview).decode())
    else:
        print_status(client.url, overview)
    return 0 if overview.ready else 1
