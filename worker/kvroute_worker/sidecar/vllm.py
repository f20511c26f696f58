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
}
# The second is its name in older releases.
_USAGE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
_STARTED = "process_start_time_seconds"


class VllmProbe(Probe):
    usual_page_size = 16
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
            page_size, pages = positive(config.get("block_size")), positive(config.get("num_gpu_blocks"))
            ranks[rank] = RankFacts(
                page_size=page_size,
                # Each rank reports the sum of all ranks' pools, and keeps one block of its own back.
                pool_tokens=page_size * (pages // len(numbers) - 1) if page_size and pages else None,
                prefix_caching=config.get("enable_prefix_caching") != "False",
                source=source_from(sources.get(rank, {})),
            )
        return Facts(ranks=ranks)

    async def status(self) -> Status:
        await self._get("/health", needed=True)
        status, loads = Status(), defaultdict[int, RankLoad](RankLoad)
        for sample in await self._get_metrics(*_COUNTS, *_USAGE, _STARTED):
            if sample.name == _STARTED:
                status.started_at = sample.value
            elif sample.name in _USAGE:
                loads[_rank(sample)].used_share = sample.value
            else:
                setattr(loads[_rank(sample)], _COUNTS[sample.name], int(sample.value))
        status.loads = dict(loads)
        return status


def _rank(sample: Sample) -> int:
    return positive(sample.labels.get("engine")) or 0
