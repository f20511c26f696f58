"""What an engine says about itself over HTTP."""

import asyncio
import errno
import re
import socket
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import msgspec

from kvroute_protocols.cards import EngineWarning

T = TypeVar("T")

# Long, since nothing waits for an answer, and a late one is still of use.
TIMEOUT_S = 60.0
MAX_REPLY_BYTES = 32 * 2**20
MAX_RANKS = 1024
GENERATION_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses")
# The values at which a sampling parameter has no effect.
_NEUTRAL_SAMPLING = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty"), (0,)),
    **dict.fromkeys(("top_k", "max_new_tokens"), (0, -1)),
}
_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})|ipc://[!-~]{1,100}", re.ASCII)
# Failures to connect that say nothing about the engine.
_OUR_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL, socket.EAI_AGAIN)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class ProbeError(Exception):
    """Unless it is one of the two kinds below, the engine cannot serve. The text says why."""


class UnwellError(ProbeError):
    """The engine answers, and says that something is wrong. It may serve all the same."""


class NoAnswerError(ProbeError):
    """The route is slow, or we could not ask. Nothing follows from that alone."""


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
    # It has sliding-window or state layers, though its events do not say so.
    is_hybrid: bool = False


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """What stays the same while the engine runs."""

    ranks: dict[int, RankFacts]
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    context_length: int | None = None
    tokenizer: str | None = None
    version: str = ""

    @property
    def are_missing(self) -> bool:
        return not any(rank.page_size for rank in self.ranks.values())


class ServerOptions(msgspec.Struct, frozen=True, kw_only=True):
    """How an engine treats requests. Unlike its Facts, these may change without a new start of its ranks."""

    # Where the weights were loaded from, if the list of models does not say, and what else tells them apart.
    weights_path: str = ""
    weights_version: str = ""
    # The parameters that the engine takes from the model's generation_config.json, and those set over them.
    sampling_from_model: tuple[str, ...] = ()
    sampling_overrides: dict[str, Any] = {}
    ignores_seeds: bool = False
    unsalted_paths: tuple[str, ...] = GENERATION_PATHS
    warnings: tuple[EngineWarning, ...] = ()

    def sampling_defaults(self, generation_config: dict[str, Any]) -> dict[str, float]:
        """Return the parameters that change a reply whose request does not set them."""
        stated = {name: generation_config.get(name) for name in self.sampling_from_model}
        stated |= self.sampling_overrides
        return {
            name: float(value)
            for name, neutral in _NEUTRAL_SAMPLING.items()
            if isinstance(value := stated.get(name), int | float) and abs(value) < 2**53
            if value not in neutral
        }


class Health(msgspec.Struct, frozen=True):
    """An engine's own word on whether it can run requests."""

    problem: str = ""
    is_paused: bool = False


class RankLoad(msgspec.Struct, kw_only=True):
    running: int = 0
    waiting: int = 0
    used_share: float = 0.0
    # Totals since the engine started. `queried_tokens` is None if it does not count them.
    queried_tokens: int | None = None
    hit_tokens: int = 0
    # Some count that grows as the engine works.
    steps: int = 0

    def shows_work_since(self, before: "RankLoad") -> bool:
        """A long prefill makes no token for many steps, but fills the pool."""
        return (self.steps, self.running, self.used_share) != (
            before.steps,
            before.running,
            before.used_share,
        )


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

    # What to start the engine with, so that it publishes events and can repeat them. Empty if it cannot.
    event_flags: str
    # For an engine that does not say. Its events show whether this is right.
    usual_page_size: int

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.url = url
        # Of routes that we can do without. Unlike a missing route, these may be gone at the next try.
        self.passing_failures = 0
        self.answered_at_s = asyncio.get_running_loop().time()
        self._session = session
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Forget what was learned of the engine, which may have been replaced by another release."""
        self._missing_paths: set[str] = set()
        self._unsalted_paths: tuple[str, ...] | None = None

    async def describe(self) -> Facts:
        raise NotImplementedError

    async def options(self, facts: Facts) -> ServerOptions:
        """Return the engine's present options. Those that need a restart to change are read only once."""
        raise NotImplementedError

    async def check_health(self) -> Health:
        await self._get("/health", needed=True)
        return Health()

    async def status(self) -> Status:
        raise NotImplementedError

    async def is_running(self, position: int | None, model: str) -> bool:
        """Whether the rank at `position` still takes steps; True if that cannot be told. It may cost one."""
        raise NotImplementedError

    def cache_name(self, model: ListedModel) -> str:
        """For a listed model that is no adapter, after the first. Empty if it shares the first's cache."""
        return ""

    def request_name(self, base: str, adapter: str) -> str:
        """What a request's `model` must be to select the adapter."""
        return adapter

    async def close(self) -> None:
        await self._session.close()

    async def models(self) -> list[ListedModel]:
        listed = await self._get_json("/v1/models", _ModelList, needed=True)
        if listed is None or all(model.parent for model in listed.data):
            raise ProbeError("/v1/models lists no model. Check that this is the engine's own address")
        return listed.data

    async def _request(self, path: str, body: object = None, **options: Any) -> tuple[int, bytes]:
        """The status and the body. With a `body` it is a POST."""
        method, content = "GET" if body is None else "POST", bytearray()
        try:
            async with self._session.request(
                method, self.url + path, json=body, allow_redirects=False, **options
            ) as reply:
                async for chunk in reply.content.iter_any():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise ProbeError(f"{path} is over {MAX_REPLY_BYTES >> 20} MiB")
        except TimeoutError:
            raise NoAnswerError(f"{path} gave no answer in {TIMEOUT_S:g} s") from None
        except aiohttp.ClientResponseError:
            # Its own text would show the request's headers, and with them the key.
            raise ProbeError(f"{path} did not answer in HTTP") from None
        except aiohttp.ClientError as error:
            is_ours = isinstance(error, OSError) and error.errno in _OUR_OWN_ERRORS
            raise (NoAnswerError if is_ours else ProbeError)(str(error) or type(error).__name__) from None
        self.answered_at_s = asyncio.get_running_loop().time()
        return reply.status, bytes(content)

    async def _get(self, path: str, *, needed: bool = False) -> bytes | None:
        """None if there is no such route. Unless it is `needed`, also if it fails in any way."""
        try:
            status, body = await self._request(path)
        except ProbeError:
            if needed:
                raise
            status, body = 500, b""
        if not needed:
            self.passing_failures += status >= 500
        elif status in (401, 403):
            raise ProbeError(f"{path} answered {status}. Give the engine's key in --engine-api-key")
        elif status not in (200, 404):
            raise UnwellError(f"{path} answered {status}")
        return body if status == 200 else None

    async def _get_json(self, path: str, reply_type: type[T], *, needed: bool = False) -> T | None:
        """Also None for a reply in a form that we do not know, which costs precision and not the engine."""
        body = await self._get(path, needed=needed)
        try:
            return None if body is None else msgspec.json.decode(body, type=reply_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    async def _get_field(self, path: str, name: str) -> Any:
        """Return one field of a route that is polled, or None. A route that is missing is not asked again."""
        return (await self._poll_object(path)).get(name)

    async def _poll_object(self, path: str) -> dict[str, Any]:
        """Return a route's JSON object, or an empty one. A route that is missing is not asked again."""
        if path not in self._missing_paths:
            with suppress(ProbeError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                status, body = await self._request(path)
                if status == 200:
                    return msgspec.json.decode(body, type=dict[str, Any])
                if status < 500:
                    self._missing_paths.add(path)
        return {}

    async def _find_unsalted_paths(self, *, is_known_release: bool = False) -> tuple[str, ...]:
        """Return the generation routes on which nothing shows that the engine honours `cache_salt`."""
        if is_known_release:
            return ()
        if self._unsalted_paths is None:
            self._unsalted_paths = unsalted_paths(await self._poll_object("/openapi.json"))
        return self._unsalted_paths

    async def _get_metrics(self, *names: str) -> list[Sample]:
        """A page has thousands of lines and is read twice a second, so only those named are parsed."""
        text = "\n" + (await self._get("/metrics") or b"").decode(errors="replace")
        wanted = rf"\n({'|'.join(names)})(\{{.*\}})? (\d+(?:\.\d+)?(?:e[-+]?\d\d?)?)\b"
        return [
            Sample(name, dict(_LABEL.findall(labels)), float(value))
            for name, labels, value in re.findall(wanted, text)
        ]


def unsalted_paths(openapi: dict[str, Any]) -> tuple[str, ...]:
    """Return the generation routes whose request has no `cache_salt` in a server's OpenAPI document."""
    paths = openapi.get("paths")
    served = [path for path in GENERATION_PATHS if isinstance(paths, dict) and path in paths]

    def takes_salt(path: str) -> bool:
        schema = dig(paths, path, "post", "requestBody", "content", "application/json", "schema")
        if isinstance(reference := dig(schema, "$ref"), str):
            schema = dig(openapi, *reference.split("/")[1:])
        return dig(schema, "properties", "cache_salt") is not None

    return tuple(path for path in served or GENERATION_PATHS if not takes_salt(path))


def dig(value: Any, *keys: str) -> Any:
    """Return what lies under `keys` in nested JSON objects, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_of(value: object) -> str:
    """Return an engine's string at a length that fits a card, and "" for anything else."""
    return value[:1024] if isinstance(value, str) else ""


def weights_version(*labels: object) -> str:
    """Join an engine's labels for its weights, without those that it has when none is given."""
    return "@".join(text for label in labels if (text := text_of(label)) not in ("", "main", "default"))


def is_at_least(version: str, release: tuple[int, ...]) -> bool:
    """Whether a version such as "0.32.0+cpu" is that release or a later one. An unknown one is not."""
    found = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return found is not None and tuple(map(int, found.groups())) >= release


def is_endpoint(text: str) -> bool:
    found = _ENDPOINT.fullmatch(text)
    return found is not None and 0 < int(found[2] or 1) < 2**16


def source_from(config: dict[str, Any]) -> EventSource | None:
    """From an engine's --kv-events-config. Its defaults are the same in both engines."""
    endpoint, replay = str(config.get("endpoint") or "tcp://*:5557"), str(config.get("replay_endpoint"))
    endpoint = endpoint.replace("tcp://:::", "tcp://*:")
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
