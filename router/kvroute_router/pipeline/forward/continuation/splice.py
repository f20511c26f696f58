"""Fits a later engine's events on to those that the client has: a reply restarted, or one resumed."""

from collections.abc import Sequence

from kvroute_router.pipeline.forward.continuation.apis import Api, Key, Messages, Part, Responses, Stage
from kvroute_router.pipeline.forward.continuation.events import Json
from kvroute_router.pipeline.forward.continuation.transcript import Transcript

_REASONING_NAMES = ("reasoning", "reasoning_content", "thinking", "response.reasoning_text.delta")


class DivergedError(Exception):
    """What the engine sends is not what follows the client's text."""


class Splice:
    """Swallows what the client already has, as long as it is the same. That is all that a restart needs."""

    def __init__(self, api: Api, transcript: Transcript) -> None:
        self._api = api
        self._transcript = transcript
        # For each text that the engine has yet to repeat in full, how far it has come.
        self._repeated = dict.fromkeys(transcript.texts, 0)
        self._list_items_left = transcript.list_lengths.copy()
        self._sequence_number = transcript.next_sequence_number

    def check_prompt(self, prompt_ids: bytes | None) -> None:
        """Before the first output, with the JSON of the ids that the engine says its prompt has."""

    def check_whole(self) -> None:
        if self._repeated:
            raise DivergedError("The reply ended sooner this time.")

    def fit(self, event: Json, stage: Stage) -> list[Json]:
        """The events that the client is to get for this one."""
        parts = list(self._api.parts_of(event))
        new = [part for part in parts if self._keep_what_is_new(part)]
        if self._repeated and {part.key[0] for part in new} & {key[0] for key in self._repeated}:
            raise DivergedError("The reply came out differently this time.")
        if not new and (parts or self._repeated):
            return []
        self._api.restore_ids(event, self._transcript.first, self._transcript.marks)
        if "sequence_number" in event:
            event["sequence_number"] = self._sequence_number
            self._sequence_number += 1
        return [event]

    def _keep_what_is_new(self, part: Part) -> bool:
        key, value = part.key, part.holder[part.name]
        if part.is_mark:
            if is_repeated := key in self._transcript.marks:
                del part.holder[part.name]
            return not is_repeated
        if not isinstance(value, str):
            skipped = min(len(value), self._list_items_left[key])
            self._list_items_left[key] -= skipped
        elif (at := self._repeated.pop(key, None)) is None:
            return True
        else:
            sent = self._transcript.texts[key]
            skipped = min(len(value), len(sent) - at)
            if not sent.startswith(value[:skipped], at):
                raise DivergedError("The reply came out differently this time.")
            if at + skipped < len(sent):
                self._repeated[key] = at + skipped
        part.holder[part.name] = value[skipped:]
        return len(value) > skipped


class Resume(Splice):
    """The output so far has joined the prompt, so the engine takes it for a new reply to a longer one."""

    def __init__(
        self,
        api: Api,
        transcript: Transcript,
        *,
        num_tokens: int,
        is_at_limit: bool,
        stops: Sequence[str],
        num_prompt_tokens: int | None,
        prompt_ids: bytes | None = None,
    ) -> None:
        """`num_tokens` have joined a prompt of `num_prompt_tokens` to give `prompt_ids`, if those are known.

        A reply that `is_at_limit` only lacks its ending, for which the engine must make one token more.
        """
        super().__init__(api, transcript)
        self._repeated = {}
        self._num_tokens = num_tokens
        self._is_at_limit = is_at_limit
        self._num_prompt_tokens = num_prompt_tokens
        self._prompt_ids = prompt_ids
        self._content = transcript.texts.get(api.content_key, "")
        self._stops = stops
        # The text on both sides of the seam, for as long as a stop string could lie across it.
        self._seam_chars = max(map(len, stops), default=1) - 1
        self._seam = self._content[len(self._content) - self._seam_chars :]
        self._new_ids = 0
        self._has_new_text = False
        # On messages and responses: whether the engine's first block goes on with the client's open one.
        self._joins_block: bool | None = None

    def check_prompt(self, prompt_ids: bytes | None) -> None:
        # An engine that cannot use the ids ignores them, and starts the reply again.
        if self._prompt_ids is not None and (prompt_ids or b"").replace(b" ", b"") != self._prompt_ids:
            raise DivergedError("The engine did not take the reply so far as its prompt.")

    def fit(self, event: Json, stage: Stage) -> list[Json]:
        self._new_ids += sum(len(choice.get("token_ids") or ()) for choice in event.get("choices") or ())
        for part in self._api.parts_of(event):
            if not part.is_mark:
                self._check_text(part)
        if self._is_at_limit and stage is Stage.OUTPUT:
            return []
        if isinstance(self._api, Messages):
            events = self._join_message(event)
        elif isinstance(self._api, Responses):
            events = self._join_response(self._api, event, stage)
        else:
            events = [event]
        if usage := event.get("usage") or event.get("response", {}).get("usage"):
            self._correct_usage(usage)
        return [fitted for each in events for fitted in Splice.fit(self, each, stage)]

    def _check_text(self, part: Part) -> None:
        if self._is_at_limit:
            part.holder[part.name] = ""
            return
        # The engine's parser works out from the prompt whether reasoning is open, and may get that wrong.
        is_reasoning = any(name in part.key for name in _REASONING_NAMES)
        skips_the_end_of_reasoning = not (self._content or self._has_new_text or self._new_ids > 1)
        if self._content if is_reasoning else skips_the_end_of_reasoning:
            raise DivergedError("The engine mistook where the reasoning ends.")
        self._has_new_text = True
        if self._seam_chars > 0 and part.key == self._api.content_key:
            self._seam += part.holder[part.name]
            self._seam_chars -= len(part.holder[part.name])
            if any(stop in self._seam for stop in self._stops):
                raise DivergedError("A stop string lies across the two engines' texts.")

    def _join_message(self, event: Json) -> list[Json]:
        kind, closing = event["type"], []
        if kind == "message_start" and self._num_prompt_tokens is not None:
            if prompt_tokens_in(event["message"]["usage"]) != self._num_prompt_tokens + self._num_tokens:
                raise DivergedError("The engine did not take the reply so far as its prompt.")
        elif self._joins_block is None:
            self._joins_block = event.get("content_block", {}).get("type") == "text"
            closing = [] if self._joins_block else [{"type": "content_block_stop", "index": 0}]
        if not self._joins_block and "index" in event:
            event["index"] += 1
        return [*closing, event]

    def _join_response(self, api: Responses, event: Json, stage: Stage) -> list[Json]:
        closing, output = [], event.get("response", {}).get("output") if stage is Stage.LAST else None
        if self._joins_block is None and ("item" in event or stage is Stage.LAST):
            self._joins_block = event.get("item", {}).get("type") == "message"
            closing = [] if self._joins_block else _closing_events(self._whole_item(api))
        if not self._joins_block:
            if "output_index" in event:
                event["output_index"] += 1
            if output is not None:
                output.insert(0, self._whole_item(api))
        elif output or (event["type"].endswith(".done") and event["output_index"] == 0):
            item = output[0] if output else event.get("item")
            holder = item["content"][0] if item else event.get("part", event)
            holder["text"] = self._content + ("" if self._is_at_limit else holder["text"])
        return [*closing, event]

    def _whole_item(self, api: Responses) -> Json:
        part: Json = {"type": "output_text", "text": self._content, "annotations": [], "logprobs": None}
        return {**(api.item_at(0, self._transcript.marks) or {}), "status": "completed", "content": [part]}

    def _correct_usage(self, usage: Json) -> None:
        """The resumed tokens were output, and cannot have been cached when the client sent its prompt."""
        prompt_name, output_name = (
            ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
        )
        made = 0 if self._is_at_limit else usage[f"{output_name}_tokens"]
        usage[f"{output_name}_tokens"] = output = self._num_tokens + made
        prompt = left = self._num_prompt_tokens or prompt_tokens_in(usage) - self._num_tokens
        details = usage.get(f"{prompt_name}_tokens_details") or usage
        for name in (*_READ_NAMES, *_WRITTEN_NAMES):
            if details.get(name):
                details[name] = min(details[name], left - 1)
                left -= details[name]
        usage[f"{prompt_name}_tokens"] = left if details is usage else prompt
        if "total_tokens" in usage:
            usage["total_tokens"] = prompt + output


_READ_NAMES = ("cached_tokens", "cache_read_input_tokens")
_WRITTEN_NAMES = ("created_cache_tokens", "cache_write_tokens", "cache_creation_input_tokens")


def prompt_tokens_in(usage: Json) -> int:
    """On messages, the cached tokens are counted apart."""
    names = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    return sum(usage.get(name) or 0 for name in names)


def _closing_events(item: Json) -> list[Json]:
    place: dict[str, object] = {"output_index": 0, "sequence_number": 0}
    part, in_item = item["content"][0], {**place, "item_id": item["id"], "content_index": 0}
    return [
        {"type": "response.output_text.done", **in_item, "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", **in_item, "part": part},
        {"type": "response.output_item.done", **place, "item": item},
    ]


def reasoning_in(transcript: Transcript) -> dict[Key, str]:
    return {key: text for key, text in transcript.texts.items() if key[-1] in _REASONING_NAMES}
