"""Stands in for the scheduler, the kubelet and kube-proxy, and feeds dnsmasq as the cluster's DNS."""

import asyncio
import itertools
import random
import signal
import time
from contextlib import suppress

import aiohttp

from tests.support.cluster.control_plane import BRIDGE, HOST, NETWORK
from tests.support.cluster.pods import ENGINE_IMAGE, EnginePod, ProcessPod
from tests.support.images import need, run
from tests.support.processes import START_TIMEOUT_S, Process
from tests.support.stand_in_engine import write_byte_model

_POLL_S = 0.3
_HOSTS = itertools.count(2)
# While a test restarts it.
_API_IS_AWAY = (aiohttp.ClientError, OSError)


class Node:
    """Runs the Pods of one namespace. Every Pod sees the folder `shared`, where claims' volumes lie too."""

    def __init__(self, plane, namespace, folder):
        self.plane, self.namespace, self.folder, self.shared = plane, namespace, folder, folder / "shared"
        (self.shared / "byte-model").mkdir(parents=True)
        self.model = write_byte_model(self.shared / "byte-model")
        # By uid: all that it has run, and those that still exist.
        self.past, self.pods = {}, {}
        # By Service: its address, and those of its ready Pods with their port.
        self.addresses, self.endpoints = {}, {}
        self.starting_engine = asyncio.Lock()
        self._tasks, self._servers = [], []

    async def __aenter__(self):
        (hosts := self.folder / "hosts").touch()
        flags = ("--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--local=/#/")
        listening = (f"--listen-address={HOST}", "--bind-interfaces", f"--addn-hosts={hosts}")
        self.dns = Process([need("dnsmasq"), *flags, *listening], self.folder / "dnsmasq.log")
        await self.dns.says("started")
        self._tasks.append(asyncio.create_task(self._follow()))
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        results = await asyncio.gather(*self._tasks, return_exceptions=True)
        for server in self._servers:
            server.close()
        self.dns.kill()
        for error in results:
            if isinstance(error, Exception):
                raise error
        for pod in self.past.values():
            if isinstance(pod, ProcessPod) and pod.process:
                assert "Traceback" not in pod.process.log, pod.process.log

    async def unless_broken(self, awaitable):
        """So that a Pod that cannot start fails the test at once."""
        task = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
                for each in self._tasks:
                    if each.done():
                        each.result()
            return task.result()
        finally:
            task.cancel()

    def running(self, prefix):
        """Those that have been ready and are not being deleted."""
        pods = [pod for pod in self.pods.values() if pod.ready_at and not pod.is_deleted.is_set()]
        return [pod for pod in pods if pod.name.startswith(prefix)]

    async def _follow(self):
        while True:
            with suppress(*_API_IS_AWAY):
                await self._follow_pods()
                await self._follow_services()
            await asyncio.sleep(_POLL_S)

    async def _list(self, kind, group="api/v1"):
        return (await self.plane.call("GET", f"/{group}/namespaces/{self.namespace}/{kind}"))["items"]

    async def _follow_pods(self):
        for manifest in await self._list("pods"):
            if (uid := manifest["metadata"]["uid"]) not in self.past:
                kind = EnginePod if manifest["spec"]["containers"][0]["image"] == ENGINE_IMAGE else ProcessPod
                self.past[uid] = self.pods[uid] = kind(self, manifest, f"{NETWORK}.{next(_HOSTS)}")
                self._tasks.append(asyncio.create_task(self._run(uid, self.pods[uid])))
            if "deletionTimestamp" in manifest["metadata"]:
                self.past[uid].is_deleted.set()

    async def _run(self, uid, pod):
        path, reported = f"{pod.api}/pods/{pod.name}", None
        binding = {"metadata": {"name": pod.name}, "target": {"kind": "Node", "name": "here"}}
        if (await self.plane.request("POST", f"{path}/binding", binding))[0] >= 300:
            # Deleted before it was scheduled.
            del self.pods[uid]
            return
        try:
            await pod.start()
            if pod.spec["restartPolicy"] != "Always":
                assert await pod.process.exit_status(START_TIMEOUT_S) == 0, pod.process.log
                await self.plane.call("PATCH", f"{path}/status", {"status": {"phase": "Succeeded"}})
                del self.pods[uid]
                return
            while not pod.is_deleted.is_set():
                if (is_ready := await pod.is_ready()) != reported:
                    conditions = [{"type": "Ready", "status": str(is_ready)}]
                    status = {"phase": "Running", "podIP": pod.address, "conditions": conditions}
                    with suppress(*_API_IS_AWAY):
                        reported_at = time.monotonic()
                        await self.plane.call("PATCH", f"{path}/status", {"status": status})
                        reported, pod.ready_at = is_ready, pod.ready_at or (is_ready and reported_at)
                with suppress(TimeoutError):
                    await asyncio.wait_for(pod.is_deleted.wait(), 1.0)
            await pod.terminate()
        finally:
            await pod.remove()
        await self.plane.call("DELETE", f"{path}?gracePeriodSeconds=0")
        del self.pods[uid]

    async def _follow_services(self):
        endpoints = {}
        for one in await self._list("endpointslices", "apis/discovery.k8s.io/v1"):
            ready = [each["addresses"][0] for each in one["endpoints"] or [] if each["conditions"]["ready"]]
            service = one["metadata"]["labels"]["kubernetes.io/service-name"]
            endpoints.setdefault(service, []).extend((each, one["ports"][0]["port"]) for each in ready)
        self.endpoints, lines = endpoints, []
        for service in await self._list("services"):
            name, address = service["metadata"]["name"], service["spec"]["clusterIP"]
            if address != "None" and self.addresses.get(name) != address:
                run("ip", "address", "replace", f"{address}/32", "dev", BRIDGE)
                port = service["spec"]["ports"][0]["port"]
                proxy = proxy_to(lambda name=name: self.endpoints.get(name, []))
                self._servers.append(await asyncio.start_server(proxy, address, port))
                self.addresses[name] = address
            found = [host for host, _ in endpoints.get(name, [])] if address == "None" else [address]
            lines += [f"{each} {name}.{self.namespace}.svc.cluster.local\n" for each in sorted(found)]
        if (hosts := self.folder / "hosts").read_text() != "".join(lines):
            hosts.with_name("next").write_text("".join(lines))
            hosts.with_name("next").replace(hosts)
            self.dns.signal(signal.SIGHUP)


def proxy_to(endpoints):
    """A handler for a TCP server. Each connection goes to one of `endpoints()`."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def serve(reader, writer):
        with suppress(OSError, IndexError):
            chosen = random.choice(endpoints())
            pod_reader, pod_writer = await asyncio.open_connection(*chosen)
            await asyncio.gather(copy(reader, pod_writer), copy(pod_reader, writer))
        writer.close()

    return serve
