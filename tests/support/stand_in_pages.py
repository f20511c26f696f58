"""A stand-in engine with the routes by which real ones state their options, and say that they are paused."""

from aiohttp import web

from tests.support.stand_in_engine import StandInEngine


class TalkativeEngine(StandInEngine):
    """`pages` are further GET routes, each with its JSON, or with None to answer 404.

    `pause_sign` is the one place where vLLM shows a pause: a route, or "gauge".
    """

    def __init__(
        self, dialect="vllm", *, pages=None, pause_sign="/is_sleeping", ignores_salt=False, **options
    ):
        super().__init__(dialect, **options)
        self.pages, self.is_paused = pages or {}, False
        self.more_metrics = ""
        self._pause_sign, self._ignores_salt = pause_sign, ignores_salt

    def pause(self):
        self.is_paused = True
        self.generating.clear()

    def resume(self):
        self.is_paused = False
        self.generating.set()

    async def _describe(self, request):
        path = request.path
        if path in self.pages:
            page = self.pages[path]
            return web.Response(status=404) if page is None else web.json_response(page)
        if self.kind == "vllm" and path == self._pause_sign:
            return web.json_response({path[1:]: self.is_paused})
        if self.kind == "sglang" and path == "/ping":
            return web.Response(status=200 if self.healthy else 503)
        if self.kind == "sglang" and path == "/ready" and self.is_paused:
            return web.Response(status=503)
        return await super()._describe(request)

    def _vllm_pages(self):
        pages, is_asleep = super()._vllm_pages(), self.is_paused and self._pause_sign == "gauge"
        for state, value in (("awake", not is_asleep), ("weights_offloaded", is_asleep), ("discard_all", 0)):
            pages["/metrics"] += (
                f'\nvllm:engine_sleep_state{{engine="0",sleep_state="{state}"}} {float(value)}'
            )
        pages["/metrics"] += f"\n{self.more_metrics}"
        return pages

    async def _generate(self, request, body):
        return await super()._generate(request, body | {"cache_salt": ""} if self._ignores_salt else body)


async def add_talkative_engine(site, dialect="vllm", **options):
    return await site.add_engine(dialect, engine_type=TalkativeEngine, **options)


def openapi(salted=(), plain=()):
    """A document as FastAPI writes it, in which the requests of `salted` paths have a `cache_salt`."""
    document = {"paths": {}, "components": {"schemas": {}}}
    for number, path in enumerate([*salted, *plain]):
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/Request{number}"}}}
        document["paths"][path] = {"post": {"requestBody": {"content": content}}}
        names = ["model", "cache_salt"] if path in salted else ["model"]
        document["components"]["schemas"][f"Request{number}"] = {"properties": {name: {} for name in names}}
    return document
