"""Where vLLM keeps its facts and its load."""

from collections import defaultdict
from typing import Any

from kvroute_worker.sidecar.probe import (
    MAX_RANKS,
    Facts,
    Probe,
    RankFacts,
    RankLoad,
    Sample,
    Status,
    positive,
    source_from,
)

_COUNTS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:prefix_cache_queries_total": "queried_tokens",
    "vllm:prefix_cache_hits_total": "hit_tokens",
    "vllm:iteration_tokens_total_count": "steps",
}
# The second is its name in older releases.
_USAGE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
_STARTED = "process_start_time_seconds"


class VllmProbe(Probe):
    usual_page_size = 16
    _has_counts = False
    event_flags = (
        "--enable-prefix-caching --kv-events-config "
        '\'{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557",'
        '"replay_endpoint":"tcp://*:5657"}\''
    )

    async def describe(self) -> Facts:
        configs = {_rank(each): each.labels for each in await self._get_metrics("vllm:cache_config_info")}
        sources = await self._get_json("/kv_event_sources", dict[int, dict[str, Any]]) or {}
        numbers = sorted(configs or sources or [0])[:MAX_RANKS]
        ranks = {}
        for rank in numbers:
            config = configs.get(rank, {})
            # With decode context parallelism, a block in the events spans several of `block_size`.
            page_size = positive(config.get("effective_attention_block_size")) or positive(
                config.get("block_size")
            )
            ranks[rank] = RankFacts(
                page_size=page_size,
                pool_tokens=_pool_tokens(config, page_size or 0, len(numbers)),
                prefix_caching=config.get("enable_prefix_caching") != "False",
                source=source_from(sources.get(rank, {})),
            )
        return Facts(ranks=ranks)

    async def status(self) -> Status:
        status, loads = Status(), defaultdict[int, RankLoad](RankLoad)
        for sample in await self._get_metrics(*_COUNTS, *_USAGE, _STARTED):
            if sample.name == _STARTED:
                status.started_at = sample.value
            elif sample.name in _USAGE:
                loads[_rank(sample)].used_share = sample.value
            else:
                setattr(loads[_rank(sample)], _COUNTS[sample.name], int(sample.value))
        status.loads, self._has_counts = dict(loads), bool(loads)
        return status

    async def is_running(self, position: int | None, model: str) -> bool:
        status = (await self._request("/health_generate"))[0]
        if status == 200 or not self._has_counts:
            return status < 500
        # Older releases lack that route, and one rank fails it for all. This request waits its turn, so
        # without the counts a long queue would pass for a hang.
        headers = {} if position is None else {"x-data-parallel-rank": str(position)}
        request = {"model": model, "prompt": [0], "max_tokens": 1}
        return (await self._request("/v1/completions", request, headers=headers))[0] < 500


def _pool_tokens(config: dict[str, str], page_size: int, num_ranks: int) -> int | None:
    # The count of blocks is that of all ranks, and a hybrid model's groups of layers share them.
    by_blocks = page_size * ((positive(config.get("num_gpu_blocks")) or 0) // num_ranks)
    # vLLM keeps one block back.
    return positive((positive(config.get("kv_cache_size_tokens")) or by_blocks) - page_size)


def _rank(sample: Sample) -> int:
    return positive(sample.labels.get("engine")) or 0
