"""The doctor's round: NATS, the router, each worker and each pair. It stops where no more can work."""

import asyncio
import secrets
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from pathlib import Path

from kvroute.diagnosis.bus_checks import check_nats, namespaces_with_workers
from kvroute.diagnosis.client import CallError, RouterClient, open_client
from kvroute.diagnosis.findings import Finding
from kvroute.diagnosis.pair_checks import PairCheck, pairs_among, partners_of
from kvroute.diagnosis.settings import DEFAULT_URL, ClientSettings
from kvroute.diagnosis.status import describe_missing
from kvroute.diagnosis.worker_checks import WorkerCheck, WorkerList
from kvroute.serving import Serving
from kvroute_protocols.address import Address
from kvroute_protocols.bus.nats import NatsBus
from kvroute_protocols.bus.settings import BusSettings
from kvroute_router.fleet.status import WorkerStatus
from kvroute_router.observe.overview import Overview
from kvroute_router.settings.engines import EngineSettings
from kvroute_router.settings.http import HttpSettings
from kvroute_router.settings.router import RouterSettings

MAX_CONCURRENT_WORKERS = 16
MAX_LOADING_S = 30.0
# Two of the default heartbeat intervals.
_DISCOVERY_S = 1.0
_POLL_S = 0.1
_MAX_NAMED_NAMESPACES = 5


async def examine(
    target: ClientSettings,
    bus_settings: BusSettings,
    engines: EngineSettings,
    *,
    needs_jetstream: bool,
    wait_s: float,
) -> AsyncIterator[Finding]:
    """Yield the findings. With NATS and no address, it starts a router of its own, set up by `engines`."""
    async with AsyncExitStack() as stack:
        bus, url, key = None, target.url or DEFAULT_URL, target.api_key
        if bus_settings.nats is not None:
            bus = NatsBus(bus_settings)
            stack.push_async_callback(bus.close)
            await bus.start()
            async for finding in check_nats(bus, bus_settings.namespace, needs_jetstream=needs_jetstream):
                yield finding
                if finding.check == "nats" and finding.level == "failure":
                    return
            if target.url is None:
                url, key = await _start_own_router(stack, bus, bus_settings.namespace, engines)
        client = await stack.enter_async_context(open_client(url, key))
        try:
            async for finding in _examine_fleet(client, bus, wait_s):
                yield finding
        except CallError as error:
            yield Finding("failure", "router", error.cause, error.remedy)


async def _start_own_router(
    stack: AsyncExitStack, bus: NatsBus, namespace: str, engines: EngineSettings
) -> tuple[str, str]:
    """Start a router, and return its URL and the key that keeps this machine's other users out of it."""
    key, keys = secrets.token_hex(16), Path(stack.enter_context(tempfile.TemporaryDirectory()), "keys.toml")
    keys.write_text(f'[[keys]]\nkey = "{key}"\ntenant = "kvroute doctor"\nadmin = true\n')
    serving = await stack.enter_async_context(Serving(bus, Address(namespace)))
    http = HttpSettings(http_port=0, api_keys=str(keys), share_cache_between_tenants=True)
    await serving.start_router(RouterSettings(http=http, engines=engines, router_replica_sync=False))
    await asyncio.sleep(_DISCOVERY_S)
    assert serving.input is not None and serving.input.url is not None
    return serving.input.url, key


async def _examine_fleet(client: RouterClient, bus: NatsBus | None, wait_s: float) -> AsyncIterator[Finding]:
    """Yield findings on the router's state, and then on each model, worker and pair."""
    overview = await _once_settled(client, wait_s)
    if not overview.bus_connected:
        remedy = "Start nats-server, or correct the router's --nats. The router's log has the cause."
        yield Finding("failure", "nats", "The router cannot connect to NATS.", remedy)
        return
    if overview.loading_models:
        message = "The router is still loading a tokenizer or probing an engine, so a fault may go unseen."
        yield Finding("warning", "router", message, "Run this again. If it lasts, read the router's log.")
    for sentence in describe_missing(overview):
        yield Finding("warning", "workers", sentence, "Read its log, and the sidecar's.")
    workers = (await client.call("/admin/workers", WorkerList)).workers
    if not workers:
        remedy = "Start one with `kvroute worker`, on the router's --nats and --namespace, or let it load."
        if bus is not None and (others := await namespaces_with_workers(bus)):
            names = ", ".join(map(repr, others[:_MAX_NAMED_NAMESPACES]))
            remedy = f"There are some in {names}. Give routers and workers the same --nats and --namespace."
        yield Finding(
            "failure", "workers", f"There are no workers in the namespace {overview.namespace!r}.", remedy
        )
        return
    for model in dict.fromkeys(worker.model for worker in workers):
        yield _check_model(model, [worker for worker in workers if worker.model == model])
    checks: list[WorkerCheck | PairCheck] = [
        *(WorkerCheck(client, each, partners_of(each, workers), wait_s) for each in workers),
        *(PairCheck(client, *pair) for pair in pairs_among(workers)),
    ]
    for start in range(0, len(checks), MAX_CONCURRENT_WORKERS):
        batch = checks[start : start + MAX_CONCURRENT_WORKERS]
        for findings in await asyncio.gather(*(check.run() for check in batch)):
            for finding in findings:
                yield finding


def _check_model(model: str, workers: list[WorkerStatus]) -> Finding:
    """Find whether any worker can decode the model, and whether all have the same weights."""
    if any(each.role != "prefill" and each.state in ("serving", "sidelined", "paused") for each in workers):
        if len(weights := sorted({each.weights for each in workers if each.weights})) > 1:
            message = (
                f"The workers of {model!r} name {len(weights)} sets of weights, such as {weights[0]!r} and "
                f"{weights[1]!r}. A reply cannot move from one to another."
            )
            remedy = (
                "If they are the same, load them from one id or path, or let the sidecar read each folder."
            )
            return Finding("warning", "workers", message, remedy)
        return Finding("ok", "workers", f"Workers that have joined with {model!r}: {len(workers)}.")
    message = f"There are no workers that can decode {model!r}."
    return Finding(
        "failure", "workers", message, "Release a cordoned one, or start one that is not for prefill."
    )


async def _once_settled(client: RouterClient, wait_s: float) -> Overview:
    """Return the overview once workers have joined, or after `wait_s`. Loading is given longer."""
    now = asyncio.get_running_loop().time
    started_s = now()
    while True:
        overview = await client.call("/admin/overview", Overview)
        has_joined = overview.ready and "resyncing" not in overview.index_states
        patience_s = max(0 if has_joined else wait_s, MAX_LOADING_S if overview.loading_models else 0)
        if now() - started_s >= patience_s:
            return overview
        await asyncio.sleep(_POLL_S)
