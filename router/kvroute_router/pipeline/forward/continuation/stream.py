"""The one stream that a client sees, whichever engines it comes from."""

from kvroute_router.pipeline.forward.continuation.apis import Api, Stage, StreamError
from kvroute_router.pipeline.forward.continuation.events import (
    DONE,
    MISSHAPEN,
    Json,
    data_of,
    decode_event,
    encode_event,
    split_events,
    take_prompt_ids,
    without_ids,
)
from kvroute_router.pipeline.forward.continuation.splice import DivergedError, Splice
from kvroute_router.pipeline.forward.continuation.transcript import SentEvents

MAX_HELD_EVENTS = 1024


class ClientStream:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.sent = SentEvents(api)
        self.has_output = self.is_whole = False
        # An event was not of this API, so all that follows is passed on unread.
        self.is_unreadable = False
        # JSON, from the first engine.
        self.prompt_ids: bytes | None = None
        # The first and the latest events that have token counts.
        self.usage_events: list[bytes] = []
        self.begin(None, hides_ids=False)

    def begin(self, splice: Splice | None, *, hides_ids: bool) -> None:
        """Before each engine's first piece."""
        self.splice = splice
        self.failure: StreamError | DivergedError | None = None
        # How many events of the latest piece had new text.
        self.num_tokens = 0
        self._hides_ids = hides_ids
        self._held: list[bytes] = []
        self._echoed_ids: bytes | None = None
        self._has_finished = False
        # Set while output can go straight through.
        self._sign: bytes | None = None

    def feed(self, piece: bytes, is_last: bool) -> bytes:
        """What the client is to get now. If `failure` is then set, this engine's part has ended."""
        if not is_last and (output := self.feed_output(piece)):
            return output
        if self.is_unreadable or self.is_whole:
            self.num_tokens = max(piece.count(b'"delta"'), piece.count(b'"text"'))
            self.note_usage(piece)
        else:
            piece = self._read(piece, is_last)
        return without_ids(piece) if self._hides_ids else piece

    def feed_output(self, piece: bytes) -> bytes:
        """The path of nearly every token, so nothing is parsed. Empty if the piece needs `feed`."""
        if not self._sign or not (count := piece.count(self._sign)) or count != piece.count(b"\n\n"):
            return b""
        self.num_tokens = count
        self.sent.add(piece)
        return without_ids(piece) if self._hides_ids else piece

    def _read(self, piece: bytes, is_last: bool) -> bytes:
        if self._hides_ids:
            piece, ids = take_prompt_ids(piece)
            self._echoed_ids = self._echoed_ids or ids
        self.num_tokens = 0
        ready: list[bytes] = []
        for raw in split_events(piece):
            try:
                ready += [raw] if self.is_unreadable or self.is_whole else self._on_event(raw)
            except DivergedError as error:
                self.failure = error
            except MISSHAPEN:
                if self.splice is not None:
                    self.failure = DivergedError("The engine sent an event that cannot be read.")
                elif not (is_last and self.has_output):
                    self.is_unreadable = self.has_output = True
                    ready += self._release([raw])
            if self.failure is not None:
                return b"".join(ready)
        if is_last and not (self.is_whole or self.is_unreadable):
            # Some servers send no [DONE].
            if self.splice is None and self._has_finished:
                self.is_whole = True
                return b"".join(ready + self._held)
            self.failure = StreamError(502, "Its stream stopped short.")
        return b"".join(ready)

    def _on_event(self, raw: bytes) -> list[bytes]:
        if self._sign and self._sign in raw and raw.endswith(b"\n\n"):
            self.num_tokens += 1
            return self._release([raw])
        self._sign = None
        if (data := data_of(raw)) is None:
            return [raw]
        event: Json = {} if data == DONE else decode_event(data)
        stage = self._api.stage_of(event) if data != DONE else Stage.LAST
        if isinstance(stage, StreamError):
            self.failure = stage
            return []
        if stage is Stage.KEEP_ALIVE:
            return [raw]
        raws, events = [raw], [event]
        if self.splice is not None:
            if stage is not Stage.FRAMING:
                self.splice.check_prompt(self._echoed_ids)
            if stage is Stage.LAST:
                self.splice.check_whole()
            if event:
                raws = list(map(encode_event, events := self.splice.fit(event, stage)))
        parts = [part for each in events if each for part in self._api.parts_of(each)]
        self.num_tokens += not all(part.is_mark for part in parts)
        self._has_finished = parts[-1].name == "finish_reason" if parts else self._has_finished
        for each in raws:
            self.note_usage(each)
        if not raws or (stage is Stage.FRAMING and len(self._held) < MAX_HELD_EVENTS):
            self._held += raws
            return []
        if not self.has_output:
            self.has_output, self.prompt_ids = True, self._echoed_ids
        self.is_whole = stage is Stage.LAST
        if stage is Stage.OUTPUT and self.splice is None:
            self._sign = next((sign for sign in self._api.output_signs if sign in raw), None)
        return self._release(raws)

    def _release(self, raws: list[bytes]) -> list[bytes]:
        released, self._held = self._held + raws, []
        if not self.is_whole:
            self.sent.add(b"".join(released))
        return released

    def note_usage(self, events: bytes) -> None:
        if b'_tokens"' in events or b'"cache_n"' in events:
            self.usage_events = [*self.usage_events[:1], events]
