"""vLLM's route that takes and gives token ids, which trainers use."""

from collections.abc import Iterator, Sequence

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.choices import ChoicesApi
from kvroute_protocols.apis.completions import prompts_in
from kvroute_protocols.apis.events import Part, parts_in


class TokenRouteApi(ChoicesApi):
    """Continues token ids, and answers with token ids. vLLM has it with `--enable-scale-out`."""

    limit_fields = ("max_tokens",)
    options_field = "sampling_params"

    def plain_prompts(self, body: Body) -> Sequence[str | list[int]]:
        return prompts_in(body, "token_ids")

    def parts_of(self, event: Json) -> Iterator[Part]:
        for choice in event.get("choices") or ():
            yield from parts_in((choice.get("index", 0),), choice, "token_ids")
        yield from super().parts_of(event)


TOKEN_ROUTE = TokenRouteApi(
    "/inference/v1/generate",
    "Continue token ids, in vLLM's format",
    {"token_ids": [72, 105], "sampling_params": {"max_tokens": 16}},
)
