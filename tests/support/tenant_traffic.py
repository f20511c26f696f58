"""Sends tenants' requests straight into routers' pipelines, and reads the report of waste."""

import asyncio
import functools
import itertools
import json
from contextlib import asynccontextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from kvroute_protocols.apis import APIS
from kvroute_protocols.cards import ModelCard, TextFiles
from kvroute_router.observe.waste.report import build_report
from kvroute_router.pipeline.request.caller import Caller
from kvroute_router.pipeline.request.relay import Relay
from tests.support.engine_site import open_site
from tests.support.fleet import MODEL, Fleet


@functools.cache
def smol_model():
    """A real vocabulary, and a template that puts the tools after the system prompt, in Python syntax."""
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=names))
    tokenizer, config, template = ((folder / name).read_bytes() for name in names)
    files = TextFiles(
        tokenizer_json=tokenizer, tokenizer_config_json=config, chat_templates={"default": template.decode()}
    )
    card = ModelCard(name=MODEL, context_length=65536, files_digest=files.digest(), vocab_size=128_256)
    return {"files": files, "model": card}


class Traffic:
    """Its requests go to the routers in turn, as a router's processes would get them."""

    def __init__(self, routers, traces, settle=None):
        self.routers, self._traces, self._settle = routers, traces, settle
        self._numbers = itertools.count()

    async def send(self, path, body, tenant="", **caller):
        """Returns the request's trace, which has the worker's own counts."""
        router = self.routers[(number := next(self._numbers)) % len(self.routers)]
        data, caller = (
            json.dumps({"model": MODEL, **body}),
            Caller(request_id=f"r{number}", tenant=tenant, **caller),
        )
        async with await router.pipeline.open(APIS[path], data.encode(), caller) as answer:
            while not (answer.ended if isinstance(answer, Relay) else answer.done):
                await answer.read()
        trace = next(each for each in reversed(self._traces) if each.request.request_id == caller.request_id)
        assert trace.outcome == "ok"
        await (self._settle() if self._settle else asyncio.sleep(0.01))
        return trace

    async def explained(self, path, body, tenant=""):
        trace = await self.send(path, body, tenant)
        return json.loads(await self.routers[0].monitor.find(trace.request.request_id))

    async def prefill_of(self, prompts, path, tenant, **caller):
        """Sends the prompts, and returns the tokens that the workers say they computed."""
        traces = [await self.send(path, prompt.on(path), tenant, **caller) for prompt in prompts]
        return sum(
            (each.prompt_tokens or each.request.num_prompt_tokens) - each.cached_tokens for each in traces
        )

    def report(self):
        for router in self.routers:
            router.monitor.catch_up()
        tallies = [router.monitor.waste.tally for router in self.routers]
        return build_report(tallies, asyncio.get_running_loop().time())

    def findings_of(self, tenant):
        return [each for each in self.report().findings if each.tenant == tenant]


@asynccontextmanager
async def on_own_workers(num_routers=1, **card):
    """Meant for a virtual clock."""
    async with Fleet() as fleet:
        for _ in range(num_routers):
            await fleet.add_router()
        await fleet.add_mock_workers(1, **{"num_blocks": 200_000, **card})
        yield Traffic(fleet.routers, fleet.traces)


@asynccontextmanager
async def on_an_engine(folder, dialect="vllm", **options):
    async with open_site(folder) as site:
        await site.serve(1, dialect, **{"num_pages": 100_000, **options})
        yield Traffic([site.router], site.traces, site.settled)
