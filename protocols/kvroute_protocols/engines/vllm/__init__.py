"""What is particular to vLLM."""

from kvroute_protocols.engines.base import Engine


class Vllm(Engine):
    name = "vllm"
    title = "vLLM"
