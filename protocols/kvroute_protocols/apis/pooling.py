"""The routes for embeddings, classes and scores, which only outside engines serve."""

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.completions import EXAMPLE_TEXT
from kvroute_protocols.apis.delta import Usage, token_count


class CohereEmbedApi(Api):
    """Embeds text, and states its usage in Cohere's way."""

    summary_fields = ("meta",)

    def usage_in(self, event: Json) -> Usage | None:
        return Usage(token_count(event.get("meta", {}).get("billed_units", {}).get("input_tokens")))


_INPUT = {"input": EXAMPLE_TEXT}
_DOCUMENTS = {"query": EXAMPLE_TEXT, "documents": ["Paris", "Rome"]}
_PAIR = {"text_1": EXAMPLE_TEXT, "text_2": "Paris"}

POOLING = (
    Api("/v1/embeddings", "Embed text", _INPUT),
    CohereEmbedApi("/v2/embed", "Embed text, in Cohere's format", {"texts": [EXAMPLE_TEXT]}),
    Api("/pooling", "Get a model's pooled output", _INPUT),
    *(Api(f"{version}/classify", "Classify text", _INPUT) for version in ("", "/v1")),
    *(Api(f"{version}/rerank", "Rank documents for a query", _DOCUMENTS) for version in ("", "/v1", "/v2")),
    *(Api(f"{version}/score", "Score pairs of texts", _PAIR) for version in ("", "/v1")),
)
