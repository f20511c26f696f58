"""Where SGLang keeps its facts and its load."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec

from kvroute_worker.sidecar.probe import (
    MAX_RANKS,
    EventSource,
    Facts,
    Probe,
    ProbeError,
    RankFacts,
    RankLoad,
    Status,
    UnwellError,
    positive,
    source_from,
)
from kvroute_worker.sidecar.question import Question

_COUNTS = {"sglang:num_running_reqs": "running", "sglang:num_queue_reqs": "waiting"}
_USAGE = "sglang:token_usage"
_QUERIED, _HITS = "sglang:prompt_tokens_total", "sglang:cached_tokens_total"


class _RankLoad(msgspec.Struct):
    dp_rank: int | None = None
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    token_usage: float = 0.0
    total_prefill_steps: int | None = None
    # The first counts the decode steps.
    decode_moments: list[float] | None = None


class _Loads(msgspec.Struct):
    loads: list[_RankLoad]
    process_start_time: float | None = None


class SglangProbe(Probe):
    usual_page_size = 1
    event_flags = '--kv-events-config \'{"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}\''

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        super().__init__(session, url)
        self._recheck = Question(lambda: self._request("/health_generate"))

    async def describe(self) -> Facts:
        info = (
            await self._get_json("/server_info", dict[str, Any])
            or await self._get_json("/get_server_info", dict[str, Any])
            or {}
        )
        events = info["kv_events"] if isinstance(info.get("kv_events"), dict) else {}
        source = _source(info.get("kv_events_config"), events)
        num_ranks = min(positive(events.get("dp_size")) or positive(info.get("dp_size")) or 1, MAX_RANKS)
        tokenizer = info.get("tokenizer_path") or info.get("model_path")
        return Facts(
            ranks={
                rank: RankFacts(
                    page_size=positive(events.get("block_size")) or positive(info.get("page_size")),
                    pool_tokens=positive(info.get("max_total_num_tokens")),
                    prefix_caching=not info.get("disable_radix_cache"),
                    source=source and source.for_rank(rank),
                    is_hybrid=_is_hybrid(info),
                )
                for rank in range(num_ranks)
            },
            max_num_seqs=positive(info.get("max_running_requests")),
            max_num_batched_tokens=positive(info.get("chunked_prefill_size")),
            tokenizer=tokenizer if isinstance(tokenizer, str) else None,
        )

    async def check_health(self) -> None:
        try:
            is_ready = await self._get("/ready", needed=True) is not None
        except UnwellError:
            # One probe that timed out, from anyone, leaves /ready failing until another probe passes.
            with suppress(ProbeError):
                self._recheck.take()
            self._recheck.ask()
            raise
        # /health generates a token, which takes a second, so it is only for releases without /ready.
        if not is_ready:
            await super().check_health()

    async def status(self) -> Status:
        loads, totals = defaultdict[int, RankLoad](RankLoad), defaultdict[str, int](int)
        for sample in await self._get_metrics(*_COUNTS, _USAGE, _QUERIED, _HITS):
            rank = positive(sample.labels.get("dp_rank")) or 0
            if sample.name == _USAGE:
                loads[rank].used_share = sample.value
            elif sample.name in _COUNTS:
                setattr(loads[rank], _COUNTS[sample.name], int(sample.value))
            else:
                totals[sample.name] += int(sample.value)
        reply = await self._get_json("/v1/loads", _Loads) or _Loads([])
        for each in reply.loads:
            loads[each.dp_rank or 0] = RankLoad(
                running=each.num_running_reqs,
                waiting=each.num_waiting_reqs,
                used_share=each.token_usage,
                steps=(each.total_prefill_steps or 0) + int(sum((each.decode_moments or ())[:1])),
            )
        if _QUERIED in totals:
            # They are counted for the whole server, so each rank gets an equal part.
            for load in loads.values():
                load.queried_tokens = totals[_QUERIED] // len(loads)
                load.hit_tokens = totals[_HITS] // len(loads)
        return Status(loads=dict(loads), started_at=reply.process_start_time)

    async def is_running(self, position: int | None, model: str) -> bool:
        """Output from any rank passes this, so one hung rank among several is not noticed."""
        return (await self._request("/health_generate"))[0] < 500

    def request_name(self, base: str, adapter: str) -> str:
        """An adapter's bare name silently gets the base model."""
        return f"{base}:{adapter}"

    async def close(self) -> None:
        await self._recheck.drop()
        await super().close()


def _is_hybrid(info: dict[str, Any]) -> bool:
    match info:
        case {"internal_states": [{"memory_usage": dict(memory)}, *_]}:
            has_window = memory.get("token_capacity_swa") or memory.get("token_capacity_window")
        case _:
            has_window = False
    return bool(has_window or info.get("uses_mamba_radix_cache"))


def _source(config_json: object, events: dict[str, Any]) -> EventSource | None:
    """From the description that newer releases give, or else from the flag's own text."""
    if port := events.get("endpoint_port_base"):
        host, replay_port = events.get("endpoint_host") or "*", events.get("replay_endpoint_port_base")
        host = "*" if host == "::" else host
        return source_from(
            {
                "publisher": "zmq",
                **events,
                "endpoint": f"tcp://{host}:{port}",
                "replay_endpoint": f"tcp://*:{replay_port}",
            }
        )
    try:
        return source_from(msgspec.json.decode(str(config_json), type=dict[str, Any]))
    except msgspec.DecodeError:
        return None
