"""Stored responses for models on our own workers, of which every router keeps a copy in memory."""

from collections.abc import Callable

import msgspec

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.conversion import Turn
from kvroute_protocols.stored_turn import TurnStored
from kvroute_router.errors import RequestError
from kvroute_router.pipeline.request.stored_turns import StoredConversation, StoredTurns


class OwnResponses:
    """Stores responses, and tells the other routers, to any of which the next turn may come."""

    def __init__(self, turns: StoredTurns, tell_peers: Callable[[TurnStored], None]) -> None:
        self.turns = turns
        self._tell_peers = tell_peers

    def turns_of(self, response_id: str, tenant: str) -> tuple[Turn, ...]:
        """Return the conversation up to a response, or raise OpenAI's error for an id that is not known."""
        if (conversation := self.turns.find(response_id, tenant)) is None:
            message = f"Previous response with id {response_id[:200]!r} not found. Send the whole history."
            raise RequestError(400, message, param="previous_response_id", code="previous_response_not_found")
        return conversation.turns

    def add(
        self, request: Body, previous_id: str | None, earlier: tuple[Turn, ...], tenant: str, reply: Json
    ) -> None:
        """Store a finished reply with its request's input, after the `earlier` turns of `previous_id`."""
        news = TurnStored(
            response_id=reply["id"],
            previous_id=previous_id,
            tenant=tenant,
            input=bytes(request.fields["input"]),
            output=msgspec.json.encode(reply["output"]),
            reply=msgspec.json.encode(reply),
        )
        self._keep(news, earlier)
        self._tell_peers(news)

    def on_news(self, news: TurnStored) -> None:
        """Keep another router's response, unless its earlier turns are not known here."""
        if news.previous_id is None:
            self._keep(news, ())
        elif earlier := self.turns.find(news.previous_id, news.tenant):
            self._keep(news, earlier.turns)

    def _keep(self, news: TurnStored, earlier: tuple[Turn, ...]) -> None:
        turns = (*earlier, Turn(news.input, news.output))
        self.turns.add(news.response_id, StoredConversation(news.tenant, turns, news.reply))
