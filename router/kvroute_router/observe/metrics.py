"""Prometheus metrics of requests. No label ever holds a client's text."""

from typing import get_args

from msgspec.structs import astuple
from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from kvroute_router.observe.calls import Call
from kvroute_router.observe.explanation import CAUSES, Summary
from kvroute_router.observe.instruments import Counter, Histogram
from kvroute_router.pipeline.request.trace import RequestTrace, Way

# Names come from workers' cards. Those after this many share one label.
MAX_MODEL_LABELS = 128
_OTHER_MODELS = "other"
# Names come from the key file. Tenants that are first seen after this many share one label.
MAX_TENANT_LABELS = 256
_OTHER_TENANTS = "other"
_MIGRATION_TYPES = ("new_request", "ongoing_request")

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAP_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)
_TOKENS = (0, 16, 64, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144)
_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_OVERHEAD_MS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 100, 1000)


class RequestMetrics:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._process = ProcessCollector(registry=None)
        self._models: set[str] = set()
        self._tenants: set[str] = set()
        self._counters: list[Counter] = []
        self._histograms: list[Histogram] = []
        self._disconnected_clients = 0

        def counter(name: str, text: str, *labels: str) -> Counter:
            self._counters.append(Counter(name, text, ("model", *labels)))
            return self._counters[-1]

        def histogram(name: str, text: str, bounds: tuple[float, ...]) -> Histogram:
            self._histograms.append(Histogram(name, text, ("model",), bounds))
            return self._histograms[-1]

        self._calls = counter(f"{prefix}_requests", "Calls answered.", "endpoint", "request_type", "status")
        self._output_tokens = counter(f"{prefix}_output_tokens", "Tokens generated.")
        self._migrations = counter(f"{prefix}_model_migration", "Moves to another worker.", "migration_type")
        self._duration = histogram(f"{prefix}_request_duration_seconds", "Arrival to end.", _SECONDS)
        self._ttft = histogram(f"{prefix}_time_to_first_token_seconds", "Arrival to first token.", _SECONDS)
        self._gap = histogram(f"{prefix}_inter_token_latency_seconds", "Each reply's mean.", _GAP_SECONDS)
        self._input = histogram(f"{prefix}_input_sequence_tokens", "Prompt lengths.", _TOKENS)
        self._output = histogram(f"{prefix}_output_sequence_tokens", "Reply lengths.", _TOKENS)
        self._cached = histogram(f"{prefix}_cached_tokens", "Cached tokens, as workers report.", _TOKENS)
        component, own = "kvroute_component_router", "kvroute_router"
        self._placed = counter(f"{component}_requests", "Requests placed on a worker.")
        self._predicted = histogram(f"{component}_kv_hit_rate", "Share predicted to be cached.", _SHARES)
        self._prefill = histogram(f"{component}_time_to_first_token_seconds", "From placement.", _SECONDS)
        self._hits = counter(f"{own}_hit_tokens", "Prompt tokens that were cached.")
        self._misses = counter(f"{own}_missed_tokens", "Prompt tokens that were not cached.", "cause")
        self._tenant_calls = counter(f"{own}_tenant_requests", "Calls answered.", "tenant", "status")
        self._tenant_tokens = counter(f"{own}_tenant_tokens", "Prompt, cached and output.", "tenant", "kind")
        self._unserved = counter(f"{own}_unserved_requests", "Calls refused or failed.", "code", "reason")
        self._moved = counter(f"{own}_moved_requests", "Requests that another worker finished.")
        self._continued = counter(f"{own}_continued_streams", "Begun replies that went on elsewhere.", "way")
        self._unmovable = counter(f"{own}_unmovable_streams", "Begun replies that could not.", "reason")
        self._waits = counter(f"{own}_waits", "Requests that waited in the router.", "reason", "outcome")
        self._waited = counter(f"{own}_waited_seconds", "The time that they waited.", "reason")
        self._hashing = histogram(f"{own}_overhead_block_hashing_ms", "Hashing a prompt.", _OVERHEAD_MS)
        self._scheduling = histogram(f"{own}_overhead_scheduling_ms", "Queueing and placing.", _OVERHEAD_MS)
        self._overhead = histogram(f"{own}_overhead_total_ms", "Hashing and scheduling.", _OVERHEAD_MS)

    def add_model(self, model: str) -> None:
        """Its series start at 0, so that a rate sees the first increase."""
        if model in self._models:
            return
        model = model if len(self._models) < MAX_MODEL_LABELS else _OTHER_MODELS
        if model not in self._models:
            self._models.add(model)
            for histogram in self._histograms:
                histogram.start((model,))
            for counter in (self._output_tokens, self._placed, self._hits, self._moved):
                counter.values[model,] = 0
            self._misses.values.update({(model, cause): 0 for cause in CAUSES})
            self._continued.values.update({(model, way): 0 for way in get_args(Way)})
            self._unmovable.values[model, "not_repeatable"] = 0
            self._migrations.values.update({(model, kind): 0 for kind in _MIGRATION_TYPES})

    def count(self, call: Call) -> None:
        endpoint, outcome = call.path.removeprefix("/v1").strip("/").replace("/", "_"), call.outcome
        self._disconnected_clients += outcome == "cancelled"
        model = call.model if call.model in self._models or not call.model else _OTHER_MODELS
        self._calls.values[model, endpoint, "stream" if call.streamed else "unary", outcome] += 1
        if reason := call.reason:
            self._unserved.values[model, str(call.status), reason] += 1
        if call.tenant:
            self._tenant_calls.values[model, self._tenant_label(call.tenant), outcome] += 1

    def observe(self, trace: RequestTrace, summary: Summary) -> None:
        placed_at_s, first_token_at_s, ended_at_s = (
            trace.placed_at_s,
            trace.first_token_at_s,
            trace.ended_at_s,
        )
        model = trace.model if trace.model in self._models else _OTHER_MODELS
        if summary.waited_for is not None and ended_at_s is not None:
            outcome = "placed" if placed_at_s is not None else trace.error_code or "cancelled"
            self._waits.values[model, summary.waited_for, outcome] += 1
            self._waited.values[model, summary.waited_for] += (
                placed_at_s or ended_at_s
            ) - trace.received_at_s
        if placed_at_s is None or ended_at_s is None:
            return
        key = (model,)
        self._placed.values[key] += 1
        self._input.observe(key, summary.prompt_tokens)
        self._predicted.observe(key, trace.predicted_cached_tokens / max(1, summary.prompt_tokens))
        self._duration.observe(key, (summary.duration_ms or 0.0) / 1000)
        for _, _, output_tokens in trace.migrations:
            self._migrations.values[model, _MIGRATION_TYPES[output_tokens > 0]] += 1
        self._moved.values[key] += summary.has_moved
        for way in trace.continuations:
            self._continued.values[model, way] += 1
        if trace.unmovable is not None:
            self._unmovable.values[model, trace.unmovable] += 1
        if trace.hashing_s is not None and trace.scheduling_s is not None:
            self._hashing.observe(key, 1000 * trace.hashing_s)
            self._scheduling.observe(key, 1000 * trace.scheduling_s)
            self._overhead.observe(key, 1000 * (trace.hashing_s + trace.scheduling_s))
        if first_token_at_s is not None:
            self._ttft.observe(key, (summary.ttft_ms or 0.0) / 1000)
            self._prefill.observe(key, first_token_at_s - placed_at_s)
            if trace.output_tokens > 1:
                self._gap.observe(key, (ended_at_s - first_token_at_s) / (trace.output_tokens - 1))
        if summary.misses is None:
            return
        self._output.observe(key, trace.output_tokens)
        self._output_tokens.values[key] += trace.output_tokens
        if trace.cached_tokens is not None:
            self._cached.observe(key, trace.cached_tokens)
        missed = astuple(summary.misses)
        self._hits.values[key] += summary.prompt_tokens - sum(missed)
        for cause, tokens in zip(CAUSES, missed, strict=True):
            self._misses.values[model, cause] += tokens
        if summary.tenant:
            tenant, counts = self._tenant_label(summary.tenant), self._tenant_tokens.values
            # An outside engine's own count, where the router's is only an estimate.
            counts[model, tenant, "prompt"] += trace.prompt_tokens or summary.prompt_tokens
            counts[model, tenant, "cached"] += trace.cached_tokens or 0
            counts[model, tenant, "output"] += trace.output_tokens

    def collect(self) -> list[Metric]:
        left = f"{self._prefix}_disconnected_clients", "Clients that have left early."
        families = [GaugeMetricFamily(*left, self._disconnected_clients), *self._process.collect()]
        return [*families, *map(Counter.family, self._counters), *map(Histogram.family, self._histograms)]

    def _tenant_label(self, tenant: str) -> str:
        if len(self._tenants) < MAX_TENANT_LABELS:
            self._tenants.add(tenant)
        return tenant if tenant in self._tenants else _OTHER_TENANTS
