"""One namespace as its operator sees it: helm, kubectl, a Deployment of engines, and the routers' Service."""

import base64
import re

import aiohttp
import yaml

from tests.support.cluster.node import Node
from tests.support.cluster.pods import ENGINE_IMAGE
from tests.support.images import CHART, CHECKOUT
from tests.support.steady_load import SteadyLoad
from tests.support.waiting import eventually

WAIT_S = 120


def manual_flags():
    """The flags of the command with which the manual begins."""
    command = re.search(r"helm install kvroute .*", (CHECKOUT / "docs/kubernetes.md").read_text())[0]
    return re.findall(r"--set=\S+", command.replace("--set ", "--set="))


class Site(Node):
    async def tool(self, program, *words, **options):
        running = self.plane.tool(program, f"--namespace={self.namespace}", *words, **options)
        return await self.unless_broken(running)

    async def until(self, check):
        return await self.unless_broken(eventually(check, WAIT_S, interval_s=0.2))

    async def helm(self, *flags, values=None):
        """Installs or upgrades, and waits until only the new Pods are left."""
        words = ("upgrade", "--install", "kvroute", CHART, "--wait", f"--timeout={WAIT_S}s", "--values=-")
        await self.tool("helm", *words, *flags, stdin=yaml.safe_dump(values or {}))
        await self.find_routers((values or {}).get("keys", {}).get("secret", "kvroute-keys"))

    async def find_routers(self, secret="kvroute-keys"):
        """Waits until every Pod is ready, and reads the routers' address and admin key."""
        await self.until(
            lambda: len(self.running("")) == len(self.pods) and self.endpoints.get("kvroute-router")
        )
        self.url = f"http://{self.addresses['kvroute-router']}:8000"
        stored = await self.plane.call("GET", f"/api/v1/namespaces/{self.namespace}/secrets/{secret}")
        self.key = base64.b64decode(stored["data"]["admin.key"]).decode()

    async def upgrade(self, *flags, values=None):
        """Replaces every Pod of kvroute's own, and no other."""
        before, key = set(self.running("")), self.key
        marks = [f"--set-string={part}.podAnnotations.round=2" for part in ("router", "sidecar", "workers")]
        await self.helm(*flags, *marks, values=values)
        kept = {pod for pod in before if pod.name.startswith(("vllm", "kvroute-nats"))}
        await self.until(lambda: before & set(self.pods.values()) == kept)
        assert self.key == key

    async def uninstall(self):
        await self.tool("helm", "uninstall", "kvroute", "--wait")
        await self.until(lambda: not any(pod.name.startswith("kvroute") for pod in self.pods.values()))
        kinds = "all,secrets,serviceaccounts,roles,rolebindings,pdb,networkpolicies"
        assert not await self.tool("kubectl", "get", kinds, "--selector=app.kubernetes.io/name=kvroute")

    async def get(self, path):
        async with aiohttp.request("GET", self.url + path, headers={"x-api-key": self.key}) as reply:
            return await reply.json()

    def load(self, model="m", clients=8):
        return SteadyLoad(self.url, clients=clients, model=model, key=self.key)

    async def workers(self):
        return (await self.get("/admin/workers"))["workers"]

    async def run_engines(self, count, version="1"):
        """A user's own Deployment and Service. Returns once it is rolled out."""
        container = {
            "name": "vllm",
            "image": ENGINE_IMAGE,
            "args": [version],
            "lifecycle": {"preStop": {"sleep": {"seconds": 4}}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        labels, metadata = {"app": "vllm"}, {"name": "vllm", "namespace": self.namespace}
        pod = {
            "metadata": {"labels": labels},
            "spec": {"containers": [container], "securityContext": security},
        }
        deployment = {"replicas": count, "selector": {"matchLabels": labels}, "template": pod}
        service = {"clusterIP": "None", "selector": labels, "ports": [{"port": 8000}]}
        await self.plane.apply(
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        )
        await self.until(
            lambda: [pod.container["args"] for pod in self.running("vllm")] == [[version]] * count
        )

    async def serves_on_the_engines(self):
        """Each counts once, and has had a request."""

        async def check():
            answer, pods = await self.get("/admin/workers"), self.running("vllm")
            found = sorted((each["engine_url"], each["state"], each["index"]) for each in answer["workers"])
            assert found == sorted((pod.engine.url, "serving", "exact") for pod in pods), answer
            assert not answer["down"] and not answer["failing_sources"], answer
            return all(pod.engine.generating.first_token_at for pod in pods)

        await self.until(check)

    async def churn(self, what):
        """From 2 engines to 6 to 3, and then all replaced."""
        await self.serves_on_the_engines()
        first = set(self.running("vllm"))
        for count, version in ((6, "1"), (3, "1"), (3, "2")):
            await self.run_engines(count, version)
            await self.serves_on_the_engines()
        later = [pod for pod in self.past.values() if pod.name.startswith("vllm") and pod not in first]
        waits_s = sorted(pod.engine.generating.first_token_at - pod.ready_at for pod in later)
        print(f"{what}: from ready to a first request, in s:", *(f"{each:.2f}" for each in waits_s))
        assert len(waits_s) == 7 and waits_s[-1] < 3
