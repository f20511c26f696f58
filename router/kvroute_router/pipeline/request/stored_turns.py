"""The conversations behind stored responses, which a later request names by `previous_response_id`."""

from collections import OrderedDict

import msgspec

from kvroute_protocols.apis.conversion import Turn

MAX_TURN_BYTES = 128 * 2**20
_TURN_OVERHEAD_BYTES = 256


class StoredConversation(msgspec.Struct, frozen=True, gc=False):
    """All the turns up to and including one response."""

    tenant: str
    turns: tuple[Turn, ...]
    # The response as JSON. It is empty where an outside engine has it.
    reply: bytes = b""

    @property
    def size_bytes(self) -> int:
        """The memory that it would take alone. Turns that several responses share are counted for each."""
        return len(self.reply) + sum(len(t.input) + len(t.output) + _TURN_OVERHEAD_BYTES for t in self.turns)


class StoredTurns:
    """Keeps conversations by their last response's id, and forgets the oldest beyond MAX_TURN_BYTES."""

    def __init__(self) -> None:
        self._conversations: OrderedDict[str, StoredConversation] = OrderedDict()
        self._size_bytes = 0

    def add(self, response_id: str, conversation: StoredConversation) -> None:
        if replaced := self._conversations.pop(response_id, None):
            self._size_bytes -= replaced.size_bytes
        self._conversations[response_id] = conversation
        self._size_bytes += conversation.size_bytes
        while self._size_bytes > MAX_TURN_BYTES:
            self._size_bytes -= self._conversations.popitem(last=False)[1].size_bytes

    def find(self, response_id: str, tenant: str) -> StoredConversation | None:
        """Return the conversation, unless it is forgotten or another tenant's."""
        conversation = self._conversations.get(response_id)
        return conversation if conversation and conversation.tenant == tenant else None
