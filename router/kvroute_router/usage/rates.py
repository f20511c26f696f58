"""Holds each tenant to its `tokens_per_minute`. Routers tell each other what is spent."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated

import msgspec

from kvroute_protocols.cards import Positive, Size
from kvroute_protocols.messages import Message
from kvroute_router.errors import RequestError
from kvroute_router.usage.window import WINDOW_S, Window

# Beyond this many, the tenant that has been idle for longest starts afresh.
MAX_TENANTS = 65_536
# What a tenant's replies are expected to take until one has ended, and how much each then changes that.
FIRST_GUESS_TOKENS = 256
_NEWEST_WEIGHT = 0.2

_Tokens = Annotated[int, msgspec.Meta(ge=-(2**50), le=2**50)]
_Age = Annotated[float, msgspec.Meta(ge=0, le=WINDOW_S)]


class TokensSpent(Message, tag="TokensSpent", kw_only=True):
    """From a router to the others: a reservation, or the correction of one."""

    router: int
    tenant: str
    limit: Positive
    tokens: _Tokens


class WindowsWanted(Message, tag="WindowsWanted", kw_only=True):
    """From a router that has just started."""

    router: int


class WindowCopy(Message, tag="WindowCopy", kw_only=True):
    """For the router that has asked: what one tenant has spent, and how many seconds ago, oldest first."""

    to_router: int
    tenant: str
    limit: Positive
    spent: list[tuple[_Age, Size]]


RateMessage = TokensSpent | WindowsWanted | WindowCopy


class _Account(msgspec.Struct):
    """What one tenant has spent lately, and how long its replies usually are."""

    window: Window
    mean_output_tokens: float | None = None


class TenantRates:
    """Keeps a window for each tenant that has a rate."""

    def __init__(self, router_id: int, tell_peers: Callable[[Message], None]) -> None:
        self._router_id, self._tell_peers = router_id, tell_peers
        self._accounts: OrderedDict[str, _Account] = OrderedDict()
        self._now = asyncio.get_running_loop().time

    def start(self) -> None:
        """Ask the routers that are already running what has been spent."""
        self._tell_peers(WindowsWanted(router=self._router_id))

    def check(self, tenant: str, limit: int) -> None:
        """Raise a 429 if the tenant has no tokens left."""
        if wait_s := self._account(tenant, limit).window.seconds_until(limit - 1, self._now()):
            message = (
                f"Rate limit reached: this tenant may use {limit} tokens a minute, counting output and "
                f"uncached prompt tokens. Please try again in {math.ceil(wait_s)}s."
            )
            raise RequestError(429, message, code="rate_limit_exceeded", retry_after_s=math.ceil(wait_s))

    def spend(self, tenant: str, limit: int, tokens: int) -> None:
        """Charge tokens, or give them back if the number is negative."""
        if tokens:
            self._account(tenant, limit).window.add(tokens, self._now())
            self._tell_peers(TokensSpent(router=self._router_id, tenant=tenant, limit=limit, tokens=tokens))

    def expected_output(self, tenant: str, limit: int) -> int:
        """Return the tokens of the tenant's usual reply. Agents' `max_tokens` are far too large to tell."""
        mean = self._account(tenant, limit).mean_output_tokens
        return FIRST_GUESS_TOKENS if mean is None else math.ceil(mean)

    def note_output(self, tenant: str, limit: int, tokens: float) -> None:
        account = self._account(tenant, limit)
        mean = tokens if account.mean_output_tokens is None else account.mean_output_tokens
        account.mean_output_tokens = mean + _NEWEST_WEIGHT * (tokens - mean)

    def headers(self, tenant: str, limit: int) -> list[tuple[bytes, bytes]]:
        """Return OpenAI's headers: the limit, what is left of it, and the time until all of it is."""
        window, now = self._account(tenant, limit).window, self._now()
        minutes, seconds = divmod(math.ceil(window.seconds_until(0, now)), 60)
        return [
            (b"x-ratelimit-limit-tokens", b"%d" % limit),
            (b"x-ratelimit-remaining-tokens", b"%d" % max(0, limit - window.spent(now))),
            (b"x-ratelimit-reset-tokens", b"%dm%ds" % (minutes, seconds) if minutes else b"%ds" % seconds),
        ]

    def on_message(self, message: RateMessage) -> None:
        """Count what another router has spent, adopt its windows, or send it ours if it asks."""
        now = self._now()
        if isinstance(message, WindowCopy):
            if message.to_router == self._router_id:
                self._adopt(message, now)
        elif message.router == self._router_id:
            return
        elif isinstance(message, TokensSpent):
            self._account(message.tenant, message.limit).window.add(message.tokens, now)
        else:
            for tenant, window in [(name, each.window) for name, each in self._accounts.items()]:
                if window.spent(now):
                    spent = [
                        (max(0.0, now + WINDOW_S - each.ends_at_s), each.tokens) for each in window.slots
                    ]
                    spent.append((0.0, window.debt))
                    copy = WindowCopy(
                        to_router=message.router, tenant=tenant, limit=window.limit, spent=spent
                    )
                    self._tell_peers(copy)

    def _adopt(self, copy: WindowCopy, now: float) -> None:
        """Take over another router's window. Each of them sends one, so they are compared and not added."""
        account, window = self._account(copy.tenant, copy.limit), Window(copy.limit)
        for age_s, tokens in copy.spent:
            window.add(tokens, now - age_s)
        if window.spent(now) > account.window.spent(now):
            account.window = window

    def _account(self, tenant: str, limit: int) -> _Account:
        """Return a tenant's account with this limit. Beyond the most tenants, the idlest is dropped."""
        if (account := self._accounts.get(tenant)) is None:
            account = self._accounts[tenant] = _Account(Window(limit))
            if len(self._accounts) > MAX_TENANTS:
                self._accounts.popitem(last=False)
        elif account.window.limit != limit:
            account.window.limit = limit
            account.window.add(0, self._now())
        self._accounts.move_to_end(tenant)
        return account
