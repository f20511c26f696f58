"""Tells Kubernetes which Pod is cheapest to lose. A ReplicaSet that shrinks removes the lowest cost first."""

import asyncio
import logging
from collections.abc import Callable

from kvroute_worker.sidecar.discovery.kubernetes import KubernetesSource
from kvroute_worker.sidecar.discovery.kubernetes_api import RefusedError
from kvroute_worker.sidecar.discovery.source import Engine, SourceError

ANNOTATION = "controller.kubernetes.io/pod-deletion-cost"
# The right may be granted later.
_PERIODS_AFTER_REFUSAL = 40
_FORBIDDEN = 403

logger = logging.getLogger(__name__)


async def write_deletion_costs(
    source: KubernetesSource, tokens_at_stake: Callable[[], dict[Engine, int]], period_s: float
) -> None:
    """Annotate each Pod with a cost: the count of binary digits in its tokens, which seldom changes."""
    written: dict[Engine, int] = {}
    was_refused = False
    while True:
        await asyncio.sleep(period_s)
        costs = {engine: tokens.bit_length() for engine, tokens in tokens_at_stake().items() if engine.pod}
        written = {engine: cost for engine, cost in written.items() if costs.get(engine) == cost}
        for engine in costs.keys() - written.keys():
            path = f"/api/v1/namespaces/{source.namespace}/pods/{engine.pod}"
            # With the uid, a later Pod of the same name refuses it.
            patch = {"metadata": {"uid": engine.pod_uid, "annotations": {ANNOTATION: str(costs[engine])}}}
            try:
                async with source.api.call("PATCH", path, json=patch):
                    written[engine] = costs[engine]
            except RefusedError as error:
                if error.code == _FORBIDDEN:
                    if not was_refused:
                        logger.info("Without the right to patch Pods, no Pod is marked as cheapest to lose.")
                    was_refused = True
                    await asyncio.sleep(_PERIODS_AFTER_REFUSAL * period_s)
                    break
            except SourceError:
                # The watch reports an API server that is away.
                break
