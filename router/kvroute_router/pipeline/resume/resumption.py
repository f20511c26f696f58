"""A reply whose output so far has joined its prompt, so that another engine goes on from there."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.delta import Delta, Usage
from kvroute_protocols.apis.events import StreamError
from kvroute_protocols.apis.sse import DONE, data_of, decode_event
from kvroute_protocols.apis.writer import Writer
from kvroute_protocols.engines.base import Engine
from kvroute_router.pipeline.resume.audit import TokenAudit
from kvroute_router.pipeline.resume.restart import DivergedError


class Resumption:
    """Checks an engine's events against its tokens, and writes the rest of the client's reply."""

    def __init__(
        self,
        api: Api,
        engine: Engine,
        writer: Writer,
        audit: TokenAudit,
        *,
        output_ids: list[int],
        answer: str,
        stops: Sequence[str],
        is_at_limit: bool,
        is_right_prompt: Callable[[bytes | None], bool] | None,
    ) -> None:
        """Continue a reply whose `answer` so far has joined the prompt as `output_ids`.

        The engine's events are those of `api`. `is_right_prompt` judges the prompt's ids that it echoes, and
        is None if it does not stream ids. A reply that `is_at_limit` lacks only its ending.
        """
        self._api, self._engine, self._writer, self._audit = api, engine, writer, audit
        # Those that have joined the prompt, and then the engine's own.
        self.output_ids = list(output_ids)
        self._num_resumed = len(output_ids)
        self._stops, self._is_at_limit, self._is_right_prompt = stops, is_at_limit, is_right_prompt
        self._streams_ids = is_right_prompt is not None
        # The text on both sides of the point of resuming, for as long as a stop string could lie across it.
        self._seam_chars = max(map(len, stops), default=1) - 1
        self._seam = answer[max(0, len(answer) - self._seam_chars) :]
        self._unchecked: list[Delta] = []
        self._last: Delta | None = None
        self._usage = Usage()

    def translate(self, raw_event: bytes, echoed_ids: bytes | None) -> bytes | StreamError:
        """Return the client's events for one of the engine's, or its failure. May raise DivergedError."""
        if (data := data_of(raw_event)) is None:
            return raw_event
        if data == DONE:
            return self._end()
        if isinstance(stage := self._api.stage_of(event := decode_event(data)), StreamError):
            return stage
        delta = self._read(event)
        if delta is None or not (delta.text or delta.reasoning or delta.calls or delta.finish):
            return b""
        if self._is_right_prompt is not None:
            # An engine that cannot use what was sent back ignores it, and starts the reply again.
            if not self._is_right_prompt(echoed_ids):
                raise DivergedError("The engine did not take the reply so far as its prompt.")
            self._is_right_prompt = None
        if self._is_at_limit:
            self._last = Delta(0, finish="length")
            return b""
        self._check(delta)
        if delta.finish:
            self._last = delta
            return b""
        return self._writer.write(delta, self._whole_usage() if self._writer.wants_running_usage else None)

    def _read(self, event: Json) -> Delta | None:
        if usage := self._api.usage_in(event):
            self._usage.update(usage)
        if not self._is_at_limit and (ids := self._engine.output_ids_in(event)):
            self._audit.add_tokens(ids)
            self.output_ids += ids
        return self._api.delta_in(event)

    def _check(self, delta: Delta) -> None:
        """Account for a new delta's tokens, and fail if a stop string lies across the seam."""
        if self._streams_ids:
            self._audit.account_for(delta)
        elif delta.reasoning:
            # Without ids, only an answer is ever resumed. This fault need not wait for them.
            raise DivergedError("The engine took part of the answer for reasoning.")
        else:
            self._unchecked.append(delta)
        if self._seam_chars > 0 and delta.text:
            self._seam += delta.text
            self._seam_chars -= len(delta.text)
            if any(stop in self._seam for stop in self._stops):
                raise DivergedError("A stop string lies across the two engines' texts.")

    def _end(self) -> bytes | StreamError:
        """Return the reply's last events, once every token that the engine made is accounted for."""
        if self._last is None:
            return StreamError(502, "Its stream stopped short.")
        if not self._is_at_limit:
            stated = self._usage.output_tokens
            if len(self.output_ids) - self._num_resumed < (1 if stated is None else stated):
                raise DivergedError("The engine did not say which tokens it made.")
            for delta in self._unchecked:
                self._audit.account_for(delta)
            self._audit.check_whole(self._last.finish or "", self._stops)
        return self._writer.end(self._last, self._whole_usage(), {})

    def _whole_usage(self) -> Usage:
        """Count the resumed tokens as output. They were not cached when the client sent its prompt."""
        usage, prompt = self._usage, max(1, (self._usage.prompt_tokens or 0) - self._num_resumed)
        made = 0 if self._is_at_limit else usage.output_tokens or 0
        cached = usage.cached_tokens and min(usage.cached_tokens, prompt - 1)
        return replace(
            usage, prompt_tokens=prompt, cached_tokens=cached, output_tokens=self._num_resumed + made
        )
