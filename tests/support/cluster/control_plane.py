"""A real Kubernetes control plane: etcd, the API server with RBAC and admission, and the controllers."""

import asyncio
import itertools
import json
import secrets
import socket
import ssl
import subprocess
from contextlib import asynccontextmanager

import aiohttp
import pytest
import yaml

from tests.support.images import need, run
from tests.support.processes import START_TIMEOUT_S, Process
from tests.support.waiting import eventually

# Kubernetes refuses endpoints on loopback, so the Pods are on a bridge with this network.
NETWORK, BRIDGE = "10.99.0", "pods"
HOST, PORT = f"{NETWORK}.1", 6443
ETCD = "http://127.0.0.1:2379"
_CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount,garbagecollector,disruption,job"


def as_ipv6(address):
    """The second address of a host on the bridge."""
    return f"fd99::{address.rpartition('.')[2]}"


class ControlPlane:
    def __init__(self, folder):
        self.folder, self._token = folder, secrets.token_hex(16)
        self.kubeconfig, self.authority = folder / "kubeconfig", folder / "apiserver.crt"
        self._processes, self._tls, self._numbers = {}, None, itertools.count()

    async def start(self):
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            pytest.fail("These tests need a network namespace of their own. Run them with make test-deploy.")
        run("ip", "link", "set", "lo", "up")
        run("ip", "link", "add", "name", BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge")
        run("ip", "address", "add", f"{HOST}/24", "dev", BRIDGE)
        run("ip", "address", "add", f"{as_ipv6(HOST)}/64", "dev", BRIDGE, "nodad")
        run("ip", "route", "add", "default", "dev", BRIDGE)
        run("openssl", "genrsa", "-out", self.folder / "accounts.key", "2048")
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{HOST}:{PORT}", "certificate-authority": self.authority.name}
        config = {
            "current-context": "here",
            "contexts": [{"name": "here", "context": {"cluster": "here", "user": "admin"}}],
            "clusters": [{"name": "here", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": self._token}}],
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))
        self._run("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        await self._start_api_server()
        self._run(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={_CONTROLLERS}",
            *("--leader-elect=false", "--secure-port=0"),
        )
        await self.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "here"}})

    async def _start_api_server(self):
        self._run(
            "kube-apiserver",
            *(f"--etcd-servers={ETCD}", f"--bind-address={HOST}", f"--advertise-address={HOST}"),
            *("--cert-dir=.", "--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            # So that etcd's compaction makes a version too old.
            "--watch-cache=false",
            *("--service-cluster-ip-range=10.98.0.0/24", f"--service-account-issuer=https://{HOST}:{PORT}"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
        )

        async def is_ready():
            try:
                return (await self.request("GET", "/readyz"))[0] == 200
            except (OSError, aiohttp.ClientError):
                return False

        await eventually(is_ready, START_TIMEOUT_S, interval_s=0.5)

    @asynccontextmanager
    async def without_api_server(self):
        self._processes["kube-apiserver"].kill()
        try:
            yield
        finally:
            await self._start_api_server()

    def stop(self):
        for process in self._processes.values():
            process.kill()

    async def request(self, method, path, body=None, token=None):
        if self._tls is None:
            self._tls = ssl.create_default_context(cafile=self.authority)
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"authorization": f"Bearer {token or self._token}", "content-type": f"application/{kind}"}
        url, data = f"https://{HOST}:{PORT}{path}", body and json.dumps(body)
        async with (
            aiohttp.ClientSession(headers=headers) as http,
            http.request(method, url, data=data, ssl=self._tls) as reply,
        ):
            return reply.status, await reply.text()

    async def call(self, method, path, body=None):
        status, text = await self.request(method, path, body)
        if status == 429 or status >= 500:
            raise aiohttp.ClientError(text)
        assert status < 300, text
        return json.loads(text)

    async def tool(self, program, *words, stdin="", may_fail=False):
        """kubectl or helm. Whatever Pod Security would warn of fails it."""
        command = [need(program), f"--kubeconfig={self.kubeconfig}", *map(str, words)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(*command, env={"HOME": str(self.folder)}, **pipes)
        try:
            output, errors = map(bytes.decode, await process.communicate(stdin.encode()))
        finally:
            if process.returncode is None:
                process.kill()
        assert may_fail or (process.returncode == 0 and "PodSecurity" not in errors), errors
        return output

    async def apply(self, *objects):
        await self.tool("kubectl", "apply", "-f", "-", stdin=yaml.safe_dump_all(objects))

    async def new_namespace(self):
        """Under the restricted Pod Security level."""
        name = f"test-{next(self._numbers)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        await self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name

    async def forget_history(self):
        """A watch from any version that was given out before then gets 410."""
        for _ in range(2):
            change = {"metadata": {"labels": {"change": str(next(self._numbers))}}}
            await self.call("PATCH", "/api/v1/nodes/here", change)
        async with aiohttp.ClientSession(ETCD, raise_for_status=True) as http:
            async with http.post("/v3/maintenance/status", json={}) as reply:
                revision = (await reply.json())["header"]["revision"]
            await http.post("/v3/kv/compaction", json={"revision": revision})

    def _run(self, program, *flags):
        log = self.folder / f"{program}.log"
        self._processes[program] = Process([need(program), *flags], log, cwd=self.folder)
