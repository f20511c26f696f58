"""Calls that ask an engine for token ids."""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from hashlib import blake2b

import aiohttp
import msgspec

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.blocks import TOKEN_BYTES, pack_tokens
from kvroute_protocols.engines.base import Query
from kvroute_protocols.media import mark_media
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.engine_client.client import EngineClient
from kvroute_router.pipeline.engine_client.headers import key_headers
from kvroute_router.pipeline.request.caller import Caller

DEADLINE_S, DEADLINE_S_PER_MIB = 1.0, 2.0
# Added to that where the engine has to fetch, decode and scale images.
IMAGES_DEADLINE_S = 4.0
# An engine that was too slow, or lacks the route, is not asked for this long.
REST_S = 5.0
CACHE_BYTES = 32 * 2**20
# Some templates write the date.
CACHE_TTL_S = 60.0
_ENTRY_OVERHEAD_BYTES = 256
_MAX_ANSWER_BYTES = 64 * 2**20
_UNAVAILABLE = (404, 405, 501, 503)


class UnansweredError(Exception):
    """The engine could not be asked, which says nothing about the request."""


class MediaItem(msgspec.Struct, frozen=True, gc=False):
    """The name by which an engine caches an image, and which of a prompt's tokens are the image's."""

    identifier: str
    offset: int
    length: int


class Rendered(msgspec.Struct, frozen=True):
    """A prompt with images: the engine's packed ids, and the images in their order."""

    tokens: bytes
    items: tuple[MediaItem, ...]

    def marked(self) -> bytes:
        """Return the tokens from which block ids are made."""
        tokens = bytearray(self.tokens)
        for item in self.items:
            mark_media(tokens, item.offset, item.identifier)
        return bytes(tokens)


class _Range(msgspec.Struct):
    """The tokens of a prompt that stand for one piece of media."""

    offset: int
    length: int


class _Features(msgspec.Struct):
    """What a render route says of a prompt's media, by modality."""

    mm_hashes: dict[str, list[str]] = {}
    mm_placeholders: dict[str, list[_Range]] = {}


class _Answer(msgspec.Struct):
    """What a route that tokenizes, renders or counts replies."""

    tokens: list[int] | None = None
    token_ids: list[int] | None = None
    input_tokens: int | None = None
    features: _Features | None = None


class TokenizeClient:
    """Asks engines that all make the same tokens, in turn. Each call is one round trip at most."""

    def __init__(self, client: EngineClient) -> None:
        self.members: list[Member] = []
        self._client = client
        self._turn = 0
        self._resting_until_s: dict[Member, float] = {}
        self._answers: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()
        self._size_bytes = 0

    async def tokens(self, query: Query, caller: Caller, salt: str) -> bytes | None:
        """Return packed ids, or None if the engine refuses the request. Answers are cached by salt."""
        member, now = self._next_member(), asyncio.get_running_loop().time()
        route, data = query[0], _encode(query[1], member)
        key = blake2b(f"{route} {salt} ".encode() + data, digest_size=16).digest()
        self._forget_old_answers(now)
        if key in self._answers:
            return self._answers[key][1]
        tokens = _ids_in(await self._ask(member, route, data, caller, _deadline_s(data)))
        if tokens and key not in self._answers:
            self._answers[key] = now + CACHE_TTL_S, tokens
            self._size_bytes += len(tokens) + _ENTRY_OVERHEAD_BYTES
        return tokens

    async def count(self, query: Query, caller: Caller) -> int | None:
        """Return the length of a request's prompt, or None if the engine does not tell."""
        with suppress(UnansweredError):
            data = _encode(query[1], member := self._next_member())
            return (await _post(self._client, member, query[0], data, caller, _deadline_s(data))).input_tokens
        return None

    async def rendered(self, query: Query, caller: Caller) -> Rendered | None:
        """Return a prompt with its images, or None if the engine refuses it. May raise UnansweredError."""
        data = _encode(query[1], member := self._next_member())
        deadline_s = IMAGES_DEADLINE_S + _deadline_s(data)
        return _rendered_in(await self._ask(member, query[0], data, caller, deadline_s))

    async def _ask(
        self, member: Member, route: str, data: bytes, caller: Caller, deadline_s: float
    ) -> _Answer:
        try:
            return await _post(self._client, member, route, data, caller, deadline_s)
        except UnansweredError:
            self._resting_until_s[member] = asyncio.get_running_loop().time() + REST_S
            raise

    def _next_member(self) -> Member:
        now = asyncio.get_running_loop().time()
        resting = self._resting_until_s = {m: s for m, s in self._resting_until_s.items() if s > now}
        awake = [each for each in self.members if each not in resting and not each.stalled]
        if not awake:
            raise UnansweredError
        self._turn += 1
        return awake[self._turn % len(awake)]

    def _forget_old_answers(self, now: float) -> None:
        answers = self._answers
        while answers and (self._size_bytes > CACHE_BYTES or next(iter(answers.values()))[0] <= now):
            self._size_bytes -= len(answers.popitem(last=False)[1][1]) + _ENTRY_OVERHEAD_BYTES


class ProbeClient:
    """Asks one engine the router's own questions, for which no request waits."""

    DEADLINE_S = 10.0

    def __init__(self, client: EngineClient, member: Member) -> None:
        self._client, self._member = client, member

    async def tokens(self, query: Query) -> bytes | None:
        return _ids_in(await self._post(*query))

    async def count(self, query: Query) -> int | None:
        return (await self._post(*query)).input_tokens

    async def rendered(self, query: Query) -> Rendered | None:
        return _rendered_in(await self._post(*query))

    async def _post(self, route: str, body: Json) -> _Answer:
        data = _encode(body, self._member)
        try:
            return await _post(self._client, self._member, route, data, None, self.DEADLINE_S)
        except _NoRouteError:
            return _Answer()


class _NoRouteError(UnansweredError):
    """The engine lacks the route, or has another of that name."""


def _deadline_s(data: bytes) -> float:
    return DEADLINE_S + DEADLINE_S_PER_MIB * len(data) / 2**20


def _encode(body: Json, member: Member) -> bytes:
    # An adapter has its base model's tokens.
    return msgspec.json.encode({**body, "model": member.card.model.name})


def _ids_in(answer: _Answer) -> bytes | None:
    ids = answer.token_ids or answer.tokens
    return pack_tokens(ids) if ids and 0 <= min(ids) <= max(ids) < 2**32 else None


def rendered_by_client(body: Body) -> Rendered | None:
    """Return the prompt of a request that is a render route's answer sent back, or None for any other."""
    answer = _Answer(token_ids=body.get("token_ids", list[int]), features=body.get("features", _Features))
    return _rendered_in(answer)


def _rendered_in(answer: _Answer) -> Rendered | None:
    """Return the tokens and media items in a render route's answer, or None if they do not fit."""
    if (tokens := _ids_in(answer)) is None or (features := answer.features) is None:
        return None
    items = [
        MediaItem(identifier, where.offset, where.length)
        for modality, ranges in features.mm_placeholders.items()
        for identifier, where in zip(features.mm_hashes.get(modality, ()), ranges, strict=False)
    ]
    count = len(tokens) // TOKEN_BYTES
    are_inside = all(0 <= each.offset < each.offset + each.length <= count for each in items)
    return Rendered(tokens, tuple(items)) if items and are_inside else None


async def _post(
    client: EngineClient, member: Member, route: str, data: bytes, caller: Caller | None, deadline_s: float
) -> _Answer:
    """Return an engine's answer on a route, within a time and a size. A refusal gives an empty one."""
    headers = [("content-type", "application/json"), *key_headers(caller, client.key)]
    received = bytearray()
    try:
        async with (
            asyncio.timeout(deadline_s),
            client.session.post(
                member.card.engine_url + route, data=data, headers=headers, allow_redirects=False
            ) as response,
        ):
            async for piece in response.content.iter_any():
                received += piece
                if len(received) > _MAX_ANSWER_BYTES:
                    raise UnansweredError
    except (aiohttp.ClientError, OSError):
        raise UnansweredError from None
    if response.status in _UNAVAILABLE:
        raise UnansweredError if response.status == 503 else _NoRouteError
    try:
        return msgspec.json.decode(received, type=_Answer) if response.status == 200 else _Answer()
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise _NoRouteError from None
