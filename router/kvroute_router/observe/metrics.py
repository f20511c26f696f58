"""Prometheus metrics of requests. No label ever holds a client's text."""

from collections import defaultdict
from typing import get_args

from prometheus_client import Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

from kvroute_router.observe.calls import Call
from kvroute_router.observe.counts import MIGRATION_TYPES, Increment
from kvroute_router.observe.explanation import CAUSES, Shortfall, Summary
from kvroute_router.observe.instruments import Histogram, Labels, family
from kvroute_router.pipeline.request.trace import RequestTrace, ResumeMethod
from kvroute_router.usage.log import UsageRecord

# Names come from workers' cards. Those after this many share one label.
MAX_MODEL_LABELS = 128
_OTHER_MODELS = "other"
# Names come from the key file. Tenants that are first seen after this many share one label.
MAX_TENANT_LABELS = 256
_OTHER_TENANTS = "other"
# By counter, the values of its label whose series exist before anything has been counted.
_STARTING_LABELS = {
    "misses": CAUSES,
    "continued": get_args(ResumeMethod),
    "unmovable": ("not_repeatable", "no_worker", "move_limit"),
    "shortfalls": get_args(Shortfall),
    "migrations": MIGRATION_TYPES,
}

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAP_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)
_TOKENS = (0, 16, 64, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144)
_SHARES = (0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1)
_OVERHEAD_MS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 100, 1000)


class RequestMetrics:
    """The counters and histograms of the calls and requests that one process has finished."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._process = ProcessCollector(registry=None)
        self._models: set[str] = set()
        self._tenants: set[str] = set()
        self._counts: dict[str, defaultdict[Labels, float]] = {}
        self._counters: list[tuple[str, str, Labels, dict[Labels, float]]] = []
        # The counters that have no label but the model.
        self._unlabelled: list[str] = []
        self._histograms: list[Histogram] = []

        def counter(key: str, prefix: str, name: str, text: str, *labels: str) -> None:
            self._counts[key] = defaultdict(int)
            self._unlabelled += [] if labels else [key]
            self._counters.append((f"{prefix}_{name}", text, ("model", *labels), self._counts[key]))

        def histogram(name: str, text: str, bounds: tuple[float, ...]) -> Histogram:
            self._histograms.append(Histogram(name, text, ("model",), bounds))
            return self._histograms[-1]

        component, own = "kvroute_component_router", "kvroute_router"
        counter("calls", prefix, "requests", "Calls answered.", "endpoint", "request_type", "status")
        counter("output_tokens", prefix, "output_tokens", "Tokens generated.")
        counter("migrations", prefix, "model_migration", "Moves to another worker.", "migration_type")
        counter("placed", component, "requests", "Requests placed on a worker.")
        counter("hits", own, "hit_tokens", "Prompt tokens that were cached.")
        counter("misses", own, "missed_tokens", "Prompt tokens that were not cached.", "cause")
        counter("estimated", own, "estimated_tokens", "Prompt tokens whose hits are only predicted.")
        counter("shortfalls", own, "shortfalls", "Requests that were slow, or left unserved.", "kind")
        counter("tenant_calls", own, "tenant_requests", "Calls answered.", "tenant", "status")
        counter("tenant_tokens", own, "tenant_tokens", "Prompt, cached and output.", "tenant", "kind")
        counter("unserved", own, "unserved_requests", "Calls refused or failed.", "code", "reason")
        counter("moved", own, "moved_requests", "Requests that another worker finished.")
        counter("continued", own, "continued_streams", "Begun replies that went on elsewhere.", "way")
        counter("unmovable", own, "unmovable_streams", "Begun replies that could not.", "reason")
        counter("split", own, "split_requests", "Requests whose prefill another worker did.")
        counter("unsplit", own, "unsplit_requests", "The others, where there are prefill workers.", "reason")
        counter("failed_splits", own, "failed_splits", "Attempts at a split that failed.")
        counter("removed", own, "removed_blocks", "Blocks that workers have dropped from their caches.")
        counter("waits", own, "waits", "Requests that waited in the router.", "reason", "outcome")
        counter("waited", own, "waited_seconds", "The time that they waited.", "reason")
        counter("priorities", own, "priority_requests", "Requests that have ended.", "priority")
        counter("priority_waited", own, "priority_waited_seconds", "The time that they waited.", "priority")
        self._duration = histogram(f"{prefix}_request_duration_seconds", "Arrival to end.", _SECONDS)
        self._ttft = histogram(f"{prefix}_time_to_first_token_seconds", "Arrival to first token.", _SECONDS)
        self._gap = histogram(f"{prefix}_inter_token_latency_seconds", "Each reply's mean.", _GAP_SECONDS)
        self._input = histogram(f"{prefix}_input_sequence_tokens", "Prompt lengths.", _TOKENS)
        self._output = histogram(f"{prefix}_output_sequence_tokens", "Reply lengths.", _TOKENS)
        self._cached = histogram(f"{prefix}_cached_tokens", "Cached tokens, as workers report.", _TOKENS)
        self._predicted = histogram(f"{component}_kv_hit_rate", "Share predicted to be cached.", _SHARES)
        self._prefill = histogram(f"{component}_time_to_first_token_seconds", "From placement.", _SECONDS)
        self._hashing = histogram(f"{own}_overhead_block_hashing_ms", "Hashing a prompt.", _OVERHEAD_MS)
        self._scheduling = histogram(f"{own}_overhead_scheduling_ms", "Queueing and placing.", _OVERHEAD_MS)
        self._overhead = histogram(f"{own}_overhead_total_ms", "Hashing and scheduling.", _OVERHEAD_MS)

    def add_model(self, model: str) -> None:
        """Start a model's series at 0, so that Prometheus's `rate` sees their first increase."""
        model = model if len(self._models) < MAX_MODEL_LABELS or model in self._models else _OTHER_MODELS
        if model in self._models:
            return
        self._models.add(model)
        for histogram in self._histograms:
            histogram.start((model,))
        for name in self._unlabelled:
            self._counts[name][model,] = 0
        for name, labels in _STARTING_LABELS.items():
            self._counts[name].update({(model, label): 0 for label in labels})

    def add_call(self, call: Call, increments: list[Increment]) -> None:
        model = call.model if call.model in self._models or not call.model else _OTHER_MODELS
        self._add(model, increments)
        if call.tenant:
            self._counts["tenant_calls"][model, self._tenant_label(call.tenant), call.outcome] += 1

    def add_request(self, trace: RequestTrace, summary: Summary, increments: list[Increment]) -> None:
        """Add an ended request's counts, and record its times and lengths in the histograms."""
        placed_at_s, ended_at_s = trace.placed_at_s, trace.ended_at_s
        assert ended_at_s is not None
        model = trace.model if trace.model in self._models else _OTHER_MODELS
        self._add(model, increments)
        self._counts["priorities"][model, trace.request.priority_class] += 1
        if summary.waited_for is not None:
            outcome = "placed" if placed_at_s is not None else trace.error_code or "cancelled"
            waited_s = (placed_at_s or ended_at_s) - trace.received_at_s
            self._counts["waits"][model, summary.waited_for, outcome] += 1
            self._counts["waited"][model, summary.waited_for] += waited_s
            self._counts["priority_waited"][model, trace.request.priority_class] += waited_s
        if placed_at_s is None:
            return
        key = (model,)
        self._counts["placed"][key] += 1
        self._input.observe(key, summary.prompt_tokens)
        self._predicted.observe(key, trace.predicted_cached_tokens / max(1, summary.prompt_tokens))
        self._duration.observe(key, (summary.duration_ms or 0.0) / 1000)
        if trace.hashing_s is not None and trace.scheduling_s is not None:
            self._hashing.observe(key, 1000 * trace.hashing_s)
            self._scheduling.observe(key, 1000 * trace.scheduling_s)
            self._overhead.observe(key, 1000 * (trace.hashing_s + trace.scheduling_s))
        if trace.first_token_at_s is not None:
            if trace.request.priority_class != "batch":
                # Batch work may wait for hours, which is no cause for an alert.
                self._ttft.observe(key, (summary.ttft_ms or 0.0) / 1000)
            self._prefill.observe(key, trace.first_token_at_s - placed_at_s)
            if trace.output_tokens > 1:
                self._gap.observe(key, (ended_at_s - trace.first_token_at_s) / (trace.output_tokens - 1))
        if summary.misses is None:
            return
        self._output.observe(key, trace.output_tokens)
        if trace.cached_tokens is not None:
            self._cached.observe(key, trace.cached_tokens)

    def add_removed_blocks(self, model: str, count: int) -> None:
        self._counts["removed"][model if model in self._models else _OTHER_MODELS,] += count

    def add_usage(self, usage: UsageRecord) -> None:
        """Count a tenant's tokens. The usage log has the same records, so their sums agree."""
        if usage.tenant:
            model = usage.model if usage.model in self._models else _OTHER_MODELS
            tenant, counts = self._tenant_label(usage.tenant), self._counts["tenant_tokens"]
            counts[model, tenant, "prompt"] += usage.prompt_tokens
            counts[model, tenant, "cached"] += usage.cached_tokens
            counts[model, tenant, "output"] += usage.output_tokens

    def collect(self) -> list[Metric]:
        """Return the metrics of requests and of this process, for one scrape."""
        calls = self._counts["calls"]
        num_left = sum(count for (*_, outcome), count in calls.items() if outcome == "cancelled")
        return [
            GaugeMetricFamily(
                f"{self._prefix}_disconnected_clients", "Clients that have left early.", num_left
            ),
            *self._process.collect(),
            *(family("counter", *each) for each in self._counters),
            *map(Histogram.family, self._histograms),
        ]

    def _add(self, model_label: str, increments: list[Increment]) -> None:
        for name, _, labels, amount in increments:
            self._counts[name][model_label, *labels] += amount

    def _tenant_label(self, tenant: str) -> str:
        if len(self._tenants) < MAX_TENANT_LABELS:
            self._tenants.add(tenant)
        return tenant if tenant in self._tenants else _OTHER_TENANTS
