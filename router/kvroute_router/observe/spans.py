"""OpenTelemetry spans. They are made when a request has ended, from its times, so none is ever left open."""

import asyncio
import os
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvroute_protocols.errors import UserError
from kvroute_router.observe.explanation import CAUSES, Summary
from kvroute_router.pipeline.request.trace import RequestTrace

_TRACES_PATH = "/v1/traces"
# An absent collector delays shutdown by this long.
_EXPORT_TIMEOUT_S = 2


class Spans:
    """Exports spans over OTLP. The SDK queues 2,048 of them, and drops any more.

    The SDK's own environment variables set the sampler, the headers and the resource.
    """

    def __init__(self, endpoint: str) -> None:
        if not _is_http_url(endpoint):
            raise UserError("--otlp-endpoint must be an HTTP address, such as http://127.0.0.1:4318.")
        url = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or "kvroute"})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(
            BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_S))
        )
        self._tracer = self._provider.get_tracer("kvroute", version("kvroute"))
        self._propagator = TraceContextTextMapPropagator()

    def emit(self, trace: RequestTrace, summary: Summary, epoch_s: float) -> str | None:
        """Export the spans of an ended request. Return the trace's id, or None if it was not sampled."""

        def ns(loop_time_s: float) -> int:
            return round((epoch_s + loop_time_s) * 1e9)

        request, ended_at_s = trace.request, trace.ended_at_s or trace.received_at_s
        root = self._tracer.start_span(
            "kvroute.request",
            self._propagator.extract({"traceparent": request.traceparent}),
            SpanKind.SERVER,
            start_time=ns(request.arrived_at_s or trace.received_at_s),
        )
        if not root.is_recording():
            return None
        attributes = {
            "gen_ai.request.model": summary.model,
            "gen_ai.usage.input_tokens": summary.prompt_tokens,
            "gen_ai.usage.output_tokens": summary.output_tokens,
            "kvroute.request_id": summary.id,
            "kvroute.outcome": summary.outcome,
            "kvroute.worker": summary.worker,
            "kvroute.cached_tokens": summary.cached_tokens,
            "kvroute.predicted_cached_tokens": summary.predicted_cached_tokens,
            "kvroute.migrations": len(summary.migrations),
            **{f"kvroute.misses.{cause}": getattr(summary.misses, cause, None) for cause in CAUSES},
        }
        root.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if summary.outcome == "error":
            root.set_status(StatusCode.ERROR, summary.error)
        context = set_span_in_context(root)
        for name, start_s, end_s in (
            ("tokenize", request.arrived_at_s, trace.received_at_s),
            ("place", trace.received_at_s, trace.placed_at_s),
            ("prefill", trace.placed_at_s, trace.first_token_at_s),
            ("decode", trace.first_token_at_s, ended_at_s),
        ):
            if start_s is not None:
                span = self._tracer.start_span(f"kvroute.{name}", context, start_time=ns(start_s))
                span.end(ns(end_s or ended_at_s))
        root.end(ns(ended_at_s))
        return f"{root.get_span_context().trace_id:032x}"

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)


def _is_http_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)
