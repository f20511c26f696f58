"""The engines' remaining inference routes, of which kvroute reads little more than the model's name."""

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.chat import CHAT, EXAMPLE_MESSAGES
from kvroute_protocols.apis.completions import COMPLETIONS, EXAMPLE_TEXT
from kvroute_protocols.apis.messages import MESSAGES
from kvroute_protocols.apis.responses import RESPONSES


class ChatBatchApi(Api):
    """Continues several chats in one call, on vLLM."""

    limit_fields = CHAT.limit_fields


class TextToolApi(Api):
    """Prepares a prompt or reads a reply as the engine would, without running the model."""

    runs_model = False


class UnconfinedApi(Api):
    """Is passed on. With API keys it needs an admin's, since tenants cannot be kept apart here."""

    admin_only = True


class OllamaApi(UnconfinedApi):
    """Generates in Ollama's format, on SGLang. With API keys it needs an admin's."""

    # It streams lines of JSON, among which a sign of life has no place.
    streams_events = False


_CHAT, _TEXT = {"messages": EXAMPLE_MESSAGES}, {"text": EXAMPLE_TEXT}
_SCORING = {"query": EXAMPLE_TEXT, "items": ["Paris", "Rome"], "label_token_ids": [1, 2]}
_QUESTIONS: Json = {"questions": {}}

PASSED_ON = (
    ChatBatchApi(
        f"{CHAT.path}/batch", "Continue several chats", {"messages": [EXAMPLE_MESSAGES], "max_tokens": 16}
    ),
    Api("/generative_scoring", "Score items by the likelihood of labels", _SCORING),
    Api("/encode", "Embed text, in SGLang's format", _TEXT),
    *(
        TextToolApi(f"{api.path}/render", "Get the token ids that vLLM makes of a request", api.example)
        for api in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)
    ),
    TextToolApi("/cohere/v2/chat/render", "Get the token ids that vLLM makes of a request", _CHAT),
    TextToolApi(f"{CHAT.path}/derender", "Write token ids as a chat's reply", {"generate_response": {}}),
    TextToolApi(f"{COMPLETIONS.path}/derender", "Write token ids as completions", {"generate_responses": []}),
    TextToolApi("/v1/tokenize", "Turn text into token ids, on SGLang", {"prompt": EXAMPLE_TEXT}),
    TextToolApi("/v1/detokenize", "Turn token ids into text, on SGLang", {"tokens": [72, 105]}),
    TextToolApi(
        "/parse_function_call", "Find the tool calls in a text", _TEXT | {"tool_call_parser": "qwen"}
    ),
    TextToolApi("/separate_reasoning", "Find the reasoning in a text", _TEXT | {"reasoning_parser": "qwen3"}),
    # The engines ignore `cache_salt` on these, or take fields and media under names that we do not check.
    UnconfinedApi("/cohere/v2/chat", "Continue a chat, in Cohere's format", _CHAT),
    UnconfinedApi("/v1/decisions", "Answer closed questions about a text", _QUESTIONS | {"input": ""}),
    UnconfinedApi("/v1/systemone", "Answer closed questions about a state", _QUESTIONS | {"state": ""}),
    UnconfinedApi("/invocations", "Run a request in SageMaker's way", CHAT.example),
    UnconfinedApi("/vertex_generate", "Continue prompts, in Vertex AI's format", {"instances": [_TEXT]}),
    OllamaApi("/api/chat", "Continue a chat, in Ollama's format", _CHAT),
    OllamaApi("/api/generate", "Continue a prompt, in Ollama's format", {"prompt": EXAMPLE_TEXT}),
)
