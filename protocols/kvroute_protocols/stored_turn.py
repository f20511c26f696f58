"""The message by which routers share the responses that they store for our own workers."""

from kvroute_protocols.messages import Message


class TurnStored(Message, tag="TurnStored", kw_only=True):
    """One finished response. Its input, its output and the whole reply are JSON."""

    response_id: str
    previous_id: str | None
    tenant: str
    input: bytes
    output: bytes
    reply: bytes
