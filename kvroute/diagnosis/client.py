"""Calls to a router, whose failures come back as a cause and a remedy."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvroute_harness.loadtest.endpoint import api_root, key_header
from kvroute_protocols.errors import UserError

T = TypeVar("T")
_TIMEOUT_S = 10.0


class CallError(UserError):
    """A call to the router failed. `status` is 0 if there was no HTTP reply to judge."""

    def __init__(self, cause: str, remedy: str, status: int = 0) -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause, self.remedy, self.status = cause, remedy, status


class RouterClient:
    """Calls one router's routes with the operator's key."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url = url
        self._session = session

    async def call(
        self,
        path: str,
        reply_type: type[T],
        body: dict[str, Any] | None = None,
        *,
        headers: dict[str, str] | None = None,
        timeout_s: float = _TIMEOUT_S,
    ) -> T:
        """Send a GET, or a POST if there is a body, and return the decoded reply. Raises CallError."""
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(timeout_s),
            ) as response:
                status, data = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
            cause = f"{self.url}{path} does not answer ({str(error) or f'waited {timeout_s:g} s'})."
            raise CallError(cause, "Start a router with `kvroute serve`, or give its address.") from None
        remedy = "Check that the address is that of a kvroute router of this release."
        if status != 200:
            remedy = "Give an admin key in --api-key." if status in (401, 403) else remedy
            raise CallError(f"{path} answered {status}: {_message_in(data)}", remedy, status)
        try:
            return msgspec.json.decode(data, type=reply_type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise CallError(f"The reply from {self.url}{path} cannot be read ({error}).", remedy) from None


@asynccontextmanager
async def open_client(url: str, api_key: str | None) -> AsyncIterator[RouterClient]:
    root = api_root(url).removesuffix("/v1").removesuffix("/dashboard")
    async with aiohttp.ClientSession(headers=key_header(api_key)) as session:
        yield RouterClient(root, session)


def _message_in(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:300]
    except (ValueError, TypeError, KeyError, msgspec.DecodeError):
        return repr(body[:100].decode(errors="replace")) + "."
