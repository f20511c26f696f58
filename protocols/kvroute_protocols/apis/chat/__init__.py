"""OpenAI's chat completions."""

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.chat.writer import ChatWriter
from kvroute_protocols.apis.choices import ChoicesApi
from kvroute_protocols.apis.conversion import Converter
from kvroute_protocols.apis.schema import ChatRequest


class ChatApi(ChoicesApi):
    """Continues a conversation, and is what every other API with conversations is converted to."""

    schema = ChatRequest
    converter = Converter
    writer = ChatWriter
    reasoning_keys = ((0, "reasoning"), (0, "reasoning_content"))

    def fill_defaults(self, body: Body, defaults: Json) -> None:
        for name, value in defaults.items():
            if not any(map(body.is_set, self.limit_fields if name in self.limit_fields else (name,))):
                body.set(name, value)


EXAMPLE_MESSAGES = [{"role": "user", "content": "Say hello in five words."}]
CHAT = ChatApi("/v1/chat/completions", "Continue a chat", {"messages": EXAMPLE_MESSAGES, "max_tokens": 16})
