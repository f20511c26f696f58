"""Any OpenAI-compatible server. Of llama.cpp's a little more is known."""

import msgspec

from kvroute_worker.sidecar.probe import Facts, ListedModel, Probe, RankFacts, Status, UnwellError, positive


class _Slot(msgspec.Struct):
    n_ctx: int | None = None


class _LlamaProperties(msgspec.Struct):
    default_generation_settings: _Slot
    total_slots: int | None = None
    endpoint_slots: bool = False


class OpenAiProbe(Probe):
    usual_page_size = 16
    event_flags = ""
    _has_slots = False

    async def describe(self) -> Facts:
        llama = await self._get_json("/props", _LlamaProperties) or _LlamaProperties(_Slot())
        self._has_slots = llama.endpoint_slots
        return Facts(
            ranks={0: RankFacts(page_size=self.usual_page_size)},
            max_num_seqs=positive(llama.total_slots),
            context_length=positive(llama.default_generation_settings.n_ctx),
        )

    async def check_health(self) -> None:
        # Many have no such route, or keep it behind another key.
        if (status := (await self._request("/health"))[0]) >= 500:
            raise UnwellError(f"/health answered {status}")

    async def status(self) -> Status:
        """Polling /slots would keep a llama.cpp server from sleeping."""
        return Status()

    async def is_running(self, position: int | None, model: str) -> bool:
        # llama.cpp answers /slots between two steps. Another server's silence may be only a long queue.
        return (await self._request("/slots" if self._has_slots else "/v1/models"))[0] < 500

    def cache_name(self, model: ListedModel) -> str:
        """Such a server may list models that have nothing in common."""
        return model.id
