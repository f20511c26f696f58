"""What is particular to an OpenAI-compatible server."""

from kvroute_protocols.engines.base import Engine


class OpenaiCompatible(Engine):
    name = "openai"
    title = "an OpenAI-compatible server"
