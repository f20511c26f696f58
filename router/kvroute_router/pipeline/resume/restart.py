"""A reply that another engine has started again, of which the client gets only what is new."""

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.events import Part, Transcript


class DivergedError(Exception):
    """What the engine sends is not known to be what follows the client's text."""


class Restart:
    """Swallows what the client already has, for as long as the engine repeats it exactly."""

    def __init__(self, api: Api, sent: Transcript) -> None:
        self._api = api
        self._sent = sent
        # For each text that the engine has yet to repeat in full, how far it has come.
        self._repeated = dict.fromkeys(sent.texts, 0)
        self._list_items_left = sent.list_lengths.copy()
        self._sequence_number = sent.next_sequence_number

    def check_whole(self) -> None:
        """Raise DivergedError if the reply has ended before all that the client has."""
        if self._repeated:
            raise DivergedError("The reply ended sooner this time.")

    def fit(self, event: Json) -> bool:
        """Cut the event down to what is new in it, and return whether the client is to get it."""
        parts = list(self._api.parts_of(event))
        new = [part for part in parts if self._keep_what_is_new(part)]
        if self._repeated and {part.key[0] for part in new} & {key[0] for key in self._repeated}:
            raise DivergedError("The reply came out differently this time.")
        if not new and (parts or self._repeated):
            return False
        self._api.restore_ids(event, self._sent)
        if "sequence_number" in event:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        return True

    def _keep_what_is_new(self, part: Part) -> bool:
        """Cut from a part what the client already has, and return whether anything is left."""
        key, value = part.key, part.holder[part.name]
        if part.is_marker:
            if is_repeated := key in self._sent.markers:
                del part.holder[part.name]
            return not is_repeated
        if not isinstance(value, str):
            skipped = min(len(value), self._list_items_left[key])
            self._list_items_left[key] -= skipped
        elif (at := self._repeated.pop(key, None)) is None:
            return True
        else:
            sent = self._sent.texts[key]
            skipped = min(len(value), len(sent) - at)
            if not sent.startswith(value[:skipped], at):
                raise DivergedError("The reply came out differently this time.")
            if at + skipped < len(sent):
                self._repeated[key] = at + skipped
        part.holder[part.name] = value[skipped:]
        return len(value) > skipped
