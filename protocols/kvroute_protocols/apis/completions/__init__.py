"""OpenAI's completions."""

from collections.abc import Sequence
from typing import Any

from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.choices import ChoicesApi
from kvroute_protocols.apis.completions.writer import CompletionWriter
from kvroute_protocols.apis.schema import CompletionRequest


class CompletionsApi(ChoicesApi):
    """Continues one or more prompts, with no chat template and no parser."""

    schema = CompletionRequest
    writer = CompletionWriter
    limit_fields = ("max_tokens",)
    default_limit = 16

    def plain_prompts(self, body: Body) -> Sequence[str | list[int]]:
        return prompts_in(body, "prompt")


def prompts_in(body: Body, name: str) -> Sequence[str | list[int]]:
    """Return the prompts in a field that holds a text, token ids, or a list of either."""
    given: str | list[Any] = body.get(name, str | list[str | int | list[int]]) or []
    return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given


EXAMPLE_TEXT = "The capital of France is"
COMPLETIONS = CompletionsApi(
    "/v1/completions", "Continue a prompt", {"prompt": EXAMPLE_TEXT, "max_tokens": 16}
)
