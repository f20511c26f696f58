"""What an engine says about itself over HTTP."""

import re
from typing import Any, TypeVar

import aiohttp
import msgspec

T = TypeVar("T")

TIMEOUT_S = 5.0
MAX_REPLY_BYTES = 32 * 2**20
MAX_RANKS = 1024
_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})|ipc://[!-~]{1,100}", re.ASCII)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class ProbeError(Exception):
    """The engine cannot serve now. The text says why."""


class ProbeTimeoutError(ProbeError):
    pass


class EventSource(msgspec.Struct, frozen=True):
    """The endpoints as the engine was given them."""

    endpoint: str
    replay_endpoint: str = ""
    topic: str = ""

    def for_rank(self, rank: int) -> "EventSource":
        return EventSource(_offset(self.endpoint, rank), _offset(self.replay_endpoint, rank), self.topic)


class RankFacts(msgspec.Struct, frozen=True, kw_only=True):
    """None for what the engine does not say."""

    page_size: int | None = None
    pool_tokens: int | None = None
    prefix_caching: bool = True
    source: EventSource | None = None


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """What stays the same while the engine runs."""

    ranks: dict[int, RankFacts]
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    tokenizer: str | None = None

    @property
    def are_missing(self) -> bool:
        return not any(rank.page_size for rank in self.ranks.values())


class RankLoad(msgspec.Struct, kw_only=True):
    running: int = 0
    waiting: int = 0
    used_share: float = 0.0
    # Totals since the engine started. `queried_tokens` is None if it does not count them.
    queried_tokens: int | None = None
    hit_tokens: int = 0


class Status(msgspec.Struct, kw_only=True):
    loads: dict[int, RankLoad] = {}
    started_at: float | None = None

    def follows_restart(self, before: "Status") -> bool:
        if None not in (self.started_at, before.started_at) and self.started_at != before.started_at:
            return True
        return any(
            load.queried_tokens is not None and load.queried_tokens < (earlier.queried_tokens or 0)
            for rank, load in self.loads.items()
            if (earlier := before.loads.get(rank))
        )


class ListedModel(msgspec.Struct, frozen=True):
    id: str
    # Where its weights came from.
    root: str | None = None
    # Set for a LoRA adapter.
    parent: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ListedModel]


class Sample(msgspec.Struct):
    name: str
    labels: dict[str, str]
    value: float


class Probe:
    """Every method may raise ProbeError."""

    # What to start the engine with, so that it publishes events and can repeat them.
    event_flags: str
    # For an engine that does not say. Its events show whether this is right.
    usual_page_size: int

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.url = url
        # Answers of 500 and above, which unlike a missing route may be gone at the next try.
        self.server_errors = 0
        self._session = session

    async def describe(self) -> Facts:
        raise NotImplementedError

    async def status(self) -> Status:
        """Only a healthy engine has one."""
        raise NotImplementedError

    def names_of_adapter(self, base: str, adapter: str) -> list[str]:
        return [adapter]

    async def models(self) -> list[ListedModel]:
        listed = await self._get_json("/v1/models", _ModelList, needed=True)
        if listed is None or all(model.parent for model in listed.data):
            raise ProbeError("/v1/models lists no model. Check that this is the engine's own address")
        return listed.data

    async def _get(self, path: str, *, needed: bool = False) -> bytes | None:
        """None if there is no such route. Unless it is `needed`, also if it is broken or closed to us."""
        try:
            async with self._session.get(self.url + path, allow_redirects=False) as reply:
                body = bytearray()
                async for chunk in reply.content.iter_any():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise ProbeError(f"{path} is over {MAX_REPLY_BYTES >> 20} MiB")
        except TimeoutError:
            raise ProbeTimeoutError(f"{path} gave no answer in {TIMEOUT_S:g} s") from None
        except aiohttp.ClientResponseError:
            # Its own text would show the request's headers, and with them the key.
            raise ProbeError(f"{path} did not answer in HTTP") from None
        except aiohttp.ClientError as error:
            raise ProbeError(str(error) or type(error).__name__) from None
        self.server_errors += reply.status >= 500
        if needed and reply.status in (401, 403):
            raise ProbeError(f"{path} answered {reply.status}. Give the engine's key in --engine-api-key")
        if needed and reply.status not in (200, 404):
            raise ProbeError(f"{path} answered {reply.status}")
        return bytes(body) if reply.status == 200 else None

    async def _get_json(self, path: str, reply_type: type[T], *, needed: bool = False) -> T | None:
        """Also None for a reply in a form that we do not know, which costs precision and not the engine."""
        body = await self._get(path, needed=needed)
        try:
            return None if body is None else msgspec.json.decode(body, type=reply_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    async def _get_metrics(self, *names: str) -> list[Sample]:
        """A page has thousands of lines and is read twice a second, so only those named are parsed."""
        text = "\n" + (await self._get("/metrics") or b"").decode(errors="replace")
        wanted = rf"\n({'|'.join(names)})(\{{.*\}})? (\d+(?:\.\d+)?(?:e[-+]?\d\d?)?)\b"
        return [
            Sample(name, dict(_LABEL.findall(labels)), float(value))
            for name, labels, value in re.findall(wanted, text)
        ]


def is_endpoint(text: str) -> bool:
    found = _ENDPOINT.fullmatch(text)
    return found is not None and 0 < int(found[2] or 1) < 2**16


def source_from(config: dict[str, Any]) -> EventSource | None:
    """From an engine's --kv-events-config. Its defaults are the same in both engines."""
    endpoint, replay = str(config.get("endpoint") or "tcp://*:5557"), str(config.get("replay_endpoint"))
    if config.get("publisher") != "zmq" or not is_endpoint(endpoint):
        return None
    return EventSource(endpoint, replay if is_endpoint(replay) else "", str(config.get("topic") or ""))


def positive(value: object) -> int | None:
    text = str(value)
    return int(text) or None if text.isdecimal() and len(text) < 16 else None


def _offset(endpoint: str, rank: int) -> str:
    if not rank or not endpoint:
        return endpoint
    if endpoint.startswith("ipc://"):
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    return f"{address}:{min(int(port) + rank, 2**16 - 1)}"
