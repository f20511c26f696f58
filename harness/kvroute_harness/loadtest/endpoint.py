"""An OpenAI-compatible server: finding out what it accepts, and sending it one request."""

import asyncio
import io
import re
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aiohttp
import msgspec

from kvroute_harness.loadtest.prompts import prompt_json
from kvroute_harness.loadtest.settings import EndpointSettings, PromptForm
from kvroute_harness.loadtest.stream import ReplyError, ReplyReader
from kvroute_harness.measures import RequestResult
from kvroute_harness.report.figures import printable
from kvroute_harness.workload import TraceRequest
from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.errors import UserError

_CONNECT_TIMEOUT_S = 10.0
# Under uvicorn's five seconds, so that no request meets a connection that the server is closing.
_KEEP_ALIVE_S = 2.0
_MAX_BODY_BYTES = 2**22
_MAX_LISTED_MODELS = 10
_MAX_WORKER_CHARS = 100
_LARGE_BODY_BYTES = 2**20
# How servers say that they lack a route or dislike a field.
_FORM_REFUSED = (400, 404, 405, 422, 500, 501)
_PROBE = TraceRequest(timestamp_ms=0, input_length=8, output_length=1, hash_ids=())
_PROBE_NUMBER = 2**62
_USAGE = b',"stream_options":{"include_usage":true}'
_FULL_LENGTH = b',"ignore_eos":true'


_ONE_MESSAGE = b'"messages":[{"role":"user","content":%b}]'
# For each form of prompt: its API, and the fields into which its JSON goes.
_FORMS: dict[PromptForm, tuple[Api, bytes]] = {
    "ids": (COMPLETIONS, b'"prompt":%b'),
    "text": (COMPLETIONS, b'"prompt":%b'),
    "chat": (CHAT, _ONE_MESSAGE),
    "messages": (MESSAGES, _ONE_MESSAGE),
    "responses": (RESPONSES, b'"store":false,"input":%b'),
}


class Dialect(msgspec.Struct, frozen=True):
    """One way of wording a request, of which the load test uses the first that the server takes."""

    form: PromptForm
    extra_fields: bytes
    # In place of the API's usual one.
    limit_field: bytes = b""


# From the most exact to the most widely accepted.
_DIALECTS = (
    Dialect("ids", _USAGE + _FULL_LENGTH),
    Dialect("text", _USAGE + _FULL_LENGTH),
    Dialect("chat", _USAGE + _FULL_LENGTH),
    *(Dialect(form, extra) for extra in (_USAGE, b"") for form in ("ids", "text", "chat")),
    Dialect("chat", _USAGE, b"max_completion_tokens"),
    *(Dialect(form, extra) for extra in (_FULL_LENGTH, b"") for form in ("responses", "messages")),
)


class _Model(msgspec.Struct):
    """One entry of `/v1/models`."""

    id: str


class _Models(msgspec.Struct):
    """The reply of `/v1/models`."""

    data: list[_Model]


class Endpoint:
    """The server under test."""

    def __init__(self, settings: EndpointSettings, session: aiohttp.ClientSession) -> None:
        self.url = api_root(settings.url)
        self.model = settings.model or ""
        self.dialect = _DIALECTS[0]
        self._settings = settings
        self._session = session
        self._seed = secrets.randbits(64) if settings.prompt_seed is None else settings.prompt_seed

    @property
    def path(self) -> str:
        return _FORMS[self.dialect.form][0].path.removeprefix("/v1")

    async def send(
        self,
        request: TraceRequest,
        block_size: int,
        number: int,
        result: RequestResult,
        now_s: Callable[[], float],
    ) -> None:
        """Send one request and fill in `result`, or raise ReplyError."""
        async with self._exchange("POST", self.path, self.body(request, block_size, number)) as response:
            worker = response.headers.get(self._settings.worker_header, "")
            result.worker = printable(worker[:_MAX_WORKER_CHARS])
            reader = ReplyReader(_FORMS[self.dialect.form][0], result)
            while data := await response.content.readany():
                reader.feed(data, now_s())
            reader.finish(now_s())

    async def negotiate(self) -> None:
        """Settle the model and the dialect, with requests of a few tokens."""
        try:
            self.model = self.model or await self._only_model()
            await self._find_dialect()
        except ReplyError as error:
            remedy = (
                "Check --api-key." if error.status in (401, 403) else "Check the URL, --model and the server."
            )
            problem = printable(f"{error.label}: {str(error).rstrip('.')}")
            wanted = (
                self._settings.prompts
                if self._settings.prompts in ("messages", "responses")
                else "completions"
            )
            raise UserError(f"{self.url} does not serve {wanted} ({problem}). {remedy}") from None

    async def _only_model(self) -> str:
        """Return the name of the server's model. It is an error if there is not exactly one."""
        async with self._exchange("GET", "/models") as response:
            body = await _read_some(response)
        try:
            names = [model.id for model in msgspec.json.decode(body, type=_Models).data]
        except (ValueError, RecursionError):
            raise UserError(
                f"{self.url}/models is not a list of models. Check the URL, or give --model."
            ) from None
        if not names:
            raise UserError(f"{self.url} serves no model yet. Start its workers first.")
        if len(names) > 1:
            listed = ", ".join(map(repr, names[:_MAX_LISTED_MODELS]))
            raise UserError(f"{self.url} serves {len(names)} models. Choose one with --model: {listed}.")
        return names[0]

    async def _find_dialect(self) -> None:
        """Try each form of request until the server accepts one, and keep that one."""
        refusals: list[ReplyError] = []
        for dialect in (each for each in _DIALECTS if self._settings.prompts in ("auto", each.form)):
            self.dialect = dialect
            try:
                result = RequestResult(arrived_at_s=0, input_tokens=_PROBE.input_length)
                await self.send(_PROBE, _PROBE.input_length, _PROBE_NUMBER, result, lambda: 0.0)
                return
            except ReplyError as error:
                if error.status not in (None, *_FORM_REFUSED) or error.label in ("timeout", "connection"):
                    raise
                refusals.append(error)
        # A missing route says least about what is wrong.
        raise min(refusals, key=lambda error: error.status in (404, 405))

    def body(self, request: TraceRequest, block_size: int, number: int) -> bytes:
        """Return the JSON of a streamed request, in the form that the server accepts."""
        dialect, (api, prompt_fields) = self.dialect, _FORMS[self.dialect.form]
        prompt = prompt_json(
            request, block_size, seed=self._seed, number=number, as_ids=dialect.form == "ids"
        )
        return b'{"model":%b,"stream":true,"%b":%d%b,%b}' % (
            msgspec.json.encode(self.model),
            dialect.limit_field or api.limit_fields[-1].encode(),
            request.output_length,
            dialect.extra_fields,
            prompt_fields % prompt,
        )

    @asynccontextmanager
    async def _exchange(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a response with status 200. Any other outcome is a ReplyError that hides the key."""
        timeout_s, key = self._settings.timeout, self._settings.api_key
        # aiohttp warns of large plain bytes.
        data = None if body is None else io.BytesIO(body) if len(body) > _LARGE_BODY_BYTES else body
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.request(method, self.url + path, data=data, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    answer = await _read_some(response)
                    answer = answer.replace(key.encode(), b"...") if key else answer
                    raise ReplyError.from_body(answer, response.status)
                yield response
        except aiohttp.ClientError as error:
            raise ReplyError("connection", str(error) or type(error).__name__) from None
        except TimeoutError:
            raise ReplyError("timeout", f"It took over the --timeout of {timeout_s:g} s.") from None


@asynccontextmanager
async def open_endpoint(settings: EndpointSettings) -> AsyncIterator[Endpoint]:
    """Yield the server under test, with a pool of connections to it."""
    headers = {"content-type": "application/json", "accept-encoding": "identity"}
    if settings.prompts == "messages":
        headers["anthropic-version"] = "2023-06-01"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
        headers=headers | key_header(settings.api_key),
        # A balancer's cookie would tie every request to one worker.
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        endpoint = Endpoint(settings, session)
        await endpoint.negotiate()
        yield endpoint


def key_header(key: str | None) -> dict[str, str]:
    """Return the header that carries --api-key, if there is one."""
    if key and not (key.isascii() and key.isprintable()):
        raise UserError("--api-key has a line break or another character that no header can carry.")
    return {"authorization": f"Bearer {key}"} if key else {}


def api_root(url: str) -> str:
    """Return the URL that ends in /v1, from a server's address or one of its routes."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.query or parts.username is not None:
        raise UserError("URL must look like http://127.0.0.1:8000, with no query. A key goes in --api-key.")
    path = re.sub(r"(/(chat/)?completions|/messages|/responses|/models)?/*$", "", parts.path, count=1)
    return f"{parts.scheme}://{parts.netloc}{path}{'' if re.search(r'/v[0-9]', path) else '/v1'}"


async def _read_some(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    while len(body) < _MAX_BODY_BYTES and (data := await response.content.readany()):
        body += data
    return bytes(body)
