"""The chart on a real API server, under the restricted Pod Security level."""

import asyncio
import base64
import re

import aiohttp
import pytest
import yaml

from tests.support.cluster.control_plane import HOST
from tests.support.cluster.node import proxy_to
from tests.support.cluster.site import manual_flags
from tests.support.images import CHART, CHECKOUT

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
# Stand-ins for the operators' own, which take any fields.
_CUSTOM_KINDS = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
}


async def define_custom_kinds(plane):
    for kind, api in _CUSTOM_KINDS.items():
        (group, version), plural = api.split("/"), f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        names = {"kind": kind, "plural": plural}
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": versions}
        # A group under k8s.io needs this annotation.
        approval = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
        body = {"metadata": {"name": f"{plural}.{group}", "annotations": approval}, "spec": spec}
        await plane.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", body)


async def check_metrics_key(site):
    stored = await site.plane.call("GET", f"/api/v1/namespaces/{site.namespace}/secrets/kvroute-keys")
    headers = {"x-api-key": base64.b64decode(stored["data"]["metrics.key"]).decode()}
    for path, status in (("/metrics", 200), ("/admin/workers", 403)):
        async with aiohttp.request("GET", site.url + path, headers=headers) as reply:
            assert reply.status == status


async def test_aliases_the_usage_log_and_the_metrics_key_work(site):
    values = {"aliases": {"claude-*": {"builtin": 1}}, "usageLog": {"claim": "usage"}}
    (site.shared / "usage").mkdir()
    await site.helm("--set=router.replicas=1,workers.replicas=1", values=values)
    await check_metrics_key(site)
    async with site.load("claude-x", clients=1) as load:
        await site.until(lambda: load.served or load.failures)
    [router] = site.running("kvroute-router")
    await site.until(lambda: '"alias":"claude-x"' in (site.shared / f"usage/{router.name}.jsonl").read_text())
    await site.uninstall()


async def test_the_default_values_serve_through_an_upgrade(site):
    await site.helm()
    assert [len(site.running(f"kvroute-{part}")) for part in ("router", "worker", "nats")] == [2, 2, 1]
    async with aiohttp.request("GET", f"{site.url}/v1/models") as reply:
        assert reply.status == 401
    for part, ports in (("nats", {4222}), ("worker", {9400}), ("router", {8000})):
        assert site.running(f"kvroute-{part}")[0].listening_ports() == ports
    assert "2 workers serving" in await site.running("kvroute-router")[0].kvroute("status")
    async with site.load("builtin", clients=2) as load:
        await site.upgrade()
    print(f"Mock workers: {load.served} streams through an upgrade, and no error.")
    await site.uninstall()


async def test_a_chart_that_is_only_rendered_makes_its_secrets_once(site):
    """As Argo CD does: the hooks first, then the rest, and the hooks are deleted."""
    few = "--set=router.replicas=1,workers.replicas=1"
    objects = list(
        filter(None, yaml.safe_load_all(await site.tool("helm", "template", "kvroute", CHART, few)))
    )
    hooks = [each for each in objects if "helm.sh/hook" in (each["metadata"].get("annotations") or {})]
    stored = []
    for _ in range(2):
        await site.plane.apply(*hooks)
        await site.tool("kubectl", "wait", "--for=jsonpath={.status.succeeded}=1", "job/kvroute-secrets")
        await site.plane.apply(*(each for each in objects if each not in hooks))
        await site.tool("kubectl", "delete", "-f-", stdin=yaml.safe_dump_all(hooks))
        stored.append(await site.tool("kubectl", "get", "secrets", "kvroute-keys", "kvroute-nats", "-oyaml"))
    assert stored[0] == stored[1]
    keys, nats = (each["data"] for each in yaml.safe_load(stored[0])["items"])
    assert len({keys["admin.key"], keys["metrics.key"], nats["token"]}) == 3
    await site.find_routers()
    await check_metrics_key(site)
    async with site.load("builtin", clients=1) as load:
        await site.until(lambda: load.served or load.failures)


async def test_torch_workers_run_with_the_users_own_nats_and_keys(site, make_nats):
    from tests.support.tiny_models import make_tiny_model

    make_tiny_model(site.shared / "weights")
    nats = make_nats().start()
    own = await asyncio.start_server(proxy_to(lambda: [("127.0.0.1", nats.port)]), HOST, nats.port)
    keys = '[[keys]]\nkey = "ours"\ntenant = "admin"\nadmin = true\n'
    literals = (f"--from-literal=keys.toml={keys}", "--from-literal=admin.key=ours")
    await site.tool("kubectl", "create", "secret", "generic", "our-keys", *literals)
    workers = {
        "engine": "torch",
        "model": "/models",
        "replicas": 1,
        "args": ["--num-gpu-blocks", 256],
        "volumes": [{"name": "weights", "persistentVolumeClaim": {"claimName": "weights"}}],
        "volumeMounts": [{"name": "weights", "mountPath": "/models", "readOnly": True}],
    }
    values = {"workers": workers, "router": {"replicas": 1}, "keys": {"secret": "our-keys"}}
    for step in (site.helm, site.upgrade):
        await step(f"--set=nats.url=nats://{HOST}:{nats.port}", values=values)
        async with site.load("/models", clients=1) as load:
            await site.until(lambda load=load: load.served or load.failures)
    assert [each["engine"] for each in await site.workers()] == ["torch"]
    assert not site.running("kvroute-nats")
    await site.uninstall()
    own.close()


async def test_in_front_of_a_service_engines_come_and_go_with_no_error(site):
    await site.run_engines(2)
    await site.helm(*manual_flags())
    async with site.load() as load:
        await site.churn("EndpointSlices")
        page = await site.running("kvroute-router")[0].kvroute("status")
        assert all(f"{pod.engine.url} (Pod {pod.name})" in page for pod in site.running("vllm"))
        await site.upgrade(*manual_flags())
        await site.serves_on_the_engines()
    print(f"EndpointSlices: {load.served} streams, also through an upgrade, and no error.")
    await site.uninstall()


async def test_a_wrong_port_is_named_by_status_and_mended_by_an_upgrade(site):
    await site.run_engines(1)
    flags = (*manual_flags(), "--set=router.replicas=1", "--set=sidecar.replicas=1")
    await site.tool("helm", "install", "kvroute", CHART, *flags, "--set=engines.port=80")
    [router] = await site.until(lambda: [pod for pod in site.pods.values() if "router" in pod.name])
    await site.until(lambda: router.process)

    async def names_the_mistake():
        return "not to 80" in " ".join((await router.kvroute("status", status=1)).split())

    await site.until(names_the_mistake)
    assert not site.running("kvroute-router")
    await site.helm(*flags)
    async with site.load(clients=1):
        await site.serves_on_the_engines()
    assert "NATS" in await router.kvroute("doctor")


@pytest.mark.parametrize("scaler", ["keda", "hpa"])
@pytest.mark.parametrize("service", ["", "vllm"])
async def test_the_api_server_accepts_every_optional_object(plane, scaler, service):
    """No Pod runs here."""
    await define_custom_kinds(plane)
    namespace = await plane.new_namespace()
    values = {part: {"enabled": True} for part in ("serviceMonitor", "alerts", "networkPolicy")} | {
        "engines": {"service": service, "namespace": "default", "port": "http", "apiKeySecret": "key"},
        "autoscaling": {"enabled": True, "kind": scaler, "deployment": "vllm", "prometheusUrl": "http://p"},
    }
    helm = ("helm", f"--namespace={namespace}")
    peers = [
        f"--set=networkPolicy.{each}[0].podSelector.matchLabels.app=a" for each in ("clients", "scrapers")
    ]
    for flags in ((), peers):
        await plane.tool(
            *helm, "upgrade", "--install", "a", CHART, "-f-", *flags, stdin=yaml.safe_dump(values)
        )
    kinds = "servicemonitors,prometheusrules,scaledobjects,hpa,networkpolicies,roles"
    listing = ("kubectl", "get", kinds, "--all-namespaces", "-oname", "-lapp.kubernetes.io/instance=a")
    assert len((await plane.tool(*listing)).split()) == 7 + bool(service)
    account = f"--as=system:serviceaccount:{namespace}:a-kvroute-sidecar"
    may_watch = await plane.tool(
        "kubectl", "auth", "can-i", "watch", "endpointslices", account, may_fail=True
    )
    assert may_watch == ("yes\n" if service else "no\n")
    await plane.tool(*helm, "uninstall", "a")
    assert not await plane.tool(*listing)


async def test_the_api_server_accepts_the_manuals_examples_and_refuses_a_pod_that_may_be_root(plane):
    await define_custom_kinds(plane)
    namespace = await plane.new_namespace()
    helm = ("helm", f"--namespace={namespace}", "upgrade", "--install", "a", CHART, "-f-")
    examples = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/kubernetes.md").read_text(), re.DOTALL)
    for example in examples:
        await plane.tool(*helm, stdin=example)
    assert examples
    with pytest.raises(AssertionError, match=r"PodSecurity.*runAsNonRoot"):
        await plane.tool(*helm, stdin="podSecurityContext: {runAsNonRoot: false}")
    await plane.tool("helm", f"--namespace={namespace}", "uninstall", "a")
