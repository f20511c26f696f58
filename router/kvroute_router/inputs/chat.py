"""What the inputs on this machine share: the model, the sampling and one call to chat."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from kvroute_router.api.app import App
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.inputs.base import Input
from kvroute_router.inputs.client import Json, stream_choices
from kvroute_router.pipeline.request.openai_schema import RequestTemplate
from kvroute_router.router import Router

DEFAULT_TEMPERATURE = 0.7
DEFAULT_MAX_TOKENS = 8192
_POLL_S = 0.02
_QUIET_WAIT_S = 2.0

logger = logging.getLogger(__name__)


class ChatInput(Input):
    def __init__(self, router: Router) -> None:
        self.router = router
        path = router.settings.http.template_file
        self._template = RequestTemplate.read(path) if path else None
        self.limit_bytes = router.settings.http.http_body_limit_mb << 20

    async def start(self, app: App) -> None:
        self._app = app

    async def wait_for_model(self) -> ServedModel:
        """The one that the settings or the template name, or else the first to be ready."""
        name = self.router.settings.model_name or (self._template.model if self._template else None)
        wanted = "a model" if name is None else repr(name)
        notice = asyncio.get_running_loop().call_later(
            _QUIET_WAIT_S, logger.warning, "Waiting for a worker that serves %s.", wanted
        )
        try:
            while True:
                for model in self.router.catalog.served():
                    if model.ready and name in (None, model.name):
                        return model
                await asyncio.sleep(_POLL_S)
        finally:
            notice.cancel()

    async def chat(
        self, model: ServedModel, messages: list[Json], on_text: Callable[[str], None] | None = None
    ) -> tuple[str, str | None]:
        """The reply and its finish reason."""
        body: Json = {"model": model.name, "messages": messages}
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
        pieces, finish_reason = [], None
        async with aclosing(stream_choices(self._app, "/v1/chat/completions", body)) as choices:
            async for choice in choices:
                finish_reason = choice.get("finish_reason") or finish_reason
                if text := (choice.get("delta") or {}).get("content"):
                    pieces.append(text)
                    if on_text is not None:
                        on_text(text)
        return "".join(pieces), finish_reason
