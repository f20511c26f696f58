"""Requests for a model on outside engines, where the router reads only enough to place them."""

from contextlib import closing

import msgspec

from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.engine_client.client import EngineClient
from kvroute_router.pipeline.forward.carrier import ForwardCarrier
from kvroute_router.pipeline.forward.confirmations import Confirmations
from kvroute_router.pipeline.forward.doubts import Doubts
from kvroute_router.pipeline.forward.request import ForwardedRequest, RequestReader
from kvroute_router.pipeline.forward.stored_responses import StoredResponseCall, StoredResponses
from kvroute_router.pipeline.lifecycle.lifecycle import NewLifecycle
from kvroute_router.pipeline.prompts.engine_tokens import EngineTokens
from kvroute_router.pipeline.request.caller import Caller


class OutsideEngines(msgspec.Struct):
    """The parts that all forwarded requests share."""

    reader: RequestReader
    new_lifecycle: NewLifecycle
    client: EngineClient
    responses: StoredResponses
    confirmations: Confirmations
    tokens: EngineTokens
    doubts: Doubts

    def forward(self, model: ServedModel, forwarded: ForwardedRequest) -> ForwardCarrier:
        """Return the request's carrier. Entering it places the request."""
        return ForwardCarrier(
            model, forwarded, self.new_lifecycle, self.client, self.responses, self.confirmations, self.doubts
        )

    def stored_response(
        self, response_id: str, method: str, path: str, caller: Caller
    ) -> closing[StoredResponseCall]:
        """Return a call to this route about a stored response, on the engine that has it."""
        members = self.responses.engines_to_ask(response_id, caller.tenant)
        return closing(StoredResponseCall(self.client, members, response_id, method, path, caller))
