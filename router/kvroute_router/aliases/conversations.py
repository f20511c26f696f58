"""Which version of a model each recent conversation is on. Routers tell each other, so all of them know."""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Container
from contextlib import suppress
from hashlib import blake2b
from typing import Annotated, Any

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.history import history_in
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.errors import RequestError
from kvroute_protocols.messages import Message
from kvroute_router.aliases.file import Shares
from kvroute_router.aliases.fingerprints import (
    BLOCK_BYTES,
    MAX_MESSAGES,
    Fingerprints,
    of_messages,
    of_plain_prompt,
)

# A turn adds at most two. Those that have not been seen for longest are forgotten first.
MAX_DIGESTS = 2**18
# A plain prompt that more requests than this have continued is a common preamble and not a conversation.
MAX_FORKS = 16
_DIGESTS_IN_A_MESSAGE = 4096


class VersionsChosen(Message, tag="VersionsChosen", kw_only=True):
    """From a router to the others: the served model for each of these digests."""

    router: int
    # Set in the answer to a VersionsWanted, which no other router needs.
    to_router: int | None = None
    models: dict[int, str] = {}
    # The `ending` of plain prompts: by the digest of the whole blocks, a bit for each length after them.
    endings: dict[int, Annotated[bytes, msgspec.Meta(max_length=BLOCK_BYTES // 8)]] = {}


class VersionsWanted(Message, tag="VersionsWanted", kw_only=True):
    """From a router that has just started."""

    router: int


class Conversations:
    """Remembers the served model of each request, by its digests."""

    def __init__(self, router_id: int, tell_peers: Callable[[Message], None]) -> None:
        self._router_id, self._tell_peers = router_id, tell_peers
        self._models: OrderedDict[int, str] = OrderedDict()
        self._endings: OrderedDict[int, int] = OrderedDict()
        self._forks: OrderedDict[int, int] = OrderedDict()

    def start(self) -> None:
        """Ask the routers that are already running for what they know."""
        self._tell_peers(VersionsWanted(router=self._router_id))

    def fingerprints(self, tenant: str, name: str, api: Api, body: Body) -> Fingerprints:
        """Return the digests of a tenant's request for the model or alias `name`."""
        scope = msgspec.json.encode([tenant, name])
        with suppress(RequestError, *MISSHAPEN):
            if api.converter is not None:
                return of_messages(scope, history_in(body, MAX_MESSAGES))
            first = api.plain_prompts(body)[0]
            prompt = first.encode() if isinstance(first, str) else msgspec.json.encode(first)[:-1]
            return of_plain_prompt(scope, prompt, lambda digest: self._endings.get(digest, 0))
        whole = int.from_bytes(blake2b(scope + body.encode(), digest_size=8).digest())
        return Fingerprints(whole=whole, opening=whole)

    def version_of(self, prints: Fingerprints) -> str | None:
        """Return the model that has served this very request, or else the latest turn before it."""
        if prints.whole in self._models:
            return self._models[prints.whole]
        digest = next((each for each in prints.earlier if each in self._models), None)
        if digest is not None and prints.ending is not None:
            _put(self._forks, digest, forks := self._forks.get(digest, 0) + 1)
            if forks > MAX_FORKS:
                return None
        return None if digest is None else self._models[digest]

    def draw(self, prints: Fingerprints, shares: Shares, among: Container[str]) -> str:
        """Choose a version by weight. All routers draw the same for a conversation, also after a restart."""
        # If another request had the same history, that is a set of examples, which must not decide for all.
        seed = (prints.whole if prints.exchange in self._models else prints.opening).to_bytes(8)

        def arrival(model: str) -> float:
            # Rendezvous hashing: an exponential variable is the least in proportion to its rate.
            uniform = (int.from_bytes(blake2b(seed + model.encode(), digest_size=6).digest()) + 1) / 2**48
            return -math.log(uniform) / shares[model]

        return min((model for model in shares if model in among), key=arrival)

    def remember(self, prints: Fingerprints, model: str) -> None:
        """Note the request's model, here and on the other routers."""
        digests = (prints.whole,) if prints.exchange is None else (prints.whole, prints.exchange)
        endings = {prints.ending[0]: _as_bytes(1 << prints.ending[1])} if prints.ending else {}
        news = VersionsChosen(router=self._router_id, models=dict.fromkeys(digests, model), endings=endings)
        self._keep(news)
        self._tell_peers(news)

    def on_message(self, message: VersionsChosen | VersionsWanted) -> None:
        """Keep the versions that another router has chosen, or send it ours if it asks for them."""
        if message.router == self._router_id:
            return
        if isinstance(message, VersionsChosen):
            if message.to_router in (None, self._router_id):
                self._keep(message)
            return
        models, endings = list(self._models.items()), list(self._endings.items())
        for at in range(0, max(len(models), len(endings)), _DIGESTS_IN_A_MESSAGE):
            part = slice(at, at + _DIGESTS_IN_A_MESSAGE)
            lengths = {digest: _as_bytes(bits) for digest, bits in endings[part]}
            self._tell_peers(
                VersionsChosen(
                    router=self._router_id,
                    to_router=message.router,
                    models=dict(models[part]),
                    endings=lengths,
                )
            )

    def _keep(self, news: VersionsChosen) -> None:
        for digest, model in news.models.items():
            _put(self._models, digest, sys.intern(model))
        for digest, bits in news.endings.items():
            _put(self._endings, digest, self._endings.get(digest, 0) | int.from_bytes(bits))


def _put(recent: OrderedDict[int, Any], digest: int, value: object) -> None:
    recent[digest] = value
    recent.move_to_end(digest)
    if len(recent) > MAX_DIGESTS:
        recent.popitem(last=False)


def _as_bytes(bits: int) -> bytes:
    return bits.to_bytes(BLOCK_BYTES // 8)
