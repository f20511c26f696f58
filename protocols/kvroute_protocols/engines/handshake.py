"""How two engines of one kind share a request, so that one computes the prompt and the other the reply."""

import random
from collections.abc import Collection

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.cards import WorkerCard

PROMPT_SCORES = "It asks for the prompt's own scores or text, which the decode engine does not compute."
BEAM_SEARCH = "A beam search makes many requests of it, and a transfer serves only one."


class Handshake:
    """The requests of the prefill leg and the decode leg. Each engine's folder has a subclass."""

    apis: Collection[Api] = ()
    # Both legs are sent at once, and the decode leg has the invitation too. Otherwise it is sent afterwards,
    # with the handle from the prefill leg's reply.
    is_simultaneous = False
    # Matches the names of the headers in which a client could do the router's part.
    client_headers = b""

    def obstacle(self, api: Api, body: Body) -> str:
        """Return a sentence on why the request cannot be split, or nothing if it can."""
        if api not in self.apis:
            return f"The engine has no handshake on {api.path}."
        if api.options_in(body).get("n") not in (None, 1):
            return "It asks for several choices, and a transfer serves only one."
        if api.previous_id(body) is not None:
            return "It continues a stored response, which the prefill engine does not have."
        if body.is_set("background"):
            return "It runs in the background, where its legs cannot be watched."
        return ""

    def invitation(self, prefill: WorkerCard, rng: random.Random) -> Json:
        """Return the fields that make the prefill engine hand its blocks on."""
        raise NotImplementedError

    def prefill_request(self, api: Api, fields: Json) -> Json:
        """Return the request for the prefill leg, whose reply is neither streamed nor stored."""
        request = {name: value for name, value in fields.items() if name != "stream_options"}
        return request | {"stream": False} | ({"store": False} if api.is_stored(Body(b"{}")) else {})

    def handle_in(self, reply: bytes) -> Json | None:
        """Return the decode leg's fields from the prefill leg's reply, or None if it has no usable ones."""
        raise NotImplementedError

    def lone_leg(self, model: str) -> tuple[str, Json] | None:
        """Return the path and body that, sent alone to a decode engine, make it look up its partner anew."""
        return None

    def remove_client_fields(self, body: Body) -> None:
        """Remove the handshake's fields from a client's request, where they could name anyone's blocks."""
