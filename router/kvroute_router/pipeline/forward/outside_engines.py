"""Requests for a model on outside engines, where the router reads only enough to place them."""

from contextlib import closing

from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.forward.carrier import ForwardCarrier
from kvroute_router.pipeline.forward.client import EngineClient
from kvroute_router.pipeline.forward.confirmations import Confirmations
from kvroute_router.pipeline.forward.engine_tokens import EngineTokens
from kvroute_router.pipeline.forward.request import ForwardedRequest, read_request
from kvroute_router.pipeline.forward.stored_responses import StoredResponseCall, StoredResponses
from kvroute_router.pipeline.lifecycle.lifecycle import NewLifecycle
from kvroute_router.pipeline.request.caller import Caller


class OutsideEngines:
    def __init__(
        self,
        new_lifecycle: NewLifecycle,
        client: EngineClient,
        responses: StoredResponses,
        confirmations: Confirmations,
        tokens: EngineTokens,
    ) -> None:
        self._new_lifecycle = new_lifecycle
        self.client = client
        self.responses = responses
        self.confirmations = confirmations
        self.tokens = tokens

    async def plan(self, model: ServedModel, path: str, body: bytes, caller: Caller) -> ForwardedRequest:
        return await read_request(model, path, body, caller, self.responses, self.tokens)

    def forward(self, model: ServedModel, forwarded: ForwardedRequest) -> ForwardCarrier:
        """Entering it places the request."""
        parts = self._new_lifecycle, self.client, self.responses, self.confirmations
        return ForwardCarrier(model, forwarded, *parts)

    def stored_response(
        self, response_id: str, caller: Caller, *, cancel: bool
    ) -> closing[StoredResponseCall]:
        members = self.responses.engines_to_ask(response_id, caller.tenant)
        return closing(StoredResponseCall(self.client, members, response_id, caller, cancel=cancel))
