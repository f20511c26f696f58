"""What is particular to vLLM."""

from kvroute_protocols.engines.base import Engine
from kvroute_protocols.engines.vllm.events import VllmEvents
from kvroute_protocols.engines.vllm.probe import VllmProbe


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
    probe = VllmProbe
    events = VllmEvents()
