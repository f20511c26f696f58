"""SGLang's own route for generation."""

from collections.abc import Sequence

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.completions import EXAMPLE_TEXT, prompts_in
from kvroute_protocols.apis.delta import Usage, token_count
from kvroute_protocols.apis.events import ABORTED, Stage, StreamError


class GenerateApi(Api):
    """Continues a text or token ids. Each of its events has the whole reply so far, and its counts."""

    options_field = "sampling_params"
    limit_fields = ("max_new_tokens",)
    default_limit = 128
    summary_fields = ("meta_info",)

    def options_in(self, body: Body) -> Body:
        # A list has each prompt's own options. The first prompt stands for the request.
        if listed := body.get("sampling_params", list[Json]):
            return Body(msgspec.json.encode(listed[0]))
        return super().options_in(body)

    def set_limit(self, body: Body, limit: int) -> None:
        if listed := body.get("sampling_params", list[Json]):
            body.set("sampling_params", [each | {"max_new_tokens": limit} for each in listed])
        else:
            super().set_limit(body, limit)

    def plain_prompts(self, body: Body) -> Sequence[str | list[int]]:
        return prompts_in(body, "input_ids") or prompts_in(body, "text")

    def stage_of(self, event: Json) -> Stage | StreamError:
        return self.failure_in(event) or super().stage_of(event)

    def failure_in(self, summary: Json) -> StreamError | None:
        finish = (summary.get("meta_info") or {}).get("finish_reason") or {}
        return ABORTED if finish.get("type") == "abort" else None

    def usage_in(self, event: Json) -> Usage | None:
        counts = event.get("meta_info") or {}
        return Usage(
            *(token_count(counts.get(f"{kind}_tokens")) for kind in ("prompt", "cached", "completion"))
        )


GENERATE = GenerateApi(
    "/generate",
    "Continue a prompt, in SGLang's format",
    {"text": EXAMPLE_TEXT, "sampling_params": {"max_new_tokens": 16}},
)
