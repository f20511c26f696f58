"""A compose file without Docker: each container is a process with its own folder and loopback ports."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import aiohttp
import psutil
import yaml

from tests.support.images import CHECKOUT, DEPLOY, need, read_stages, run, under
from tests.support.nats_server import free_port
from tests.support.processes import START_TIMEOUT_S, Process
from tests.support.waiting import eventually

_ADDRESS = re.compile(r"(?<![\w.-])([a-z][\w-]*|0\.0\.0\.0|127\.0\.0\.1):(\d{4})\b")
_OWN_HOSTS = ("0.0.0.0", "127.0.0.1")


def compose_command():
    plugin = (
        shutil.which("docker")
        and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    return ["docker", "compose"] if plugin else [need("docker-compose")]


def read_services(path, *flags, **variables):
    """As Compose itself resolves them, with none of the caller's variables."""
    compose = compose_command()
    environment = {name: os.environ.get(name, "") for name in ("PATH", "HOME")} | variables
    return json.loads(run(*compose, "-f", path, *flags, "config", "--format", "json", env=environment))[
        "services"
    ]


def copy_deploy(folder):
    """Without any settings of the user's own."""
    ignore = shutil.ignore_patterns(*(DEPLOY / ".gitignore").read_text().split())
    return Path(shutil.copytree(DEPLOY, folder / "deploy", ignore=ignore))


class Spec:
    """A service's command, variables and health check, over those of its image."""

    def __init__(self, service):
        self.stage = read_stages()[service["build"]["target"]] if "build" in service else None
        entrypoint, command, self.health, self.variables = [], [], None, {}
        if self.stage:
            entrypoint, command, self.health = map(self.stage.words, ("ENTRYPOINT", "CMD", "HEALTHCHECK"))
            self.variables = self.stage.variables("ENV")
        if service.get("entrypoint"):
            entrypoint, command = service["entrypoint"], []
        self.entrypoint, self.command = entrypoint, service.get("command") or command
        self.variables |= {
            name: text for name, text in service.get("environment", {}).items() if text is not None
        }
        if check := service.get("healthcheck"):
            self.health = None if check.get("disable") else check["test"][1:]


class Container:
    def __init__(self, project, name, number):
        self.project, self.name, self.service = project, name, project.services[name]
        self.names = [name, *((self.service.get("networks", {}).get("default") or {}).get("aliases", []))]
        self.spec = Spec(self.service)
        self.root = project.folder / f"{name}-{number}"
        self.process, self._ports = None, {}

    def port(self, inside):
        return self._ports.setdefault(int(inside), free_port())

    def url(self, inside):
        return f"http://127.0.0.1:{self.port(inside)}"

    def translate(self, text):
        def move(match):
            owner = self if match[1] in _OWN_HOSTS else self.project.resolve(match[1])[0]
            return f"127.0.0.1:{owner.port(match[2])}"

        text = "127.0.0.1" if text == "::" else text
        return under(self.root, _ADDRESS.sub(move, text)).replace("0.0.0.0", "127.0.0.1")

    def create(self):
        programs = self.root / "usr/local/bin"
        programs.mkdir(parents=True)
        (programs / "python3").symlink_to(Path(sys.executable).resolve())
        # The container's own address.
        (programs / "hostname").write_text("#!/bin/sh\necho 127.0.0.1 ::1\n")
        (programs / "hostname").chmod(0o755)
        for stage, source, target in self.spec.stage.copies() if self.spec.stage else ():
            if stage:
                self._connection(self.project.venv, target)
            else:
                self._copy(CHECKOUT / source, target)
        for mount in self.service.get("volumes", []):
            if mount["type"] == "bind":
                self._copy(Path(mount["source"]), mount["target"])
            else:
                self._connection(self.project.volume(mount["source"]), mount["target"])

    def _connection(self, source, target):
        path = self.root / target.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(source)

    def _copy(self, source, target):
        for file in [source] if source.is_file() else filter(Path.is_file, source.iterdir()):
            path = self.root / target.lstrip("/") / file.relative_to(source)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = self.translate(file.read_text())
            path.write_text(self._without_dns(text) if file.name == "prometheus.yaml" else text)
            shutil.copymode(file, path)

    def _without_dns(self, text):
        """With the targets that Docker's DNS would give, and quicker."""
        config = yaml.safe_load(text)
        config["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        for job in config["scrape_configs"]:
            targets = [
                f"127.0.0.1:{container.port(lookup['port'])}"
                for lookup in job.pop("dns_sd_configs")
                for name in lookup["names"]
                for container in self.project.resolve(name)
            ]
            job["static_configs"] = [{"targets": targets}]
        return yaml.safe_dump(config)

    def _options(self, words):
        variables = {
            name: str(self.port(text)) if name.endswith("_PORT") else self.translate(text)
            for name, text in self.spec.variables.items()
        }
        variables |= {
            "PATH": f"{self.root}/usr/local/bin:{os.defpath}",
            "HOME": str(self.root),
            "HF_HUB_OFFLINE": "1",
        }
        program = words[0] if self.spec.stage else need(words[0])
        return [program, *map(self.translate, words[1:])], {"env": variables, "cwd": self.root}

    def start(self):
        command, options = self._options([*self.spec.entrypoint, *self.spec.command])
        self.process = Process(command, self.root / "log", **options)

    async def exec(self, *words):
        command, options = self._options(words)
        return await asyncio.to_thread(
            subprocess.run, command, capture_output=True, text=True, timeout=60, **options
        )

    async def counter(self, name):
        """From a worker's metrics."""
        async with aiohttp.request("GET", f"{self.url(9400)}/metrics") as response:
            return sum(map(float, re.findall(rf"^{name}\S* (\S+)$", await response.text(), re.MULTILINE)))

    async def is_healthy(self):
        if self.process.popen.poll() is not None:
            raise RuntimeError(f"{self.name} has ended:\n{self.process.log}")
        if healthy := (await self.exec(*self.spec.health)).returncode == 0:
            return healthy
        # Each check is a process, and would take the CPU from the one that it waits for.
        await asyncio.sleep(0.25)
        return False

    async def reaches(self, condition):
        if condition == "service_healthy":
            await eventually(self.is_healthy, START_TIMEOUT_S)
        elif condition == "service_completed_successfully":
            assert await self.process.exit_status(START_TIMEOUT_S) == 0, self.process.log


class Project:
    def __init__(self, folder, path, *flags, venv=Path(sys.prefix), **variables):
        self.folder, self.venv = folder, venv
        self.services = read_services(path, *flags, **variables)
        self.containers = [
            Container(self, name, number)
            for name, service in self.services.items()
            for number in range(service.get("deploy", {}).get("replicas", 1))
        ]
        self._started = []

    def resolve(self, name):
        found = [container for container in self.containers if name in container.names]
        assert found, f"No service is called {name}."
        return found

    def __getitem__(self, name):
        return self.resolve(name)[0]

    def volume(self, name):
        path = self.folder / "volumes" / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    def skip(self, name):
        """The test stands in for this service."""
        self._started.append(name)

    async def start(self, *names):
        for name in names:
            if name in self._started:
                continue
            for other, dependency in self.services[name].get("depends_on", {}).items():
                await self.start(other)
                for container in self.resolve(other):
                    await container.reaches(dependency["condition"])
            self._started.append(name)
            for container in self.resolve(name):
                container.create()
                container.start()

    async def up(self, *names):
        """`docker compose up --wait`"""
        await self.start(*names or self.services)
        for container in self._running():
            if container.spec.health:
                await container.reaches("service_healthy")
                sockets = psutil.Process(container.process.popen.pid).net_connections()
                assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

    async def stop(self):
        """`docker compose stop`: SIGTERM, dependents first. Ours must end cleanly in their grace period."""
        for name in reversed(self._started):
            running = [
                each for each in self.resolve(name) if each.process and each.process.popen.poll() is None
            ]
            for container in running:
                container.process.signal(signal.SIGTERM)
            for container in running:
                status = await container.process.exit_status(grace_s(container.service))
                assert status == 0 or not container.spec.stage, container.process.log

    async def secrets(self, *arguments):
        """`docker compose run secrets ...`"""
        return await self["secrets"].exec(*self["secrets"].spec.entrypoint, *arguments)

    async def key(self, tenant="admin"):
        result = await self.secrets("key", tenant)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    @property
    def url(self):
        """The router's published port."""
        return self["router"].url(self.services["router"]["ports"][0]["target"])

    async def call(self, path, key=None, body=None):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        method = "GET" if body is None else "POST"
        async with aiohttp.request(method, self.url + path, headers=headers, json=body) as response:
            return response.status, await response.json()

    async def sees_workers(self, count):
        key = await self.key()

        async def states():
            workers = (await self.call("/admin/workers", key))[1]["workers"]
            assert [(each["state"], each["index"]) for each in workers] == [("serving", "exact")] * count
            return workers

        return await eventually(states)

    def _running(self):
        return [container for container in self.containers if container.process]

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        for container in self._running():
            container.process.kill()
        logs = [container.process.log for container in self._running()]
        if error_type is not None:
            print(*logs, sep="\n")
            return
        secrets = [*self.volume("keys").glob("*.key"), *self.volume("bus").glob("token")]
        for forbidden in ("Traceback", *(path.read_text() for path in secrets)):
            assert not [log for log in logs if forbidden in log]


def grace_s(service):
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", service.get("stop_grace_period", "10s")).groups("0")
    return 60 * int(minutes) + int(seconds)
