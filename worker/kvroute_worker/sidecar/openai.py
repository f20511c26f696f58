"""Any OpenAI-compatible server. Of llama.cpp's a little more is known."""

from typing import Any

import msgspec

from kvroute_worker.sidecar.probe import (
    Facts,
    Health,
    ListedModel,
    Probe,
    RankFacts,
    ServerOptions,
    Status,
    UnwellError,
    positive,
    text_of,
)


class _Slot(msgspec.Struct):
    n_ctx: int | None = None
    params: dict[str, Any] = {}


class _LlamaProperties(msgspec.Struct):
    default_generation_settings: _Slot
    total_slots: int | None = None
    endpoint_slots: bool = False
    model_path: str = ""
    build_info: str = ""


class OpenAiProbe(Probe):
    usual_page_size = 16
    event_flags = ""
    _llama = _LlamaProperties(_Slot())

    async def describe(self) -> Facts:
        self._start_afresh()
        self._llama = llama = await self._get_json("/props", _LlamaProperties) or _LlamaProperties(_Slot())
        return Facts(
            ranks={0: RankFacts(page_size=self.usual_page_size)},
            max_num_seqs=positive(llama.total_slots),
            context_length=positive(llama.default_generation_settings.n_ctx),
            version=text_of(llama.build_info),
        )

    async def options(self, facts: Facts) -> ServerOptions:
        params = self._llama.default_generation_settings.params
        renamed = {
            "repetition_penalty": params.get("repeat_penalty"),
            "max_new_tokens": params.get("n_predict"),
        }
        return ServerOptions(
            weights_path=text_of(self._llama.model_path),
            sampling_overrides=params | renamed,
            unsalted_paths=await self._find_unsalted_paths(),
        )

    async def check_health(self) -> Health:
        # Many have no such route, or keep it behind another key.
        if (status := (await self._request("/health"))[0]) >= 500:
            raise UnwellError(f"/health answered {status}")
        return Health()

    async def status(self) -> Status:
        """Polling /slots would keep a llama.cpp server from sleeping."""
        return Status()

    async def is_running(self, position: int | None, model: str) -> bool:
        # llama.cpp answers /slots between two steps. Another server's silence may be only a long queue.
        return (await self._request("/slots" if self._llama.endpoint_slots else "/v1/models"))[0] < 500

    def cache_name(self, model: ListedModel) -> str:
        """Such a server may list models that have nothing in common."""
        return model.id
