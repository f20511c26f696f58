"""What the terminal, stdin and batch inputs share."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.chat import CHAT
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.inputs.base import Input
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.pipeline.request.caller import Caller, request_id_in
from kvroute_router.settings.router import RouterSettings

DEFAULT_TEMPERATURE = 0.7
DEFAULT_MAX_TOKENS = 8192
_POLL_S = 0.02
_QUIET_WAIT_S = 2.0

logger = logging.getLogger(__name__)


class ChatInput(Input):
    """An input that sends chats straight to the pipeline, with no HTTP in between."""

    def __init__(self, settings: RouterSettings, pipeline: Pipeline, catalog: Catalog) -> None:
        self.settings = settings
        self._pipeline = pipeline
        self._catalog = catalog
        self._template = pipeline.template
        # The model or alias that the settings or the template name.
        self._name = settings.model_name or (self._template.model if self._template else None)
        self.limit_bytes = settings.http.http_body_limit_mb << 20

    async def wait_for_model(self) -> ServedModel:
        """Return the model that the settings or the template name, or else the first to be ready."""
        name = self._name
        wanted = "a model" if name is None else repr(name)
        notice = asyncio.get_running_loop().call_later(
            _QUIET_WAIT_S, logger.warning, "Waiting for a worker that serves %s.", wanted
        )
        try:
            while True:
                for model in self._catalog.served() if name is None else [self._pipeline.names.find(name)]:
                    if model is not None and model.ready:
                        return model
                await asyncio.sleep(_POLL_S)
        finally:
            notice.cancel()

    async def chat(
        self, model: ServedModel, messages: list[Json], on_text: Callable[[str], None] | None = None
    ) -> tuple[str, str | None]:
        """Return the reply and its finish reason. `on_text` is given each piece as it arrives."""
        body: Json = {"model": self._name or model.name, "messages": messages}
        if self._template is None:
            body["temperature"] = DEFAULT_TEMPERATURE
            if model.card.context_length > DEFAULT_MAX_TOKENS:
                try:
                    return await self._ask(body | {"max_tokens": DEFAULT_MAX_TOKENS}, on_text)
                except RequestError as error:
                    # There may be no room for a limit that the user never asked for.
                    if error.status != 400:
                        raise
        return await self._ask(body, on_text)

    async def _ask(self, body: Json, on_text: Callable[[str], None] | None) -> tuple[str, str | None]:
        """Return a chat's text and its finish reason, and give `on_text` each piece as it comes."""
        pieces, finish_reason = [], None
        async with aclosing(
            self._pipeline.deltas(CHAT.path, body, Caller(request_id=request_id_in({})))
        ) as deltas:
            async for delta in deltas:
                finish_reason = delta.finish or finish_reason
                pieces.append(delta.text)
                if delta.text and on_text is not None:
                    on_text(delta.text)
        return "".join(pieces), finish_reason
