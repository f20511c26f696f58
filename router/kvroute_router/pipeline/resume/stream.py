"""The one stream that a client sees, whichever engines it comes from."""

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.delta import Usage
from kvroute_protocols.apis.events import ABORTED, Stage, StreamError
from kvroute_protocols.apis.sse import DONE, MISSHAPEN, data_of, decode_event, encode_event, split_events
from kvroute_protocols.engines.token_ids import take_prompt_ids, without_ids
from kvroute_router.pipeline.resume.restart import DivergedError, Restart
from kvroute_router.pipeline.resume.resumption import Resumption
from kvroute_router.pipeline.resume.transcript import SentEvents

MAX_HELD_EVENTS = 1024


class ClientStream:
    """Passes an engine's events on, holds back those that prove nothing yet, and notices failures."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self.sent = SentEvents(api)
        self.has_output = self.is_whole = False
        # An event was not of this API, so all that follows is passed on unread.
        self.is_unreadable = False
        # The prompt's ids as the first engine echoed them, in JSON.
        self.prompt_ids: bytes | None = None
        self.usage = Usage()
        self.last_event: Json = {}
        self.begin()

    def begin(
        self,
        splice: Restart | Resumption | None = None,
        *,
        hides_ids: bool = False,
        hides_aborts: bool = False,
    ) -> None:
        """Start on another engine's events, which `splice` fits on to those that the client has."""
        self.splice = splice
        self.failure: StreamError | DivergedError | None = None
        # How many events of the latest piece had new text.
        self.num_tokens = 0
        # The reply has ended as an aborted one would. Ask the engine, and then call `settle_end`.
        self.is_end_in_doubt = False
        self._hides_ids, self._hides_aborts = hides_ids, hides_aborts
        self._held: list[bytes] = []
        self._echoed_ids: bytes | None = None
        self._has_finished = self._may_be_aborted = False
        # While output can go straight through, this is what shows an event to be output.
        self._output_sign: bytes | None = None

    def feed(self, piece: bytes, is_last: bool) -> bytes:
        """Return what the client is to get now. If `failure` is then set, this engine's part has ended."""
        if not is_last and (output := self.feed_output(piece)):
            return output
        if self.is_unreadable or self.is_whole:
            self.num_tokens = max(piece.count(b'"delta"'), piece.count(b'"text"'))
        else:
            piece = self._read(piece, is_last)
        return without_ids(piece) if self._hides_ids else piece

    def feed_output(self, piece: bytes) -> bytes:
        """Pass on events that are all plain output, without parsing them. Return nothing for any others."""
        sign = self._output_sign
        if not sign or not (count := piece.count(sign)) or count != piece.count(b"\n\n"):
            return b""
        self.num_tokens = count
        self.sent.add(piece)
        return without_ids(piece) if self._hides_ids else piece

    def settle_end(self, *, was_aborted: bool) -> bytes:
        """Return the end that was held back, or else fail."""
        self.is_end_in_doubt, self.is_whole = False, not was_aborted
        self.failure = ABORTED if was_aborted else None
        return b"" if was_aborted else b"".join(self._release([]))

    def _read(self, piece: bytes, is_last: bool) -> bytes:
        """Return the bytes of this piece that the client should get now, and note any failure."""
        if self._hides_ids:
            piece, ids = take_prompt_ids(piece)
            self._echoed_ids = self._echoed_ids or ids
        self.num_tokens = 0
        ready: list[bytes] = []
        for raw in split_events(piece):
            try:
                if self.is_end_in_doubt:
                    self._held.append(raw)
                elif self.is_unreadable or self.is_whole:
                    ready.append(raw)
                elif isinstance(self.splice, Resumption):
                    ready += self._on_resumed_event(self.splice, raw)
                else:
                    ready += self._on_event(raw)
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
        if is_last and not (self.is_whole or self.is_unreadable or self.is_end_in_doubt):
            # Some servers send no [DONE].
            if self.splice is None and self._has_finished:
                self.is_whole = True
                return b"".join(ready + self._held)
            self.failure = StreamError(502, "Its stream stopped short.")
        return b"".join(ready)

    def _on_resumed_event(self, resumption: Resumption, raw: bytes) -> list[bytes]:
        if isinstance(events := resumption.translate(raw, self._echoed_ids), StreamError):
            self.failure = events
            return []
        return [ready for each in split_events(events) for ready in self._on_event(each)]

    def _on_event(self, raw: bytes) -> list[bytes]:
        """Return the events to pass on after this one. Framing is held back until output follows it."""
        if self._output_sign and self._output_sign in raw and raw.endswith(b"\n\n"):
            self.num_tokens += 1
            return self._release([raw])
        self._output_sign, api = None, self._api
        if (data := data_of(raw)) is None:
            return [raw]
        event: Json = {} if data == DONE else decode_event(data)
        stage = api.stage_of(event) if data != DONE else Stage.LAST
        if isinstance(stage, StreamError):
            self.failure = stage
            return []
        if stage is Stage.KEEP_ALIVE:
            return [raw]
        if isinstance(self.splice, Restart):
            if stage is Stage.LAST:
                self.splice.check_whole()
            if event and not self.splice.fit(event):
                return []
            raw = encode_event(event) if event else raw
        if event:
            self._note(event)
        if stage is Stage.LAST and self._may_be_aborted:
            self.is_end_in_doubt = True
        if self.is_end_in_doubt or (stage is Stage.FRAMING and len(self._held) < MAX_HELD_EVENTS):
            self._held.append(raw)
            return []
        if not self.has_output:
            self.has_output, self.prompt_ids = True, self._echoed_ids
        self.is_whole = stage is Stage.LAST
        if stage is Stage.OUTPUT and self.splice is None:
            self._output_sign = next((sign for sign in api.output_signs if sign in raw), None)
        return self._release([raw])

    def _note(self, event: Json) -> None:
        api, self.last_event = self._api, event
        if parts := list(api.parts_of(event)):
            self.num_tokens += not all(part.is_marker for part in parts)
            self._has_finished = parts[-1].is_marker and api.ends_choice(event)
        if usage := api.usage_in(event):
            self.usage.update(usage)
        self._may_be_aborted |= self._hides_aborts and api.may_be_aborted(event)

    def _release(self, raws: list[bytes]) -> list[bytes]:
        released, self._held = self._held + raws, []
        if not self.is_whole:
            self.sent.add(b"".join(released))
        return released
