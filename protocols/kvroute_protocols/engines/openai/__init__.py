"""What is particular to an OpenAI-compatible server."""

from kvroute_protocols.engines.base import Engine
from kvroute_protocols.engines.openai.probe import OpenaiProbe


class OpenaiCompatible(Engine):
    name = "openai"
    title = "an OpenAI-compatible server"
    probe = OpenaiProbe
