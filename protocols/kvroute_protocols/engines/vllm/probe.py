"""Reads what vLLM says of its cache, its options, its health and its load."""

import math
from collections import defaultdict
from typing import Any

from kvroute_protocols.cards import USUAL_KV_LEASE_S, EngineWarning
from kvroute_protocols.engines.facts import (
    Facts,
    Health,
    ListedModel,
    RankFacts,
    RankLoad,
    ServerOptions,
    Status,
)
from kvroute_protocols.engines.parsing import (
    Sample,
    dig,
    is_at_least,
    positive,
    source_from,
    text_of,
    weights_version,
)
from kvroute_protocols.engines.probe import MAX_RANKS, Probe

_COUNTS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:prefix_cache_queries_total": "queried_tokens",
    "vllm:prefix_cache_hits_total": "hit_tokens",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:iteration_tokens_total_count": "steps",
}
# The second is its name in older releases.
_USAGE = ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc")
_STARTED = "process_start_time_seconds"
_DRAFTS = "vllm:spec_decode_num_drafts_total"
# The methods of speculative decoding that need the hidden state before a hit's end.
_EAGLE_METHODS = ("eagle", "eagle3", "mtp", "dflash", "dspark")
_CACHE_CONFIG, _TRANSFERS = "vllm:cache_config_info", "vllm:nixl_bytes_transferred_sum"
_SLEEP_STATE = "vllm:engine_sleep_state"
# What vLLM takes from a model's generation_config.json.
_MODEL_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# The oldest release that was seen to honour `cache_salt` on all four APIs.
_SALTED_RELEASE = (0, 32, 0)
_LONGEST_LEASE_S = 3600
_ABORTS_ON_STOP = EngineWarning(
    "Its shutdown timeout is 0, so it aborts its open requests when it is told to stop.",
    "Start vLLM with a --shutdown-timeout that covers your longest reply.",
)


class VllmProbe(Probe):
    """Reads /metrics for most things. The routes of vLLM's development mode add to that where they exist."""

    cached_tokens_remedy = "Start vLLM with --enable-prompt-tokens-details."
    _has_counts = _gauge_says_asleep = _speculates = False

    def forget(self) -> None:
        super().forget()
        self._config: dict[str, Any] = {}

    async def describe(self) -> Facts:
        """Return each rank's pool and source of events, with the server's release and connector."""
        samples = await self._get_metrics(_CACHE_CONFIG, _TRANSFERS)
        configs = {_rank(each): each.labels for each in samples if each.name == _CACHE_CONFIG}
        sources = await self._get_json("/kv_event_sources", dict[int, dict[str, Any]]) or {}
        numbers = sorted(configs or sources or [0])[:MAX_RANKS]
        ranks = {}
        for rank in numbers:
            config = configs.get(rank, {})
            # With decode context parallelism, a block in the events spans several of `block_size`.
            page_size = positive(config.get("effective_attention_block_size")) or positive(
                config.get("block_size")
            )
            # The count is that of all ranks. vLLM keeps one block of each back.
            num_blocks = (positive(config.get("num_gpu_blocks")) or 0) // len(numbers)
            pool_tokens = positive(config.get("kv_cache_size_tokens")) or num_blocks * (page_size or 0)
            ranks[rank] = RankFacts(
                page_size=page_size,
                pool_tokens=positive(pool_tokens - (page_size or 0)),
                prefix_caching=config.get("enable_prefix_caching") != "False",
                source=source_from(sources.get(rank, {})),
                is_hybrid=_has_several_groups(config, page_size or 1, num_blocks),
                shared_pages=positive(num_blocks - 1),
            )
        version = dig(await self._get_json("/version", dict[str, Any]), "version")
        # Only its metrics show a connector. Engines that do not are paired with each other, on trust.
        has_nixl = any(each.name == _TRANSFERS for each in samples)
        return Facts(ranks=ranks, version=text_of(version), kv_layout="nixl" if has_nixl else "unstated")

    async def options(self, facts: Facts) -> ServerOptions:
        """Return the options that the server shows, and cautious values for those that it does not."""
        # /server_info and /weight_info exist only with VLLM_SERVER_DEV_MODE=1.
        if not self._config:
            self._config = await self._poll_object("/server_info?config_format=json")
        config = dig(self._config, "vllm_config")
        model = dig(config, "model_config")
        overrides = dig(model, "override_generation_config")
        speculation = dig(config, "speculative_config")
        drops = dig(speculation, "method") in _EAGLE_METHODS and not dig(
            speculation, "disable_eagle_block_drop"
        )
        is_salted = is_at_least(facts.version, _SALTED_RELEASE)
        lease_s = dig(config, "kv_transfer_config", "kv_connector_extra_config", "kv_lease_duration")
        return ServerOptions(
            kv_lease_s=min(positive(lease_s) or USUAL_KV_LEASE_S, _LONGEST_LEASE_S),
            weights_version=weights_version(
                dig(model, "revision"), await self._poll_field("/weight_info", "weight_version")
            ),
            sampling_from_model=_MODEL_SAMPLING if dig(model, "generation_config") != "vllm" else (),
            sampling_overrides=overrides if isinstance(overrides, dict) else {},
            drops_last_page=None if self._speculates and config is None else drops,
            unsalted_paths=await self._find_unsalted_paths(is_known_release=is_salted),
            warnings=(_ABORTS_ON_STOP,) if dig(config, "shutdown_timeout") == 0 else (),
        )

    async def check_health(self) -> Health:
        await self._require("/health")
        # /health stays at 200 meanwhile. The gauge misses a pause, and a /resume that ends a sleep.
        is_asleep = await self._poll_field("/is_sleeping", "is_sleeping")
        if is_asleep is None:
            is_asleep = self._gauge_says_asleep
        return Health(is_paused=bool(is_asleep or await self._poll_field("/is_paused", "is_paused")))

    async def status(self) -> Status:
        """Return each rank's load from the metrics, and note whether it is asleep or speculates."""
        status, loads = Status(), defaultdict[int, RankLoad](RankLoad)
        is_asleep = speculates = False
        for sample in await self._get_metrics(*_COUNTS, *_USAGE, _STARTED, _SLEEP_STATE, _DRAFTS):
            if sample.name == _DRAFTS:
                speculates = True
            elif sample.name == _SLEEP_STATE:
                is_asleep |= sample.labels.get("sleep_state") == "awake" and not sample.value
            elif sample.name == _STARTED:
                status.started_at = sample.value
            elif sample.name in _USAGE:
                loads[_rank(sample)].used_share = sample.value
            else:
                setattr(loads[_rank(sample)], _COUNTS[sample.name], int(sample.value))
        status.loads, self._has_counts, self._gauge_says_asleep = dict(loads), bool(loads), is_asleep
        self._speculates = speculates if loads else self._speculates
        return status

    async def is_running(self, position: int | None, model: str) -> bool:
        """Return whether the engine, or its rank at this position, can generate a token."""
        status = (await self._http.request("/health_generate"))[0]
        if status == 200 or not self._has_counts:
            return status < 500
        # Older releases lack that route, and one rank fails it for all. This request waits its turn, so
        # without the counts a long queue would pass for a hang.
        headers = {} if position is None else {"x-data-parallel-rank": str(position)}
        request = {"model": model, "prompt": [0], "max_tokens": 1}
        return await self._succeeds("/v1/completions", request, headers)

    def cache_name(self, model: ListedModel) -> str:
        return ""

    async def _poll_field(self, path: str, name: str) -> Any:
        return (await self._poll_object(path)).get(name)


def _has_several_groups(config: dict[str, str], page_size: int, num_blocks: int) -> bool:
    """Whether a request of the greatest length takes more blocks than one group of layers would need."""
    try:
        requests, tokens = float(config["kv_cache_max_concurrency"]), int(config["kv_cache_size_tokens"])
        return round(num_blocks / requests) > math.ceil(round(tokens / requests) / page_size)
    except (KeyError, ValueError, ArithmeticError):
        return False


def _rank(sample: Sample) -> int:
    return positive(sample.labels.get("engine")) or 0
