"""What is particular to SGLang."""

from kvroute_protocols.engines.base import Engine


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
