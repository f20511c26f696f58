"""Lets the user's own Python code answer chats, in place of the built-in pipeline."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from kvroute_protocols.apis.body import Body, Json, decode_request
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.cards import WorkerCard
from kvroute_router.errors import unavailable
from kvroute_router.pipeline.request.relay import EVENT_STREAM_HEADERS, Outlet, Relay, json_headers

if TYPE_CHECKING:
    from kvroute_router.fleet.catalog import ServedModel
    from kvroute_router.fleet.member import Member
    from kvroute_router.pipeline.request.caller import Caller
    from kvroute_router.router import Router

ChatEngineFactory = Callable[["ModelCardInstanceId", "ModelDeploymentCard"], Awaitable["PythonAsyncEngine"]]
T = TypeVar("T")
SETUP_TIMEOUT_S = 300
_CHUNKS_AHEAD = 8
# A later chunk adds to these, where it replaces any other text.
_GROWING_FIELDS = ("content", "reasoning", "reasoning_content", "refusal", "arguments")

logger = logging.getLogger(__name__)


class ModelCardInstanceId:
    """The address of the worker through which a model was discovered."""

    def __init__(self, card: WorkerCard) -> None:
        self._card = card

    def triple(self) -> tuple[str, str, str]:
        """Return the namespace, the component and the endpoint."""
        return self._card.namespace, self._card.component, self._card.endpoint


class ModelDeploymentCard:
    """A model's name and limits, as a chat engine's factory is given them."""

    def __init__(self, name: str, card: WorkerCard) -> None:
        self._name = name
        self._card = card

    def to_json_str(self) -> str:
        """Return the card as JSON, with Dynamo's names for its fields."""
        card = self._card
        runtime_config = {
            "total_kv_blocks": card.num_blocks,
            "max_num_seqs": card.max_num_seqs,
            "max_num_batched_tokens": card.max_num_batched_tokens,
            "tool_call_parser": card.model.tool_call_parser,
            "reasoning_parser": card.model.reasoning_parser,
            "runtime_data": card.runtime_data,
        }
        described = {
            "display_name": self._name,
            "context_length": card.model.context_length,
            "kv_cache_block_size": card.block_size,
            "runtime_config": runtime_config,
        }
        return msgspec.json.encode(described).decode()


class PythonAsyncEngine:
    """`generator(request)` runs on `loop`, and yields the chunks of a streamed chat completion as dicts."""

    def __init__(
        self, generator: Callable[[Json], AsyncGenerator[Json]], loop: asyncio.AbstractEventLoop
    ) -> None:
        if not callable(generator) or not isinstance(loop, asyncio.AbstractEventLoop):
            raise TypeError("PythonAsyncEngine takes an async generator function and an event loop.")
        self._generator = generator
        self._loop = loop

    async def _chunks(self, request: Json) -> AsyncGenerator[Json]:
        """Yield the generator's chunks on the router's loop, while it runs on its own."""
        here, queue = asyncio.get_running_loop(), asyncio.Queue[Json | None](_CHUNKS_AHEAD)

        async def generate() -> None:
            async with aclosing(self._generator(request)) as chunks:
                async for chunk in chunks:
                    if not isinstance(chunk, dict):
                        raise TypeError(f"A chat engine must yield dicts, not {type(chunk).__name__}.")
                    # A copy, since a generator may change one dict and yield it again.
                    await _run_on_loop(here, queue.put(msgspec.to_builtins(chunk)))

        async def generate_and_end() -> None:
            try:
                await _run_on_loop(self._loop, generate())
            except Exception:
                await queue.put(None)
                raise
            await queue.put(None)

        task = asyncio.create_task(generate_and_end())
        try:
            while (chunk := await queue.get()) is not None:
                yield chunk
            await task
        finally:
            task.cancel()


class _ChatRelay(Relay):
    """Sends a chat engine's chunks as events, or merges them into one reply if `head` is given."""

    def __init__(self, chunks: AsyncIterator[Json], head: Json | None) -> None:
        self._chunks, self._head = chunks, head
        self.status = 200
        self.headers = list(EVENT_STREAM_HEADERS)

    async def read(self, outlet: Outlet | None = None) -> bytes:
        """Return the next chunk as an event, or for an unstreamed chat all chunks merged into one."""
        if self._head is None:
            chunk = await anext(self._chunks, None)
            self.ended = chunk is None
            return b"data: %b\n\n" % (b"[DONE]" if chunk is None else msgspec.json.encode(chunk))
        whole: Json = {}
        async for chunk in self._chunks:
            _merge(whole, chunk)
        for choice in whole.setdefault("choices", []):
            choice["message"] = {"role": "assistant", "content": None} | choice.pop("delta", {})
        body = msgspec.json.encode(self._head | whole | {"object": "chat.completion"})
        self.headers, self.ended = json_headers(body), True
        return body


class ChatEngines:
    """Runs the factory once for each model that appears, and answers chats with what it returned."""

    def __init__(self, factory: ChatEngineFactory, loop: asyncio.AbstractEventLoop) -> None:
        self._factory = factory
        self._loop = loop
        # None is a set-up that failed.
        self._engines: dict[str, asyncio.Task[PythonAsyncEngine | None]] = {}
        # Those of models that have left too.
        self._setups: set[asyncio.Task[Any]] = set()

    def follow(self, router: "Router") -> None:
        """Take over the router's chats, and set up an engine for each model that appears."""
        self._catalog, router.pipeline.overrides[CHAT] = router.catalog, self._open
        for listeners in ("on_join", "on_change", "on_leave"):
            getattr(router.membership, listeners).append(self._on_member)

    def close(self) -> None:
        for setup in self._setups:
            setup.cancel()

    @asynccontextmanager
    async def _open(self, model: "ServedModel", body: Body, caller: "Caller") -> AsyncIterator["_ChatRelay"]:
        if (engine := await asyncio.shield(self._engines[model.name])) is None:
            raise unavailable(f"The chat engine of {model.name!r} could not be set up.", "no_chat_engine")
        request = decode_request(body.encode(), Json)
        head = None if request.get("stream") else {"id": caller.request_id, "model": model.name}
        async with aclosing(engine._chunks(request)) as chunks:
            yield _ChatRelay(chunks, head)

    def _on_member(self, member: "Member") -> None:
        served = {model.name for model in self._catalog.served()}
        self._engines = {name: engine for name, engine in self._engines.items() if name in served}
        for model in self._catalog.models_of(member):
            if model.name not in self._engines:
                self._engines[model.name] = task = asyncio.create_task(self._set_up(model.name, member.card))
                self._setups.add(task)
                task.add_done_callback(self._setups.discard)

    async def _set_up(self, name: str, card: WorkerCard) -> PythonAsyncEngine | None:
        """Return the engine that the user's factory makes for a model, or None if that fails."""

        async def call() -> object:
            return await self._factory(ModelCardInstanceId(card), ModelDeploymentCard(name, card))

        try:
            engine = await asyncio.wait_for(_run_on_loop(self._loop, call()), SETUP_TIMEOUT_S)
            if not isinstance(engine, PythonAsyncEngine):
                raise TypeError(f"It must return a PythonAsyncEngine, not {type(engine).__name__}.")
        except Exception:
            logger.exception("chat_engine_factory failed for %r, whose chats are refused.", name)
            return None
        return engine


async def _run_on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine on the given loop, which may belong to another thread."""
    try:
        if loop is asyncio.get_running_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # Nobody cancelled the caller, who is still owed an answer.
        raise RuntimeError("The chat engine raised CancelledError.") from error


def _merge(whole: Json, part: Json) -> None:
    """Add a chunk to those before it. Choices and tool calls are told apart by their index."""
    for name, value in part.items():
        if isinstance(value, dict):
            whole[name] = whole.get(name) or {}
            _merge(whole[name], value)
        elif name in ("choices", "tool_calls") and value:
            items = whole[name] = whole.get(name) or []
            for item in value:
                index = item.get("index", 0)
                if (same := next((each for each in items if each["index"] == index), None)) is None:
                    items.append(same := {"index": index})
                _merge(same, item)
        elif name in _GROWING_FIELDS and value and whole.get(name):
            whole[name] += value
        elif value or name not in whole:
            whole[name] = value
