"""Asking the other routers for the explanation of a request, and answering them."""

import asyncio
import itertools
from collections.abc import Callable

from kvroute_protocols.messages import Message
from kvroute_protocols.peer_messages import ExplainReply, ExplainRequest
from kvroute_router.errors import unavailable

ANSWER_TIMEOUT_S = 0.5
MAX_OPEN_QUESTIONS = 256


class RemoteLookup:
    """Finds a request's explanation over the bus, when another router served the request."""

    def __init__(
        self, router_id: int, publish: Callable[[Message], None], find: Callable[[str], bytes | None]
    ) -> None:
        self._router_id = router_id
        self._publish = publish
        self._find = find
        self._numbers = itertools.count()
        self._questions: dict[int, asyncio.Future[bytes]] = {}

    async def ask(self, request_id: str) -> bytes | None:
        """Return another router's explanation as JSON, or None if no router answers in time."""
        if len(self._questions) >= MAX_OPEN_QUESTIONS:
            raise unavailable("Too many look-ups are under way. Try again shortly.", "busy")
        number = next(self._numbers)
        answer = self._questions[number] = asyncio.Future[bytes]()
        self._publish(ExplainRequest(router=self._router_id, number=number, request_id=request_id))
        try:
            return await asyncio.wait_for(answer, ANSWER_TIMEOUT_S)
        except TimeoutError:
            return None
        finally:
            del self._questions[number]

    def on_message(self, message: ExplainRequest | ExplainReply) -> None:
        if isinstance(message, ExplainRequest):
            if message.router != self._router_id and (found := self._find(message.request_id)):
                self._publish(ExplainReply(router=message.router, number=message.number, json=found))
        elif message.router == self._router_id:
            answer = self._questions.get(message.number)
            if answer is not None and not answer.done():
                answer.set_result(message.json)
