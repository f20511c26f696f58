"""What a client has been sent of a stream. It is only kept, until a failure makes it worth reading."""

import msgspec
from zlib_ng import zlib_ng

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.events import Key, Transcript
from kvroute_protocols.apis.sse import data_of, split_events

# Events are so alike that they shrink to about a twentieth, for far less than it costs to parse them.
MAX_PLAIN_BYTES = 64 * 1024
MAX_COMPRESSED_BYTES = 2 * 2**20


class SentEvents:
    """Keeps a stream's events as bytes, and compresses them once there are many."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._transcript = Transcript()
        self._plain: list[bytes] = []
        self._compressed: list[bytes] = []
        self._plain_bytes = self._compressed_bytes = 0

    @property
    def is_too_long(self) -> bool:
        return self._compressed_bytes > MAX_COMPRESSED_BYTES

    def add(self, events: bytes) -> None:
        """Keep events that were sent, compressed once there are many, and none beyond the limit."""
        self._plain.append(events)
        self._plain_bytes += len(events)
        if self._plain_bytes < MAX_PLAIN_BYTES:
            return
        if self.is_too_long:
            self._compressed.clear()
        else:
            self._compressed.append(zlib_ng.compress(b"".join(self._plain), 2))
            self._compressed_bytes += len(self._compressed[-1])
        self._plain, self._plain_bytes = [], 0

    def read(self) -> Transcript:
        """Parse the events, unless `is_too_long`. Any that the API does not have raise one of MISSHAPEN."""
        transcript, texts = self._transcript, dict[Key, list[str]]()
        for at in range(len(self._compressed) + 1):
            batch = (
                b"".join(self._plain)
                if at == len(self._compressed)
                else zlib_ng.decompress(self._compressed[at])
            )
            for data in filter(None, map(data_of, split_events(batch))):
                self._add_event(msgspec.json.decode(data), texts)
        for key, pieces in texts.items():
            transcript.texts[key] = transcript.texts.get(key, "") + "".join(pieces)
        self._plain, self._compressed, self._plain_bytes = [], [], 0
        return transcript

    def _add_event(self, event: Json, texts: dict[Key, list[str]]) -> None:
        """Add an event's texts, markers and token ids to the transcript."""
        transcript = self._transcript
        transcript.first_event = transcript.first_event or event
        transcript.next_sequence_number = event.get("sequence_number", -1) + 1
        for choice in event.get("choices") or ():
            transcript.token_ids += choice.get("token_ids") or ()
        for part in self._api.parts_of(event):
            if part.is_marker:
                transcript.markers[part.key] = event
            elif isinstance(value := part.holder[part.name], str):
                texts.setdefault(part.key, []).append(value)
            else:
                transcript.list_lengths[part.key] += len(value)
