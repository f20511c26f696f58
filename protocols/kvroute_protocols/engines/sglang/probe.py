"""Reads what SGLang says of its cache, its options, its health and its load."""

from collections import defaultdict
from typing import Any

import msgspec

from kvroute_protocols.cards import Role
from kvroute_protocols.engines.facts import (
    EventSource,
    Facts,
    Health,
    ListedModel,
    RankFacts,
    RankLoad,
    ServerOptions,
    Status,
)
from kvroute_protocols.engines.parsing import (
    dig,
    is_at_least,
    parse_json,
    positive,
    source_from,
    text_of,
    weights_version,
)
from kvroute_protocols.engines.probe import MAX_RANKS, Http, Probe, UnwellError

_COUNTS = {"sglang:num_running_reqs": "running", "sglang:num_queue_reqs": "waiting"}
_USAGE = "sglang:token_usage"
_QUERIED, _HITS = "sglang:prompt_tokens_total", "sglang:cached_tokens_total"
# What SGLang takes from a model's generation_config.json, on every API but completions.
_MODEL_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# The routes of an embedding server, none of which takes a salt.
_POOLING_PATHS = ("/v1/embeddings", "/v2/embed", "/classify", "/v1/classify", "/v1/score", "/v1/rerank")
# The oldest release that was seen to honour `cache_salt` on all four APIs.
_SALTED_RELEASE = (1, 0, 1)
_ROLES: dict[str, Role] = {"null": "agg", "prefill": "prefill", "decode": "decode"}


class _RankLoad(msgspec.Struct):
    """The load of one data-parallel rank."""

    dp_rank: int | None = None
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    token_usage: float = 0.0
    total_prefill_steps: int | None = None
    # The first counts the decode steps.
    decode_moments: list[float] | None = None


class _Loads(msgspec.Struct):
    """The reply of `/v1/loads`."""

    loads: list[_RankLoad]
    process_start_time: float | None = None


class SglangProbe(Probe):
    """Reads /server_info for what is fixed, and /v1/loads or else /metrics for the load."""

    usual_page_size = 1
    cached_tokens_remedy = "Start SGLang with --enable-cache-report."

    def __init__(self, http: Http) -> None:
        super().__init__(http)
        self._info: dict[str, Any] = {}

    async def describe(self) -> Facts:
        """Return the server's ranks, limits, tokenizer and role, as /server_info gives them."""
        info = (
            await self._get_json("/server_info", dict[str, Any])
            or await self._get_json("/get_server_info", dict[str, Any])
            or {}
        )
        self._info = info or self._info
        events = info["kv_events"] if isinstance(info.get("kv_events"), dict) else {}
        source = _source(info.get("kv_events_config"), events)
        num_ranks = min(positive(events.get("dp_size")) or positive(info.get("dp_size")) or 1, MAX_RANKS)
        tokenizer = info.get("tokenizer_path") or info.get("model_path")
        role = _ROLES.get(text_of(info.get("disaggregation_mode")))
        is_apart = role in ("prefill", "decode")
        # The back end over TCP has this name only until its server has started.
        backend = text_of(info.get("disaggregation_transfer_backend")).removesuffix("_tcp") or "unstated"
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
            max_num_seqs=positive(dig(_first_state(info), "effective_max_running_requests_per_dp"))
            or positive((positive(info.get("max_running_requests")) or 0) // num_ranks),
            max_num_batched_tokens=positive(info.get("chunked_prefill_size")),
            tokenizer=tokenizer if isinstance(tokenizer, str) else None,
            version=text_of(info.get("version")),
            role=role,
            cannot_prefill=role == "decode",
            cannot_decode=role == "prefill",
            kv_layout=backend if is_apart else "",
            bootstrap_port=min(positive(info.get("disaggregation_bootstrap_port")) or 8998, 2**16 - 1)
            * is_apart,
        )

    async def options(self, facts: Facts) -> ServerOptions:
        """Return the server's weights, its sampling defaults, and the routes that may ignore a salt."""
        # An update of the weights shows only in /model_info.
        info = self._info | await self._poll_object("/model_info")
        is_salted = is_at_least(facts.version, _SALTED_RELEASE)
        unsalted = await self._find_unsalted_paths(is_known_release=is_salted)
        if info.get("is_generation") is False:
            unsalted = () if info.get("disable_radix_cache") else _POOLING_PATHS
        is_deterministic = info.get("enable_deterministic_inference")
        return ServerOptions(
            weights_path=text_of(info.get("model_path")),
            weights_version=weights_version(info.get("revision"), info.get("weight_version")),
            sampling_from_model=_MODEL_SAMPLING if info.get("sampling_defaults") != "openai" else (),
            ignores_seeds=bool(info.get("speculative_algorithm")) and not is_deterministic,
            unsalted_paths=unsalted,
        )

    async def check_health(self) -> Health:
        """Return whether the server is well, paused or failing."""
        try:
            # /health generates a token, which takes a second, so it is only for releases without /ready.
            if await self._require("/ready") is None:
                await self._require("/health")
        except UnwellError as error:
            # /ping is /ready without its test for a pause.
            if await self._get("/ping") is not None:
                return Health(is_paused=True)
            # One probe that timed out, from anyone, leaves /ready failing until another probe passes.
            return Health(str(error), needs_probe=True)
        return Health()

    async def status(self) -> Status:
        """Return each rank's load, from /v1/loads where it is given and otherwise from the metrics."""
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
        # The start time is that of whichever HTTP process answered, so it counts only if there is one.
        has_one_process = bool(self._info) and (positive(self._info.get("tokenizer_worker_num")) or 1) == 1
        return Status(loads=dict(loads), started_at=reply.process_start_time if has_one_process else None)

    async def is_running(self, position: int | None, model: str) -> bool:
        # Output from any rank passes this, so one hung rank among several is not noticed.
        return await self._succeeds("/health_generate")

    def cache_name(self, model: ListedModel) -> str:
        return ""

    def request_name(self, base: str, adapter: str) -> str:
        # An adapter's bare name would silently get the base model.
        return f"{base}:{adapter}"


def _first_state(info: dict[str, Any]) -> object:
    """Return what the first rank's scheduler says of itself, or None."""
    states = info.get("internal_states")
    return states[0] if isinstance(states, list) and states else None


def _is_hybrid(info: dict[str, Any]) -> bool:
    memory = dig(_first_state(info), "memory_usage")
    has_window = dig(memory, "token_capacity_swa") or dig(memory, "token_capacity_window")
    return bool(has_window or info.get("uses_mamba_radix_cache"))


def _source(config_json: object, events: dict[str, Any]) -> EventSource | None:
    """Return the first rank's endpoints from the flag's own text, or else from the engine's summary of it."""
    # The summary leaves out the replay endpoint's host.
    if config := parse_json(str(config_json), dict[str, Any]):
        return source_from(config)
    if not (port := events.get("endpoint_port_base")):
        return None
    host, replay_port = events.get("endpoint_host") or "*", events.get("replay_endpoint_port_base")
    endpoints = {
        "endpoint": f"tcp://{'*' if host == '::' else host}:{port}",
        "replay_endpoint": f"tcp://*:{replay_port}",
    }
    return source_from({"publisher": "zmq", **events, **endpoints})
