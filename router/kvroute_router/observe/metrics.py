"""Prometheus metrics of requests. No label ever holds a client's text."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import astuple
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from kvroute_router.observe.explanation import CAUSES, Summary
from kvroute_router.pipeline.request import RequestTrace

# Names come from workers' cards. Those after this many share one label.
MAX_MODEL_LABELS = 128
CLIENT_LEFT_STATUS = 499

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_GAP_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)
_TOKENS = (0, 16, 64, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144)
_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_OVERHEAD_MS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 100, 1000)


class _Collected(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class _Series:
    """One model's series, looked up once."""

    def __init__(self, metrics: "RequestMetrics", model: str) -> None:
        self.placed = metrics.placed.labels(model)
        self.duration = metrics.duration.labels(model)
        self.ttft = metrics.ttft.labels(model)
        self.worker_ttft = metrics.worker_ttft.labels(model)
        self.token_gap = metrics.token_gap.labels(model)
        self.input_length = metrics.input_length.labels(model)
        self.output_length = metrics.output_length.labels(model)
        self.cached_length = metrics.cached_length.labels(model)
        self.predicted_share = metrics.predicted_share.labels(model)
        self.output_tokens = metrics.output_tokens.labels(model)
        self.hit_tokens = metrics.hit_tokens.labels(model)
        self.missed_tokens = [metrics.missed_tokens.labels(model, cause) for cause in CAUSES]
        self.migrations = [metrics.migrations.labels(model, f"{kind}_request") for kind in ("new", "ongoing")]


class RequestMetrics:
    def __init__(self, prefix: str, fleet: Collector) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(fleet)
        ProcessCollector(registry=registry)
        self._series: dict[str, _Series] = {}
        self._answers: dict[tuple[str, str, bool, str], Counter] = {}
        self.disconnected_clients = 0

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ["model", *labels], registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, ["model"], registry=registry, buckets=buckets)

        def overhead(stage: str, text: str) -> Histogram:
            return Histogram(
                f"kvroute_router_overhead_{stage}_ms", text, registry=registry, buckets=_OVERHEAD_MS
            )

        self.requests = counter(f"{prefix}_requests", "Calls answered.", "endpoint", "request_type", "status")
        self.output_tokens = counter(f"{prefix}_output_tokens", "Tokens generated.")
        self.migrations = counter(f"{prefix}_model_migration", "Moves to another worker.", "migration_type")
        self.duration = histogram(f"{prefix}_request_duration_seconds", "Arrival to end.", _SECONDS)
        self.ttft = histogram(f"{prefix}_time_to_first_token_seconds", "Arrival to first token.", _SECONDS)
        self.token_gap = histogram(
            f"{prefix}_inter_token_latency_seconds", "Each reply's mean time per token.", _TOKEN_GAP_SECONDS
        )
        self.input_length = histogram(f"{prefix}_input_sequence_tokens", "Prompt lengths.", _TOKENS)
        self.output_length = histogram(f"{prefix}_output_sequence_tokens", "Reply lengths.", _TOKENS)
        self.cached_length = histogram(
            f"{prefix}_cached_tokens", "Cached tokens, as workers report.", _TOKENS
        )
        self.placed = counter("kvroute_component_router_requests", "Requests placed on a worker.")
        self.predicted_share = histogram(
            "kvroute_component_router_kv_hit_rate", "Share of each prompt predicted to be cached.", _SHARES
        )
        self.worker_ttft = histogram(
            "kvroute_component_router_time_to_first_token_seconds", "Placement to first token.", _SECONDS
        )
        self.hit_tokens = counter("kvroute_router_hit_tokens", "Prompt tokens that were cached.")
        self.missed_tokens = counter("kvroute_router_missed_tokens", "Prompt tokens that were not.", "cause")
        self._hashing = overhead("block_hashing", "Hashing a prompt into block ids.")
        self._scheduling = overhead(
            "scheduling", "Matching, costing and booking, with any wait in the queue."
        )
        self._overhead = overhead("total", "Hashing and scheduling together.")

    def add_model(self, model: str) -> None:
        """Its series start at 0, so that a rate sees the first increase."""
        if model not in self._series and len(self._series) < MAX_MODEL_LABELS:
            self._series[model] = _Series(self, model)

    def count_request(self, model: str, endpoint: str, streamed: bool, status: int) -> None:
        """`model` is a served name, or empty if the call did not get that far."""
        if status == CLIENT_LEFT_STATUS:
            outcome = "cancelled"
            self.disconnected_clients += 1
        else:
            outcome = "success" if status < 400 else "rejected" if status < 500 else "error"
        key = (model if model in self._series or not model else "other", endpoint, streamed, outcome)
        if (series := self._answers.get(key)) is None:
            series = self.requests.labels(key[0], endpoint, "stream" if streamed else "unary", outcome)
            self._answers[key] = series
        series.inc()

    def observe(self, trace: RequestTrace, summary: Summary) -> None:
        placed_at_s, first_token_at_s, ended_at_s = (
            trace.placed_at_s,
            trace.first_token_at_s,
            trace.ended_at_s,
        )
        if placed_at_s is None or ended_at_s is None:
            return
        series = self._series.get(trace.model) or self._other()
        series.placed.inc()
        series.input_length.observe(summary.prompt_tokens)
        series.predicted_share.observe(trace.predicted_cached_tokens / max(1, summary.prompt_tokens))
        series.duration.observe((summary.duration_ms or 0.0) / 1000)
        for _, _, output_tokens in trace.migrations:
            series.migrations[output_tokens > 0].inc()
        if trace.hashing_s is not None and trace.scheduling_s is not None:
            self._hashing.observe(1000 * trace.hashing_s)
            self._scheduling.observe(1000 * trace.scheduling_s)
            self._overhead.observe(1000 * (trace.hashing_s + trace.scheduling_s))
        if first_token_at_s is not None:
            series.ttft.observe((summary.ttft_ms or 0.0) / 1000)
            series.worker_ttft.observe(first_token_at_s - placed_at_s)
            if trace.output_tokens > 1:
                series.token_gap.observe((ended_at_s - first_token_at_s) / (trace.output_tokens - 1))
        if summary.misses is None:
            return
        series.output_length.observe(trace.output_tokens)
        series.output_tokens.inc(trace.output_tokens)
        if trace.cached_tokens is not None:
            series.cached_length.observe(trace.cached_tokens)
        missed = astuple(summary.misses)
        series.hit_tokens.inc(summary.prompt_tokens - sum(missed))
        for counter, tokens in zip(series.missed_tokens, missed, strict=True):
            if tokens:
                counter.inc(tokens)

    async def render(self) -> bytes:
        """The numbers are read on the loop, which owns them, and written out off it."""
        families = list(self._registry.collect())
        for family in families:
            family.samples = [sample for sample in family.samples if sample.name != f"{family.name}_created"]
        return await asyncio.to_thread(generate_latest, _Collected(families))

    def _other(self) -> _Series:
        if "other" not in self._series:
            self._series["other"] = _Series(self, "other")
        return self._series["other"]
