"""Engines that come and go under load, with a real API server and a real DNS server."""

import asyncio
from contextlib import asynccontextmanager, closing

import aiohttp
import pytest

from kvroute_worker.sidecar.discovery.deletion_cost import ANNOTATION
from tests.support.cluster.control_plane import HOST, PORT
from tests.support.cluster.node import proxy_to
from tests.support.cluster.pods import sandbox
from tests.support.cluster.site import manual_flags
from tests.support.ports import free_port
from tests.support.processes import KVROUTE, Process

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


@asynccontextmanager
async def serving(site, source, *flags, variables=()):
    """`kvroute serve` outside any Pod, in front of two engines."""
    await site.run_engines(2)
    await site.until(lambda: len(site.endpoints.get("vllm", ())) == 2)
    port = free_port()
    serve = [KVROUTE, "serve", "--engine=vllm", f"--engine-discovery={source}", f"--http-port={port}", *flags]
    process = Process([*sandbox(site, site.namespace), "env", *variables, *serve], site.folder / "serve.log")
    site.url, site.key = f"http://127.0.0.1:{port}", ""
    try:
        await process.says("Serving")
        await site.until(site.workers)
        yield process
    finally:
        process.kill()
    assert "Traceback" not in process.log


async def test_nothing_is_lost_with_the_api_server_a_token_a_sidecar_or_nats(site):
    await site.run_engines(2)
    await site.helm(*manual_flags(), "--set=router.replicas=1")
    async with site.load() as load:
        await site.serves_on_the_engines()
        former_tokens = [await pod.replace_token() for pod in site.running("kvroute-sidecar")]

        async def says_that_it_fails():
            return (await site.get("/admin/workers"))["failing_sources"]

        async with site.plane.without_api_server():
            [failing] = await site.until(says_that_it_fails)
        assert failing["source"] == f"k8s:{site.namespace}/vllm:8000"
        for token in former_tokens:
            assert (await site.plane.request("GET", "/api", token=token))[0] == 401
        await site.run_engines(3)
        await site.serves_on_the_engines()

        (router,), ids = site.running("kvroute-router"), {each["id"] for each in await site.workers()}
        log_before = router.process.log
        # After the first has died, the second speaks for every engine.
        for sidecar in site.running("kvroute-sidecar"):
            sidecar.kill()
            await site.tool("kubectl", "delete", "pod", sidecar.name)
            await site.until(lambda: len(site.running("kvroute-sidecar")) == 2)
            await site.serves_on_the_engines()
        assert {each["id"] for each in await site.workers()} == ids
        assert "went silent" not in router.process.log.removeprefix(log_before)

        [nats] = site.running("kvroute-nats")
        nats.kill()
        served = load.served
        await site.until(lambda: load.served > served + 24 or load.failures)
        await site.tool("kubectl", "delete", "pod", nats.name)
        await site.run_engines(4)
        await site.serves_on_the_engines()
    print(f"Faults: {load.served} streams, and no error.")

    account = f"--as=system:serviceaccount:{site.namespace}:kvroute-sidecar"
    for right in (("patch", "pods"), ("get", "secrets"), ("list", "endpointslices", "--namespace=default")):
        assert await site.tool("kubectl", "auth", "can-i", *right, account, may_fail=True) == "no\n"
    assert not any(await deletion_costs(site))


async def deletion_costs(site):
    paths = [f"{pod.api}/pods/{pod.name}" for pod in site.running("vllm")]
    pods = [await site.plane.call("GET", path) for path in paths]
    return [int(pod["metadata"].get("annotations", {}).get(ANNOTATION, 0)) for pod in pods]


async def test_with_the_right_to_patch_pods_a_smaller_deployment_keeps_the_busy_engine(site):
    await site.run_engines(1)
    await site.run_engines(3)
    await site.helm(*manual_flags(), "--set=engines.deletionCost=true", "--set=router.replicas=1")
    # One of the newest, which Kubernetes would otherwise remove first.
    busy = site.running("vllm")[-1]
    [worker] = [each for each in await site.workers() if each["pod"] == busy.name]
    headers = {"x-api-key": site.key, "x-worker-instance-id": str(worker["id"])}

    async def is_dearest():
        body = {"model": "m", "prompt": "A prompt that is often repeated. " * 30}
        async with aiohttp.request("POST", f"{site.url}/v1/completions", json=body, headers=headers) as reply:
            assert reply.status == 200
        *idle, cost = await deletion_costs(site)
        return idle == [1, 1] and cost > 10

    await site.until(is_dearest)
    await site.run_engines(1)
    assert site.running("vllm") == [busy]


async def test_nothing_is_lost_when_every_watch_gets_410(site):
    forward = proxy_to(lambda: [(HOST, PORT)])

    async def forget_and_forward(reader, writer):
        await site.plane.forget_history()
        await forward(reader, writer)

    port, kubeconfig = free_port(), site.shared / "kubeconfig"
    kubeconfig.write_text(site.plane.kubeconfig.read_text().replace(f"{HOST}:{PORT}", f"{HOST}:{port}"))
    (site.shared / site.plane.authority.name).write_bytes(site.plane.authority.read_bytes())
    source, variables = f"k8s:{site.namespace}/vllm:8000", [f"KUBECONFIG={kubeconfig}"]
    with closing(await asyncio.start_server(forget_and_forward, HOST, port)):
        async with (
            serving(site, source, "--log-level=debug", variables=variables) as process,
            site.load() as load,
        ):
            for count in (3, 1):
                await site.run_engines(count)
                await site.serves_on_the_engines()
    refusals = process.log.count("answered 410")
    assert refusals > 2 and "fails, so" not in process.log
    print(f"410: {load.served} streams through {refusals} refused watches, and no error.")


@pytest.mark.parametrize("source", ["dns", "file"])
async def test_engines_from_dns_or_a_file_come_and_go_with_no_error(site, source):
    (file := site.shared / "engines.txt").touch()

    async def keep_the_file():
        while True:
            hosts = sorted(host for host, _ in site.endpoints.get("vllm", ()))
            file.write_text("".join(f"http://{host}:8000\n" for host in hosts))
            await asyncio.sleep(0.3)

    keeping = asyncio.create_task(keep_the_file())
    name = {"dns": "dns:vllm:8000", "file": f"file:{file}"}[source]
    try:
        async with serving(site, name) as process, site.load() as load:
            await site.churn(source)
            keeping.cancel()
            file.unlink()
            site.dns.kill()
            await process.says(f"{name} fails, so its last list stands (3 engines)")
            served = load.served
            await site.until(lambda: load.served > served + 16)
        print(f"{source}: {load.served} streams, and no error.")
    finally:
        keeping.cancel()
