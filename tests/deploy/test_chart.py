"""What can be said of the chart with no cluster."""

import re
import subprocess
import tomllib

import pytest
import yaml

from kvroute_router.aliases.file import AliasFile
from tests.support.images import CHART, CHECKOUT, DEPLOY, need, read_command, read_stages


def test_the_chart_has_the_packages_version_and_the_same_alerts_as_compose():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version
    alerts = (DEPLOY / "monitoring/prometheus/alerts.yaml").read_text()
    assert (CHART / "alerts.yaml").read_text() == alerts, "Run make format."


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("engine.service=vllm", "engine"),
        ("engines.service=ml/vllm", "service"),
        ("engines.kind=tgi", "kind"),
        ("engines.prefill.service=prefill", "engines that decode"),
        ("engines.service=vllm,engines.prefill.service=vllm", "another Service"),
        ("engines.service=a,engines.prefill.service=b,engines.kind=openai", "vllm or sglang"),
        ("router.replicas=two", "replicas"),
        ("aliases.coder.v1=-1", "aliases"),
        ("aliases.coder.v1=0", "weight above 0"),
        ("httpRoute.enabled=true", "httpRoute.parentRefs"),
        ("httpRoute.timeout=1d", "timeout"),
        ("nats.url=nats://a,nats.secret=b", "not both"),
        ("networkPolicy.engines.podLabels.app=vllm", "engines.service"),
        ("networkPolicy.engines.podLabels.app=vllm,engines.service=vllm,engines.port=http", "as a number"),
        ("autoscaling.enabled=true", "autoscaling.prometheusUrl"),
        ("autoscaling.enabled=true,engines.service=vllm", "autoscaling.deployment"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=9", "above autoscaling.maxReplicas"),
        (
            "networkPolicy.enabled=true,networkPolicy.clients[0].ipBlock.cidr=::/0,serviceMonitor.enabled=true",
            "networkPolicy.scrapers",
        ),
    ],
)
def test_bad_values_are_refused_by_name(values, words):
    result = subprocess.run(
        [need("helm"), "template", CHART, "--set", values], capture_output=True, text=True
    )
    assert result.returncode and words in result.stderr


def render(**values):
    """The objects as a tool without a cluster renders them, by kind and name."""
    text = subprocess.check_output(
        [need("helm"), "template", "kvroute", CHART, "--namespace=ours", "--values=-"],
        input=yaml.safe_dump(values),
        text=True,
    )
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def pod_of(objects, component):
    return objects["Deployment", f"kvroute-{component}"]["spec"]["template"]


def settings_of(pod):
    """As the Pod's command reads its arguments and variables."""
    [container] = pod["spec"]["containers"]
    variables = {each["name"]: each.get("value", "nats://a") for each in container["env"]}
    return read_command(container["args"], read_stages()["runtime"].variables("ENV") | variables)


def admits(policy, namespace, labels, port):
    """Whether a NetworkPolicy lets a Pod connect to a port, by the rules of Kubernetes's API reference."""

    def selects(selector, labels):
        expressions = selector.get("matchExpressions", [])
        assert all(each["operator"] == "In" for each in expressions)
        return selector.get("matchLabels", {}).items() <= labels.items() and all(
            labels.get(each["key"]) in each["values"] for each in expressions
        )

    def is_peer(peer):
        own = {"matchLabels": {"kubernetes.io/metadata.name": policy["metadata"]["namespace"]}}
        in_namespace = selects(peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": namespace})
        return in_namespace and selects(peer.get("podSelector", {}), labels)

    return any(
        (not rule.get("from") or any(map(is_peer, rule["from"])))
        and (not rule.get("ports") or {"port": port} in rule["ports"])
        for rule in policy["spec"]["ingress"]
    )


@pytest.mark.cluster
def test_two_renders_are_alike():
    assert render() == render()


def teams_values():
    """The values that the manual gives for a shared fleet."""
    page = (CHECKOUT / "docs/kubernetes.md").read_text()
    return yaml.safe_load(re.search(r"```yaml\n(aliases:.*?)```", page, re.DOTALL)[1])


@pytest.mark.cluster
def test_aliases_reach_the_routers_whatever_their_names_and_new_weights_replace_no_pod(tmp_path):
    odd = {'gpt-4.1 "<é>"': {"org/model.v2": 0.5, "b": 1500000}}
    objects = render(aliases=teams_values()["aliases"] | odd)
    (tmp_path / "aliases.toml").write_text(objects["ConfigMap", "kvroute-aliases"]["data"]["aliases.toml"])
    aliases = AliasFile(str(tmp_path / "aliases.toml")).current()
    assert aliases.matching("claude-x") == {"coder-v1": 0.9, "coder-v2": 0.1}
    assert aliases.named['gpt-4.1 "<é>"']["org/model.v2"] == pytest.approx(1 / 3_000_001)
    assert pod_of(objects, "router") == pod_of(render(aliases={"coder": "coder-v2"}), "router")


@pytest.mark.cluster
def test_the_http_route_leads_to_the_routers_and_outlasts_a_wait_in_their_queue():
    objects = render(**teams_values(), router={"service": {"port": 80}})
    [rule] = objects["HTTPRoute", "kvroute-router"]["spec"]["rules"]
    [backend], [port] = rule["backendRefs"], objects["Service", "kvroute-router"]["spec"]["ports"]
    assert (backend, rule["timeouts"]) == (
        {"name": "kvroute-router", "port": port["port"]},
        {"request": "1h"},
    )
    assert ("HTTPRoute", "kvroute-router") not in render()


@pytest.mark.cluster
def test_pods_listen_on_both_families_and_routers_drain_for_as_long_as_by_default():
    own, fronting = render(), render(engines={"service": "vllm", "apiKeySecret": "key"})
    for pod in pod_of(own, "worker"), pod_of(fronting, "sidecar"):
        assert settings_of(pod).metrics.worker_metrics_host == "::"
    router = settings_of(pod := pod_of(fronting, "router")).router
    assert router.http.http_host == "::" and router.http.api_keys
    assert router.drain_timeout >= read_command(["router", "--nats=nats://a"], {}).router.drain_timeout
    assert pod["spec"]["terminationGracePeriodSeconds"] >= router.drain_delay + router.drain_timeout + 5


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("limits", "others", "devices"),
    [
        ({"memory": "1Gi", "nvidia.com/gpu": 0}, {}, "auto"),
        ({"nvidia.com/gpu": 2}, {}, "cuda"),
        ({"nvidia.com/mig-1g.10gb": "1"}, {}, "cuda"),
        ({"nvidia.com/gpu": 2}, {"args": ["--devices", "cuda:1"]}, "cuda:1"),
        ({"nvidia.com/gpu": 2}, {"env": [{"name": "KVROUTE_DEVICES", "value": "cuda:1"}]}, "cuda:1"),
    ],
)
def test_a_worker_that_is_given_a_gpu_must_use_it(limits, others, devices):
    objects = render(workers={"engine": "torch", "resources": {"limits": limits}, **others})
    assert settings_of(pod_of(objects, "worker")).worker.torch.devices == devices


@pytest.mark.cluster
@pytest.mark.parametrize(
    "values",
    [
        {"router": {"args": ["--router-peer-pull"]}},
        {"router": {"env": [{"name": "KVROUTE_ROUTER_PEER_PULL", "value": "true"}]}},
        {"workers": {"args": ["--disaggregation-mode", "prefill"]}},
    ],
)
def test_workers_open_a_transfer_port_only_for_a_split_or_a_pull_and_only_to_workers(values):
    assert not settings_of(pod_of(render(), "worker")).worker.advertise_host
    objects = render(**values)
    worker, router = (pod_of(objects, each)["metadata"]["labels"] for each in ("worker", "router"))
    policy = objects["NetworkPolicy", "kvroute-worker"]
    assert settings_of(pod_of(objects, "worker")).worker.advertise_host
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= worker.items()
    assert admits(policy, "ours", worker | {"app.kubernetes.io/instance": "decoders"}, 40000)
    assert not admits(policy, "ours", router, 40000) and not admits(policy, "theirs", worker, 40000)
    assert admits(policy, "monitoring", {}, "http")


@pytest.mark.cluster
def test_the_engines_policy_keeps_their_event_ports_from_everyone_else():
    engine, scraper = {"app": "vllm"}, {"app": "prometheus"}
    objects = render(
        engines={"service": "vllm", "namespace": "ml"},
        networkPolicy={
            "engines": {"podLabels": engine, "clients": [{"podSelector": {"matchLabels": scraper}}]}
        },
    )
    [policy] = [each for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    sidecar, router = (pod_of(objects, each)["metadata"]["labels"] for each in ("sidecar", "router"))
    assert (policy["metadata"]["namespace"], policy["spec"]["podSelector"]) == ("ml", {"matchLabels": engine})
    for namespace, labels, ports in (
        ("ours", sidecar, [8000, 5557]),
        ("ml", engine, [8000, 5557]),
        ("ours", router, [8000]),
        ("ml", scraper, [8000]),
        ("ml", sidecar, []),
        ("ours", {}, []),
    ):
        assert [port for port in (8000, 5557) if admits(policy, namespace, labels, port)] == ports


@pytest.mark.cluster
@pytest.mark.parametrize(("port", "used"), [("", 8000), (8100, 8100)])
def test_a_second_service_holds_the_engines_that_prefill_and_routers_reach_them(port, used):
    objects = render(
        engines={"service": "decode", "namespace": "ml", "prefill": {"service": "prefill", "port": port}},
        networkPolicy={"engines": {"podLabels": {"app": "vllm"}}},
    )
    settings = settings_of(pod_of(objects, "sidecar")).worker
    assert settings.engine_discovery == ("k8s:ml/decode:8000",)
    assert settings.prefill_discovery == (f"k8s:ml/prefill:{used}",)
    [policy] = [each for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    router = pod_of(objects, "router")["metadata"]["labels"]
    assert {each for each in (8000, 8100, 5557) if admits(policy, "ours", router, each)} == {8000, used}


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("values", "replicas", "cpu", "memory"),
    [
        ({}, 2, "250m", "512Mi"),
        ({"engines": {"count": 200}}, 2, "1000m", "3000Mi"),
        ({"engines": {"count": 201}}, 4, "670m", "2010Mi"),
        ({"engines": {"count": 1000}}, 11, "1000m", "3000Mi"),
        ({"engines": {"count": 100}, "sidecar": {"enginesEach": 20}}, 11, "250m", "512Mi"),
        ({"engines": {"count": 300}, "sidecar": {"replicas": 7}}, 7, "500m", "1500Mi"),
        ({"engines": {"count": 100}, "sidecar": {"resources": {"requests": {"cpu": 2}}}}, 2, 2, "1500Mi"),
        (
            {"autoscaling": {"enabled": True, "kind": "hpa", "deployment": "vllm", "maxReplicas": 400}},
            *(5, "1000m", "3000Mi"),
        ),
    ],
)
def test_the_sidecars_are_sized_for_the_fleet(values, replicas, cpu, memory):
    objects = render(**values | {"engines": {"service": "vllm", **values.get("engines", {})}})
    assert objects["Deployment", "kvroute-sidecar"]["spec"]["replicas"] == replicas
    [container] = pod_of(objects, "sidecar")["spec"]["containers"]
    assert container["resources"] == {"requests": {"cpu": cpu, "memory": memory}, "limits": {"memory": "4Gi"}}
