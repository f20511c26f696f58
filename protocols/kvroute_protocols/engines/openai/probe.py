"""Reads what llama.cpp's server says of itself. Any other OpenAI-compatible server says nothing."""

from typing import Any

import msgspec
from msgspec.structs import replace

from kvroute_protocols.engines.facts import Facts, ServerOptions
from kvroute_protocols.engines.parsing import positive, text_of
from kvroute_protocols.engines.probe import Probe


class _Slot(msgspec.Struct):
    """The context length and sampling defaults of one of llama.cpp's slots."""

    n_ctx: int | None = None
    params: dict[str, Any] = {}


class _LlamaProperties(msgspec.Struct):
    """The reply of llama.cpp's `/props`."""

    default_generation_settings: _Slot
    total_slots: int | None = None
    endpoint_slots: bool = False
    model_path: str = ""
    build_info: str = ""


class OpenaiProbe(Probe):
    """Reads no load, since polling /slots would keep a llama.cpp server from sleeping."""

    _llama = _LlamaProperties(_Slot())

    async def describe(self) -> Facts:
        self._llama = llama = await self._get_json("/props", _LlamaProperties) or _LlamaProperties(_Slot())
        return replace(
            await super().describe(),
            max_num_seqs=positive(llama.total_slots),
            context_length=positive(llama.default_generation_settings.n_ctx),
            version=text_of(llama.build_info),
        )

    async def options(self, facts: Facts) -> ServerOptions:
        """Return the server's options, with llama.cpp's weights and sampling defaults if it has them."""
        params = self._llama.default_generation_settings.params
        renamed = {
            "repetition_penalty": params.get("repeat_penalty"),
            "max_new_tokens": params.get("n_predict"),
        }
        options = await super().options(facts)
        return replace(
            options, weights_path=text_of(self._llama.model_path), sampling_overrides=params | renamed
        )

    async def is_running(self, position: int | None, model: str) -> bool:
        # llama.cpp answers /slots between two steps. Another server's silence may be only a long queue.
        return await self._succeeds("/slots" if self._llama.endpoint_slots else "/v1/models")
