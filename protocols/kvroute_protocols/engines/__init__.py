"""The kinds of outside engine, each in a folder of its own. Nothing here does I/O."""

from kvroute_protocols.engines.base import Engine
from kvroute_protocols.engines.openai import OpenaiCompatible
from kvroute_protocols.engines.sglang import Sglang
from kvroute_protocols.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Vllm(), Sglang(), OpenaiCompatible())}
