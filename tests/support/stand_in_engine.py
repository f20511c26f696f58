"""A server that looks like vLLM or SGLang from outside: their routes, metrics, events and reply shapes.

async with StandInEngine("vllm", root=write_byte_model(tmp_path)) as engine:
    ... engine.url ...

transformers makes its tokens, with the model in the folder `root`, or else the built-in byte model. It
answers " ok" a few times.
"""

import asyncio
import atexit
import functools
import json
import shutil
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import zmq
from aiohttp import web

from kvroute_worker.models import builtin_model
from tests.support.stand_in_events import PagedCache, Publisher
from tests.support.stand_in_prompts import PromptError, Prompts
from tests.support.stand_in_replies import NUM_TOKENS, WORD, Reply

MODEL = "m"
_COUNTING = ("/tokenize", "/v1/messages/count_tokens")


def write_byte_model(folder):
    files = builtin_model.FILES
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_bytes(files.tokenizer_json)
    (folder / "chat_template.jinja").write_text(files.chat_templates["default"])
    return str(folder)


@functools.cache
def byte_model():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return write_byte_model(Path(folder))


class StandInEngine:
    """`publishing` are a Publisher's options. Set `script` to an async handler to answer some other way.

    `renders` is vLLM's --enable-scale-out. `tokenizer` is a folder to use in place of the one that it names.
    `own_preamble` starts every chat but for /tokenize, as when vLLM writes gpt-oss's prompts itself.
    """

    def __init__(
        self,
        dialect="vllm",
        *,
        model=MODEL,
        root=None,
        page_size=16,
        num_pages=1024,
        ranks=1,
        events=True,
        says_where=True,
        reports_cached=True,
        key=None,
        renders=False,
        tokenizes=True,
        own_preamble="",
        tokenizer=None,
        **publishing,
    ):
        self.model, self.root, self.key = model, root, key
        has_files = root and Path(root, "tokenizer.json").is_file()
        self._tokenizer = tokenizer or (root if has_files else byte_model())
        self.aliases, self.adapters = [], {}
        self.publishers = [Publisher(**publishing) for _ in range(ranks if events else 0)]
        emits = [each.publish for each in self.publishers] or [lambda _: None] * ranks
        self.caches = [PagedCache(dialect, page_size, num_pages, emit) for emit in emits]
        self.kind, self.port = self.caches[0].kind, 0
        self.page_size, self.pool_tokens = page_size, page_size * num_pages
        self.script, self.renders = None, renders
        self._tokenizes, self._own_preamble = tokenizes, own_preamble
        # Each inference request, as it came; and those still open.
        self.requests, self.running = [], 0
        # The path and body of each request that only asked for tokens.
        self.tokenizations = []
        self.host, self.healthy = "127.0.0.1", True
        # Paths that answer with this status instead.
        self.failing = {}
        # Seconds for which GET paths wait, and more entries for its description: labels, or keys of the JSON.
        self.delays, self.facts = {}, {}
        # The count of steps that it shows, and its first rank's number in a data-parallel group.
        self.steps = self.first_rank = 0
        # Cleared, they hold every route, every reply after its first token, and every tokenization.
        self.awake, self.generating = asyncio.Event(), asyncio.Event()
        self.tokenizing = asyncio.Event()
        self.tokenizing.set()
        self.awake.set()
        self.generating.set()
        self._says_where, self._reports_cached = says_where, reports_cached
        self._runner = None

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    async def __aenter__(self):
        return await self.start()

    async def __aexit__(self, *_):
        await self.stop()

    async def start(self):
        """Cold, and on the same ports as before."""
        # Importing transformers takes seconds, which would stall whatever shares this loop.
        self.prompts = await asyncio.to_thread(Prompts, self.kind, self._tokenizer, self._own_preamble)
        self.queried = self.hits = 0
        self._histories = {}
        self.stored, self._started_at = {}, time.time()
        for cache in self.caches:
            cache.pages.clear()
        await self._open_publishers()
        app = web.Application(middlewares=[self._gate], client_max_size=2**26)
        app.router.add_get("/v1/responses/{id}", self._get_response)
        app.router.add_post("/v1/responses/{id}/cancel", self._get_response)
        app.router.add_get("/{path:.*}", self._describe)
        for path in (*_COUNTING, "/v1/{route:.*}/render"):
            app.router.add_post(path, self._tokenize)
        app.router.add_post("/{path:.*}", self._infer)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        """As a crash would."""
        runner, self._runner = self._runner, None
        if runner is not None:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await runner.cleanup()
        for publisher in self.publishers:
            await publisher.close()

    async def close_port(self):
        """Stops listening, and keeps only the connections that have carried an inference request."""
        links = [each.link for each in self.requests]
        for site in self._runner.sites:
            await site.stop()
        for connection in self._runner.server.connections:
            if connection.transport and connection.transport not in links:
                connection.transport.abort()

    async def _open_publishers(self):
        """A rank's ports are the first rank's plus its number, so this looks for free ones in a row."""
        for _ in range(20):
            try:
                for rank, publisher in enumerate(self.publishers):
                    if rank:
                        first = self.publishers[0]
                        publisher.port, publisher.replay_port = first.port + rank, first.replay_port + rank
                    publisher.host = self.host
                    publisher.open()
                return
            except zmq.ZMQError:
                for publisher in self.publishers:
                    await publisher.close()
                    publisher.port = publisher.replay_port = 0
        raise RuntimeError("no free ports")

    @web.middleware
    async def _gate(self, request, handler):
        await self.awake.wait()
        if request.path in self.failing:
            return web.Response(status=self.failing[request.path])
        is_open = not self.key or not request.path.startswith("/v1")
        if is_open or request.headers.get("authorization") == f"Bearer {self.key}":
            try:
                return await handler(request)
            except PromptError as error:
                return web.json_response({"error": {"message": str(error), "code": 400}}, status=400)
        return web.json_response({"error": "Unauthorized"}, status=401)

    async def _describe(self, request):
        await asyncio.sleep(self.delays.get(request.path, 0))
        if request.path == "/health_generate" and self.kind == "sglang":
            await self.generating.wait()
            self.failing.pop("/ready", None)
            return web.Response(status=200 if self.healthy else 503)
        if request.path in ("/health", "/ready"):
            return web.Response(status=200 if self.healthy else 503)
        bases = [
            {"id": name, "root": self.root, "max_model_len": 65536} for name in (self.model, *self.aliases)
        ]
        adapters = [{"id": name, "root": path, "parent": self.model} for name, path in self.adapters.items()]
        pages = {"/v1/models": {"data": bases + adapters}}
        if self.kind == "openai":
            pages = {"/v1/models": {"data": [{"id": each["id"]} for each in bases]}}
        else:
            pages |= self._vllm_pages() if self.kind == "vllm" else self._sglang_pages()
        if (page := pages.get(request.path)) is None:
            raise web.HTTPNotFound
        return web.Response(text=page) if isinstance(page, str) else web.json_response(page)

    def _event_config(self, publisher):
        host = "127.0.0.1" if publisher.dials else "*"
        replay = f"tcp://*:{publisher.replay_port}" if publisher.has_replay else None
        endpoints = {"endpoint": f"tcp://{host}:{publisher.port}", "replay_endpoint": replay}
        return {"publisher": "zmq", "topic": publisher.topic.decode(), **endpoints}

    def _vllm_pages(self):
        lines = [f"process_start_time_seconds {self._started_at:.11e}"]
        facts = "".join(f'{name}="{value}",' for name, value in self.facts.items())
        for rank, cache in enumerate(self.caches, self.first_rank):
            labels = f'engine="{rank}",model_name="{self.model}"'
            blocks = (cache.num_pages + 1) * len(self.caches)
            lines += [
                "# HELP vllm:num_requests_running Number of requests in model execution batches.",
                f'vllm:cache_config_info{{block_size="{cache.page_size}",enable_prefix_caching="True",'
                f'{facts}engine="{rank}",num_gpu_blocks="{blocks}"}} 1.0',
                f"vllm:num_requests_running{{{labels}}} {float(self.running)}",
                f"vllm:iteration_tokens_total_count{{{labels}}} {float(self.steps)}",
                f"vllm:num_requests_waiting{{{labels}}} 0.0",
                f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} 7.0',
                f"vllm:kv_cache_usage_perc{{{labels}}} {min(1.0, self.running / 50)}",
                f"vllm:prefix_cache_queries_total{{{labels}}} {float(self.queried)}",
                f"vllm:prefix_cache_hits_total{{{labels}}} {float(self.hits)}",
            ]
        sources = dict(enumerate(map(self._event_config, self.publishers), self.first_rank))
        pages = {"/metrics": "\n".join(lines), "/version": {"version": self.facts.get("version", "0.32.0")}}
        return pages | ({"/kv_event_sources": sources} if self._says_where else {})

    def _sglang_pages(self):
        cache = self.caches[0]
        info = {
            "version": "1.0.1",
            "model_path": self.root,
            "page_size": cache.page_size,
            "max_total_num_tokens": cache.num_pages * cache.page_size,
            "dp_size": len(self.caches),
            "chunked_prefill_size": 4096,
            "max_running_requests": None,
            **self.facts,
        }
        counts = (
            f'sglang:prompt_tokens_total{{is_streaming="true"}} {float(self.queried)}\n'
            f'sglang:cached_tokens_total{{cache_source="device"}} {float(self.hits)}\n'
        )
        first = self.publishers[0] if self.publishers else None
        if not self._says_where:
            # As in older releases.
            info["kv_events_config"] = first and json.dumps(self._event_config(first))
            running = f'sglang:num_running_reqs{{tp_rank="0"}} {float(self.running)}\n'
            return {"/get_server_info": info, "/metrics": counts + running}
        info["kv_events"] = first and {
            "publisher": "zmq",
            "endpoint_host": "*",
            "endpoint_port_base": first.port,
            "topic": first.topic.decode(),
            "block_size": cache.page_size,
            "dp_size": len(self.caches),
            **({"replay_endpoint_port_base": first.replay_port} if first.has_replay else {}),
        }
        load = {"num_running_reqs": self.running, "token_usage": min(1.0, self.running / 50)}
        loads = [
            {"dp_rank": rank, "total_prefill_steps": self.steps, **load} for rank in range(len(self.caches))
        ]
        started = {"process_start_time": self._started_at}
        return {"/server_info": info, "/v1/loads": {"loads": loads, **started}, "/metrics": counts}

    async def _get_response(self, request):
        if (response := self.stored.get(request.match_info["id"])) is None:
            return web.json_response({"error": {"message": "not stored here"}}, status=404)
        return web.json_response(response)

    async def _tokenize(self, request):
        if self.script and "x-request-id" in request.headers:
            # A client's own call, which a router has passed on.
            return await self._infer(request)
        path, body = request.path, await request.json()
        self.tokenizations.append(SimpleNamespace(path=path, body=body, headers=request.headers))
        await self.tokenizing.wait()
        if path.endswith("/render") and not (self.kind == "vllm" and self.renders):
            raise web.HTTPForbidden if self.kind == "vllm" else web.HTTPNotFound
        if not self._tokenizes:
            raise web.HTTPNotFound
        if body.get("previous_response_id"):
            raise PromptError("previous_response_id cannot be rendered.")
        tokens = self.prompts.tokens_of(path, body)
        if path == "/tokenize":
            return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": 65536})
        if path in _COUNTING:
            return web.json_response({"input_tokens": len(tokens)})
        rendered = {"token_ids": tokens, "sampling_params": {}, "model": body.get("model")}
        return web.json_response([rendered] if path == "/v1/completions/render" else rendered)

    async def _infer(self, request):
        raw = await request.read()
        self.requests.append(
            SimpleNamespace(target=request.raw_path, headers=request.headers, raw=raw, link=request.transport)
        )
        self.running += 1
        try:
            return await (self.script or self._generate)(request, json.loads(raw))
        finally:
            self.running -= 1

    async def _generate(self, request, body):
        if (previous := body.get("previous_response_id")) and previous not in self.stored:
            return web.json_response({"error": {"message": "not stored here"}}, status=404)
        earlier = self._histories.get(previous, ())
        tokens = self.prompts.tokens_of(request.path, body, earlier)
        # SGLang takes an adapter only as base:adapter, and answers any other name with the base model.
        name = str(body.get("model"))
        name = name.partition(":")[2] if self.kind == "sglang" else name
        adapter = name if name in self.adapters else ""
        cache = self.caches[int(request.headers.get("x-data-parallel-rank", 0))]
        cached = cache.serve(
            tokens,
            body.get("cache_salt") or "",
            adapter,
            self.adapters.get(adapter, ""),
            report_hits=(body.get("vllm_xargs") or {}).get("kv_cache_report_mode") == "full",
        )
        self.queried, self.hits = self.queried + len(tokens), self.hits + cached
        reply = Reply(self.kind, request.path, body, len(tokens), cached if self._reports_cached else None)
        whole, events = reply.whole, reply.events
        if request.path == "/v1/responses":
            self.stored[whole["id"]] = whole
            history = self.prompts.chat_of_response(body, earlier)["messages"]
            self._histories[whole["id"]] = [*history, {"role": "assistant", "content": WORD * NUM_TOKENS}]
        if not body.get("stream"):
            await self.generating.wait()
            return web.json_response(whole)
        response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
        await response.prepare(request)
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            if WORD in str(event):
                await self.generating.wait()
        await response.write_eof(b"" if "type" in events[0] else b"data: [DONE]\n\n")
        return response
