"""The mock and the CPU stacks in real containers.

TEST_PREBUILT=1 builds nothing, and runs the images named in ROUTER_IMAGE and CPU_WORKER_IMAGE. TEST_MODEL_DIR
names a model's folder for the CPU workers, in place of a tiny one with random weights.
"""

import asyncio
import json
import os
import shutil
import subprocess

import aiohttp
import pytest
import yaml

from tests.support.compose import compose_command
from tests.support.images import CHECKOUT, DEPLOY, run
from tests.support.ports import free_port
from tests.support.steady_load import SteadyLoad
from tests.support.waiting import eventually

pytestmark = [pytest.mark.containers, pytest.mark.timeout(1800)]
WAIT_S = 400


@pytest.fixture(scope="module")
def engine():
    for program in filter(shutil.which, ("docker", "podman")):
        if subprocess.run([program, "info"], capture_output=True).returncode == 0:
            return program
    pytest.skip("This test needs Docker, or Podman with its API socket in DOCKER_HOST.")


def model_for_containers(folder):
    if not (model := os.environ.get("TEST_MODEL_DIR")):
        from tests.support.tiny_models import make_tiny_model

        model = make_tiny_model(folder / "model")
        run("chmod", "-R", "a+rX", model)
    return model


@pytest.mark.parametrize(("file", "model"), [("compose.mock.yaml", "builtin"), ("compose.yaml", "/weights")])
async def test_a_stack_serves_survives_a_killed_worker_and_stops_cleanly(engine, tmp_path, file, model):
    worker = {}
    if model != "builtin":
        volumes = [f"{model_for_containers(tmp_path)}:{model}:ro"]
        worker = {"volumes": volumes, "environment": {"KVROUTE_NUM_GPU_BLOCKS": 256}}
    (override := tmp_path / "override.yaml").write_text(yaml.safe_dump({"services": {"worker": worker}}))
    address = f"127.0.0.1:{free_port()}"
    variables = {"ROUTER_ADDRESS": address, "WORKERS": "2", "WORKER_THREADS": "1", "MODEL": model}
    variables["WORKLOAD"] = "chat:requests=12,turns=3,pause=0.2,output=8"
    files = ("--project-name=kvroute-test", "-f", DEPLOY / file, "-f", override)

    async def compose(*words):
        command = [*compose_command(), *files, *words]
        return await asyncio.to_thread(run, *command, env=os.environ | variables, cwd=CHECKOUT)

    async def containers():
        return [json.loads(line) for line in (await compose("ps", "--all", "--format=json")).splitlines()]

    async def has_two_workers():
        try:
            async with aiohttp.request("GET", f"{url}/admin/workers", headers={"x-api-key": key}) as reply:
                workers = (await reply.json())["workers"]
        except aiohttp.ClientError:
            return False
        return [each["state"] for each in workers] == ["serving"] * 2 and workers

    async def busy_worker():
        return any(each["running_requests"] for each in await has_two_workers() or ())

    try:
        if not os.environ.get("TEST_PREBUILT"):
            await compose("build")
        # Not --wait: Podman calls a slow starter unhealthy at first.
        await compose("up", "--detach", "--no-build", "router")
        url, key = (
            f"http://{address}",
            (await compose("run", "--rm", "-T", "secrets", "key", "admin")).strip(),
        )
        await eventually(has_two_workers, WAIT_S, interval_s=0.5)

        async def are_healthy():
            return all(
                each["Health"] == "healthy" for each in await containers() if each["State"] == "running"
            )

        await eventually(are_healthy, WAIT_S, interval_s=2)
        if model == "builtin":
            assert "Hit rate" in await compose("run", "--rm", "-T", "--no-deps", "loadtest")
        assert "Uid:\t10001" in await compose("exec", "-T", "router", "cat", "/proc/self/status")

        victim = (await compose("ps", "--quiet", "worker")).split()[0]
        async with SteadyLoad(url, clients=4, model=model, key=key) as load:
            await eventually(busy_worker, WAIT_S, interval_s=0.2)
            await asyncio.to_thread(run, engine, "kill", victim)
            served = load.served
            await eventually(lambda: load.served >= served + 8 or load.failures, WAIT_S)
        async with aiohttp.request("GET", f"{url}/admin/requests", headers={"x-api-key": key}) as reply:
            moves = [move for each in (await reply.json())["requests"] for move in each["migrations"]]
        assert moves
        print(f"{file}: {load.served} streams with no error; the moves were {moves}.")

        await asyncio.to_thread(run, engine, "start", victim)
        await eventually(has_two_workers, WAIT_S, interval_s=0.5)
        await compose("stop")
        ended = {each["Name"]: each["ExitCode"] for each in await containers() if each["Service"] != "nats"}
        assert len(ended) == 4 and not any(ended.values()), ended
        log = await compose("logs")
        assert "Traceback" not in log and key not in log
    except BaseException:
        print(await compose("logs", "--tail=40"))
        raise
    finally:
        await compose("down", "--volumes", "--timeout=0")
