"""Stands in for the container runtime. A Pod is a process with its own network and a read-only root."""

import asyncio
import base64
import os
import secrets
import signal
import sys
from pathlib import Path

import aiohttp
import psutil

from tests.support.cluster.control_plane import BRIDGE, HOST, PORT, as_ipv6
from tests.support.images import CHECKOUT, DEPLOY, need, read_stages, run
from tests.support.processes import KVROUTE, Process
from tests.support.stand_in_engine import StandInEngine
from tests.support.steady_load import Pace
from tests.support.waiting import eventually

ENGINE_IMAGE = "stand-in-engine"
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_LISTEN = "0A"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys")


def sandbox(node, namespace, mounts=(), user=10001):
    """The words that go before a command, which then sees the cluster's DNS and the images' `kvroute`."""
    resolver = node.folder / f"{namespace}.resolv.conf"
    if not resolver.exists():
        resolver.write_text(f"nameserver {HOST}\nsearch {namespace}.svc.cluster.local\n")
    # The interpreter, the packages and the test's own files may lie below a mount, such as /tmp.
    ours = {CHECKOUT, node.shared, sys.prefix, sys.base_prefix, *filter(os.path.isabs, sys.path)}
    binds = [
        *(("--ro-bind-try", path, path) for path in _SYSTEM),
        *mounts,
        *(("--ro-bind-try", path, path) for path in sorted(map(str, ours))),
        ("--ro-bind", resolver, Path("/etc/resolv.conf").resolve()),
        ("--ro-bind", KVROUTE, "/opt/venv/bin/kvroute"),
        ("--ro-bind", DEPLOY / "image/kvroute", "/opt/entrypoint"),
    ]
    words = [need("bwrap"), "--unshare-user", "--uid", user, "--dev", "/dev", "--proc", "/proc"]
    return [*words, *(word for bind in binds for word in bind), "--remount-ro", "/", "--chdir", "/"]


class Pod:
    def __init__(self, node, manifest, address):
        self.node, self.spec, self.address = node, manifest["spec"], address
        self.name, self.namespace = manifest["metadata"]["name"], manifest["metadata"]["namespace"]
        self.api = f"/api/v1/namespaces/{self.namespace}"
        [self.container] = self.spec["containers"]
        self.is_deleted = asyncio.Event()
        # By time.monotonic().
        self.ready_at = None


class EnginePod(Pod):
    """A stand-in for vLLM, in the test's own process. It stops as a crash would, after its preStop sleep."""

    engine = None

    async def start(self):
        run("ip", "address", "add", f"{self.address}/32", "dev", BRIDGE)
        self.engine = StandInEngine("vllm", root=self.node.model)
        self.engine.host, self.engine.port, self.engine.generating = self.address, 8000, Pace(0.25)
        # The first imports transformers, which two threads must not do at once.
        async with self.node.starting_engine:
            await self.engine.start()

    async def is_ready(self):
        return True

    async def terminate(self):
        await asyncio.sleep(self.container["lifecycle"]["preStop"]["sleep"]["seconds"])

    async def remove(self):
        await self.engine.stop()
        run("ip", "address", "del", f"{self.address}/32", "dev", BRIDGE)


class ProcessPod(Pod):
    process = _network = _token_owner = None
    was_killed = False

    async def start(self):
        self.folder = self.node.folder / self.name
        self.folder.mkdir()
        self._network = Process(["unshare", "--net", "sleep", "infinity"], self.folder / "network.log")
        pid, link = str(self._network.popen.pid), f"pod{self.address.rpartition('.')[2]}"
        await eventually(lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        veth = ("type", "veth", "peer", "name", "eth0", "netns", pid)
        run("ip", "link", "add", "name", link, "master", BRIDGE, "up", *veth)
        steps = ("link set lo up", "link set eth0 up", f"address add {self.address}/24 dev eth0")
        steps += (f"address add {as_ipv6(self.address)}/64 dev eth0 nodad",)
        (self.folder / "steps").write_text("\n".join([*steps, f"route add default via {HOST}\n"]))
        run(*inside, "ip", "-batch", self.folder / "steps")

        mounts = [await self._mount(each) for each in self.container["volumeMounts"]]
        command = ["sh", "/opt/entrypoint", *self.container.get("args", [])]
        if (words := self.container.get("command")) and (DEPLOY / "image" / words[0]).exists():
            command = [sys.executable, DEPLOY / "image" / words[0], *self.container["args"]]
        elif words:
            command = [f"/opt/{words[0]}", *words[1:]]
            mounts.append(("--ro-bind", need(words[0]), command[0]))
        user = self.spec["securityContext"]["runAsUser"]
        self._prefix = [*inside, *sandbox(self.node, self.namespace, mounts, user)]
        self._variables = read_stages()["runtime"].variables("ENV") | {
            "PATH": f"{os.defpath}:/usr/sbin",
            "KUBERNETES_SERVICE_HOST": HOST,
            "KUBERNETES_SERVICE_PORT": str(PORT),
            # The images have this user, and this machine does not.
            "USER": "kvroute",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        for variable in self.container.get("env", []):
            self._variables[variable["name"]] = await self._value(variable)
            reference, text = f"$({variable['name']})", self._variables[variable["name"]]
            command = [str(word).replace(reference, text) for word in command]
        self.process = Process([*self._prefix, *command], self.folder / "log", env=self._variables)

    async def kvroute(self, *words, status=0):
        """`kubectl exec POD -- kvroute ...`"""
        command = map(str, [*self._prefix, "sh", "/opt/entrypoint", *words])
        return await asyncio.to_thread(run, *command, env=self._variables, status=status)

    async def is_ready(self):
        assert self.was_killed or self.process.popen.poll() is None, self.process.log
        is_ready = await self._probe("readinessProbe")
        assert not is_ready or self.ready_at or await self._probe("livenessProbe")
        return is_ready

    def listening_ports(self):
        tables = (Path(f"/proc/{self._network.popen.pid}/net", name).read_text() for name in ("tcp", "tcp6"))
        rows = [line.split() for table in tables for line in table.splitlines()[1:]]
        return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTEN}

    def kill(self):
        self.was_killed = True
        self.process.kill()

    async def terminate(self):
        if self.was_killed:
            return
        [program] = psutil.Process(self.process.popen.pid).children()
        program.send_signal(signal.SIGTERM)
        status = await self.process.exit_status(self.spec["terminationGracePeriodSeconds"])
        assert status == 0 or "command" in self.container or not self.ready_at, self.process.log

    async def remove(self):
        for process in filter(None, (self.process, self._network)):
            process.kill()

    async def replace_token(self):
        """Returns the former token, which the API server soon refuses."""
        call, path = self.node.plane.call, self.folder / "account/token"
        former, former_owner = path.exists() and path.read_text(), self._token_owner
        owner = {"kind": "Secret", "apiVersion": "v1", "name": f"token-{secrets.token_hex(4)}"}
        self._token_owner = f"{self.api}/secrets/{owner['name']}"
        await call("POST", f"{self.api}/secrets", {"metadata": {"name": owner["name"]}})
        account = f"{self.api}/serviceaccounts/{self.spec['serviceAccountName']}/token"
        granted = await call("POST", account, {"spec": {"boundObjectRef": owner}})
        path.with_name("next").write_text(granted["status"]["token"])
        path.with_name("next").replace(path)
        if former_owner:
            await call("DELETE", former_owner)
        return former

    async def _probe(self, kind):
        probe = self.container[kind].get("httpGet") or self.container[kind]["tcpSocket"]
        port = next(
            each["containerPort"] for each in self.container["ports"] if each["name"] == probe["port"]
        )
        # Only the Pod's first address is probed, and that may be of either family.
        host = f"[{as_ipv6(self.address)}]" if kind == "livenessProbe" else self.address
        try:
            if "path" not in probe:
                (await asyncio.open_connection(host.strip("[]"), port))[1].close()
                return True
            async with aiohttp.request("GET", f"http://{host}:{port}{probe['path']}") as reply:
                return reply.status == 200
        except (aiohttp.ClientError, OSError):
            return False

    async def _secret(self, name):
        entries = (await self.node.plane.call("GET", f"{self.api}/secrets/{name}"))["data"]
        return {key: base64.b64decode(text).decode() for key, text in entries.items()}

    async def _value(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return (await self._secret(name))[key]
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self.address
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return self.name
        return variable["value"]

    async def _mount(self, mount):
        volume = next(each for each in self.spec["volumes"] if each["name"] == mount["name"])
        folder = self.folder / ("account" if mount["mountPath"] == _ACCOUNT else mount["name"])
        if claim := volume.get("persistentVolumeClaim"):
            folder = self.node.shared / claim["claimName"]
        (folder := folder / mount.get("subPath", "")).mkdir(parents=True, exist_ok=True)
        if "secret" in volume:
            for key, text in (await self._secret(volume["secret"]["secretName"])).items():
                (folder / key).write_text(text)
        elif "configMap" in volume:
            stored = await self.node.plane.call("GET", f"{self.api}/configmaps/{volume['configMap']['name']}")
            for key, text in stored["data"].items():
                (folder / key).write_text(text)
        elif mount["mountPath"] == _ACCOUNT:
            (folder / "ca.crt").write_bytes(self.node.plane.authority.read_bytes())
            await self.replace_token()
        return "--ro-bind" if mount.get("readOnly") else "--bind", folder, mount["mountPath"]
