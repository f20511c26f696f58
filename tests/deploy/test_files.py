"""What every compose file must hold to, including those that cannot run without a GPU."""

import importlib
import re

import pytest

from kvroute.flags import options_of
from tests.support.compose import Spec, copy_deploy, grace_s, read_services
from tests.support.images import CHECKOUT, DEPLOY, read_command, read_stages
from tests.support.processes import Deployment

FILES = sorted(path.name for path in DEPLOY.glob("*.yaml") if path.name != "compose.override.yaml")


@pytest.fixture(scope="module", params=FILES)
def services(request, tmp_path_factory):
    """Reading them is `docker compose config`, which fails on a bad file."""
    return read_services(
        copy_deploy(tmp_path_factory.mktemp("files")) / request.param, "--profile", "monitoring"
    )


def settings_of(service):
    """As the command itself reads them. None for other programs."""
    spec = Spec(service)
    return read_command(spec.command, spec.variables) if spec.entrypoint == ["kvroute"] else None


def test_every_variable_is_one_that_a_command_reads(services):
    commands = [
        importlib.import_module(f"kvroute.commands.{name}") for name in ("router", "worker", "status")
    ]
    known = {
        name for command in commands for option in options_of(command.Settings) for name in option.variables
    }
    given = {
        name for each in services.values() for name in Spec(each).variables if name.startswith("KVROUTE_")
    }
    assert given and given <= known


def test_servers_can_be_reached_from_other_containers_and_have_time_to_drain(services):
    for name, service in services.items():
        settings = settings_of(service)
        if name == "router":
            router = settings.router
            assert router.http.http_host == "::" and router.http.api_keys
            assert grace_s(service) >= router.drain_delay + router.drain_timeout + 5
        elif worker := getattr(settings, "worker", None):
            assert settings.metrics.worker_metrics_host == "::"
            assert "workers" in service["networks"]["default"]["aliases"]
            assert grace_s(service) >= worker.drain_timeout_s + 5
            has_torch = service["build"]["target"] == "worker"
            assert has_torch == (worker.engine == "torch") or name == "light-worker"
            assert ("ADVERTISE_OWN_ADDRESS" in service["environment"]) == (name == "prefill")
        elif name.startswith("vllm"):
            flags = dict(word.partition("=")[::2] for word in service["command"])
            assert 0 < int(flags["--shutdown-timeout"]) <= grace_s(service) - 5


def test_a_worker_that_is_given_gpus_finds_gkes_driver_and_never_serves_on_the_cpu(deploy):
    worker = read_services(deploy / "compose.gpu.yaml")["worker"]
    assert "/usr/local/nvidia/lib64" in Spec(worker).variables["LD_LIBRARY_PATH"].split(":")
    assert settings_of(worker).worker.torch.devices == "cuda"


def test_servers_rotate_their_logs_and_ours_have_a_health_check_that_any_image_format_keeps(services):
    for service in services.values():
        assert service["logging"] == {"driver": "json-file", "options": {"max-size": "20m"}}
        if "restart" in service:
            assert "stop_grace_period" in service
            assert "build" not in service or service["healthcheck"]["start_period"] == "30m0s"


def test_each_service_builds_under_a_name_of_its_own_which_says_what_is_in_it(services):
    built = [each for each in services.values() if "build" in each]
    assert len({each["image"] for each in built}) == len(built)
    for each in built:
        is_for_cpus = "TORCH_INDEX_URL" in each["build"]["args"]
        assert is_for_cpus == (each["image"] in ("kvroute-worker-cpu", "kvroute-worker-prefill"))
        assert (each["build"]["target"] == "worker") == (is_for_cpus or each["image"] == "kvroute-worker")


def test_only_the_router_and_grafana_are_published_and_only_on_loopback(services):
    published = {(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", [])}
    assert published == {(name, "127.0.0.1") for name in ("router", "grafana") if name in services}


def test_each_secret_reaches_only_the_services_that_need_it(services):
    needs = {"keys": {"router", "loadtest"}, "metrics-key": {"prometheus"}, "grafana-password": {"grafana"}}
    for name, service in services.items():
        for mount in service.get("volumes", []):
            if mount["target"].startswith("/secrets") and name != "secrets":
                assert mount["read_only"] and name in needs.get(mount["source"], {name})


@pytest.mark.parametrize("target", ["router", "worker"])
def test_images_run_as_a_user_who_owns_their_volumes(deploy, target):
    stage = read_stages()[target]
    user = stage.all("USER")[-1].partition(":")[0]
    [owned] = re.findall(rf"install -d -o {user} .*", " ".join(stage.all("RUN")))
    assert int(user) > 0
    for service in read_services(deploy / "compose.yaml").values():
        if "build" in service:
            volumes = {mount["target"] for mount in service["volumes"] if mount["type"] == "volume"}
            assert volumes <= set(owned.split())


async def test_a_nats_user_confined_as_the_manual_says_runs_its_own_fleet_and_no_other(make_nats, tmp_path):
    [config] = re.findall(r"```conf\n(.*?)```", (CHECKOUT / "docs/operations.md").read_text(), re.DOTALL)
    nats = make_nats(f'BLUE_PASSWORD: "secret"\n{config}').start()
    with Deployment(tmp_path, nats.url.replace("//", "//blue:secret@")) as deployment:
        router = deployment.router("--namespace", "blue")
        deployment.worker("--engine", "echo", "--namespace", "blue")
        await deployment.worker("--engine", "echo", "--namespace", "green").says("permissions violation", 60)
        await deployment.ready(router, 1)
        await deployment.ask(router, model="echo", messages=[{"role": "user", "content": "Hello!"}])
        await deployment.check(router)
        assert "violation" not in router.log
