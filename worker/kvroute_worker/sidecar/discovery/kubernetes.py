"""Engines from a Service's EndpointSlices: list, watch, and list again."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection

import msgspec

from kvroute_worker.sidecar.discovery.kubernetes_api import TIMEOUT_S, KubernetesApi, RefusedError, Status
from kvroute_worker.sidecar.discovery.source import Engine, Listing, SourceError, url_of

# A connection that has died without a word is noticed this soon.
WATCH_S = 30
_PAUSE_BETWEEN_WATCHES_S = 0.5
# The answer to a watch from a version that the server has forgotten.
_GONE = 410

logger = logging.getLogger(__name__)


class _Metadata(msgspec.Struct, rename="camel"):
    """An object's name, and the version from which a watch goes on."""

    name: str = ""
    resource_version: str = ""


class _Conditions(msgspec.Struct):
    """Whether an endpoint is ready, and whether its Pod is ending."""

    # Unknown counts as ready.
    ready: bool | None = None
    terminating: bool | None = None


class _Target(msgspec.Struct):
    """The object behind an endpoint, which is usually a Pod."""

    kind: str = ""
    name: str = ""
    uid: str = ""


class _Endpoint(msgspec.Struct, rename="camel"):
    """One of a Service's endpoints."""

    # Only the first has a meaning.
    addresses: list[str]
    conditions: _Conditions | None = None
    target_ref: _Target | None = None


class _Port(msgspec.Struct):
    """One of the ports that a slice's endpoints serve."""

    name: str | None = None
    port: int | None = None


class EndpointSlice(msgspec.Struct, rename="camel"):
    """Some of a Service's endpoints, with the fields that discovery reads."""

    metadata: _Metadata
    address_type: str = "IPv4"
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class _SliceList(msgspec.Struct):
    """The API server's answer to a request for a Service's slices."""

    metadata: _Metadata
    items: list[EndpointSlice] | None = None


class _Event(msgspec.Struct):
    """One line of a watch."""

    type: str
    object: msgspec.Raw


class KubernetesSource:
    """Lists a Service's engines, and again whenever its endpoints change."""

    def __init__(self, namespace: str, service: str, port: int | str) -> None:
        """`port` is the Pods' own, or its name in the Service."""
        self.api = KubernetesApi()
        self.namespace = namespace
        self._path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        self._selector = {"labelSelector": f"kubernetes.io/service-name={service}"}
        self._port = port

    async def listings(self) -> AsyncIterator[Listing]:
        """Yield the Service's engines at the start, and again after each change."""
        while True:
            try:
                async with self.api.call("GET", self._path, params=self._selector) as response:
                    listed = msgspec.json.decode(await response.read(), type=_SliceList)
                slices = {each.metadata.name: each for each in listed.items or []}
                yield listing_of(slices.values(), self._port)
                query = self._selector | {
                    "watch": "true",
                    "resourceVersion": listed.metadata.resource_version,
                    "timeoutSeconds": str(WATCH_S),
                }
                async with self.api.call(
                    "GET", self._path, params=query, timeout_s=WATCH_S + TIMEOUT_S
                ) as response:
                    async for line in response.content:
                        _apply(msgspec.json.decode(line, type=_Event), slices)
                        yield listing_of(slices.values(), self._port)
            except RefusedError as error:
                if error.code != _GONE:
                    raise
                logger.debug("Listing the EndpointSlices again, since %s.", error)
            await asyncio.sleep(_PAUSE_BETWEEN_WATCHES_S)


def _apply(event: _Event, slices: dict[str, EndpointSlice]) -> None:
    if event.type == "ERROR":
        raise RefusedError(msgspec.json.decode(event.object, type=Status))
    changed = msgspec.json.decode(event.object, type=EndpointSlice)
    if event.type == "DELETED":
        slices.pop(changed.metadata.name, None)
    elif event.type in ("ADDED", "MODIFIED"):
        slices[changed.metadata.name] = changed


def listing_of(slices: Collection[EndpointSlice], port: int | str) -> Listing:
    """Return the engines in these slices. A Pod may be in several, as when it has two IP families."""
    if not slices:
        return Listing(problem="no such Service is in that namespace, or it has no EndpointSlice")
    offered = [each for one in slices for each in one.ports or []]
    if offered and not any(port in (each.port, each.name) for each in offered):
        ports = sorted({f"{each.port} ({each.name})" if each.name else str(each.port) for each in offered})
        raise SourceError(f"the Service leads to port {' and '.join(ports)} of its Pods, not to {port}")
    engines: dict[str, Engine] = {}
    ready, terminating = set(), set()
    for one in sorted(slices, key=lambda one: one.address_type != "IPv4"):
        named = (each.port for each in one.ports or [] if each.name == port)
        if (number := port if isinstance(port, int) else next(named, None)) is None:
            continue
        for endpoint in (each for each in one.endpoints or [] if each.addresses):
            target, conditions = endpoint.target_ref, endpoint.conditions or _Conditions()
            pod = target if target is not None and target.kind == "Pod" else _Target()
            engine = Engine(url_of(endpoint.addresses[0], number), pod.name, pod.uid)
            engine = engines.setdefault(pod.uid or engine.url, engine)
            if conditions.terminating:
                terminating.add(engine)
            elif conditions.ready is not False:
                ready.add(engine)
    return Listing(frozenset(ready - terminating), frozenset(engines.values()) - ready - terminating)
