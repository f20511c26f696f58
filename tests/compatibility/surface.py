"""What users can depend on, as lines of text. Each line is one fact, so an addition changes no line."""

import builtins
import contextlib
import enum
import importlib
import inspect
import io
import re

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

import kvroute
from kvroute import cli, flags
from tests.support.ports import free_port
from tests.support.processes import Deployment

# Users are handed these, and never build them.
_NOT_CONSTRUCTED = {
    *("Block", "BlockList", "Layer", "DSSequenceDescriptor"),
    *("EngineConfig", "ModelCardInstanceId", "ModelDeploymentCard"),
}
_PROTOCOL_METHODS = {"__len__", "__getitem__", "__iter__", "__dlpack__", "__dlpack_device__"}
_OPEN_ENDED_LABELS = {"model", "worker_id", "le"}
_CHAT = {"model": "builtin", "messages": [{"role": "user", "content": "Hello, " * 30}], "max_tokens": 3}


def python_facts():
    for name in dir(kvroute):
        value = getattr(kvroute, name)
        yield f"{name} is exported"
        if not inspect.isclass(value):
            yield from _signature(name, value)
        elif issubclass(value, enum.Enum):
            yield from (f"{name}.{member.name} is {member.value!r}" for member in value)
        elif issubclass(value, Exception):
            yield from (f"{name} extends {b.__name__}" for b in value.__mro__ if b in vars(builtins).values())
        else:
            yield from _class(name, value)


def _class(name, value):
    if name not in _NOT_CONSTRUCTED:
        yield from _signature(name, value)
    for attribute in dir(value):
        if attribute in _PROTOCOL_METHODS or not attribute.startswith("_"):
            yield f"{name}.{attribute} exists"
            if inspect.isfunction(member := getattr(value, attribute)) and not attribute.startswith("_"):
                yield from _signature(f"{name}.{attribute}", member)


def _signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = ", ".join(each.name for each in parameters if each.default is each.empty)
    yield f"{'await ' * inspect.iscoroutinefunction(function)}{name}({required}) is a whole call"
    for position, each in enumerate(parameters):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name}({each.name}) is at position {position}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{name}({each.name}) is a keyword"
        if each.default is not each.empty:
            yield f"{name}({each.name}) defaults to {each.default!r}"


def command_facts():
    for command in re.findall(r"^    (\w+)", _help(), re.MULTILINE):
        # What the parser takes, which includes the --no- forms.
        for spellings in re.findall(r"^  (-.*?)(?:  |$)", _help(command), re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"-[\w-]+", spellings))
        options = flags.distinct_options(importlib.import_module(f"kvroute.commands.{command}").Settings)
        required = " ".join(option.flags[0] for option in options if option.required)
        yield f"{command} requires {required or 'nothing'}"
        for option in options:
            for flag in option.flags:
                yield f"{command} {flag} defaults to {option.shown_default or 'nothing'}"
                yield from (f"{command} {flag} is also ${variable}" for variable in option.variables)
                yield from (f"{command} {flag} takes {v}" for v in getattr(option.kind, "values", ()))
                if option.repeatable:
                    yield f"{command} {flag} repeats"


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return text.getvalue()


async def http_facts(folder):
    """Routes, headers, fields and metrics, as a running process shows them after one chat."""
    with Deployment(folder) as deployment:
        port = free_port()
        process = deployment.serve("builtin", "--engine", "mock", "--worker-metrics-port", port)
        await deployment.ready(process, 1)
        async with (
            aiohttp.ClientSession(process.url, raise_for_status=True) as router,
            aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as worker,
        ):
            chat = await router.post("/v1/chat/completions", json=_CHAT, headers={"x-request-id": "one"})
            facts = [
                f"a chat has the header {name.lower()}" for name in chat.headers if name[:2] in ("x-", "X-")
            ]
            facts += _fields("a chat", await chat.json())
            await deployment.check(process)
            facts += _routes(await (await router.get("/openapi.json")).json())
            for path in ("/health", "/live", "/v1/models", "/admin/workers", "/admin/requests/one"):
                facts += _fields(f"GET {path}", await (await router.get(path)).json())
            facts += _fields("POST /admin/audit", await (await router.post("/admin/audit")).json())
            for path in ("/health", "/live"):
                facts += _fields(f"a worker's GET {path}", await (await worker.get(path)).json())
            facts.append(f"GET /docs is {(await router.get('/docs')).content_type}")
            for name, session in (("router", router), ("worker", worker)):
                facts += _metrics(name, await (await session.get("/metrics")).text())
    return facts


def _routes(page):
    for path, operations in page["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {re.sub('{.*?}', '{}', path)}")
            queries = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
            yield from (f"{route} takes ?{name}" for name in queries)
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            if reference := body.get("schema", {}).get("$ref"):
                schema = page["components"]["schemas"][reference.rpartition("/")[2]]
                yield from (f"{route} takes .{name}" for name in schema["properties"])


def _fields(subject, value, path=""):
    if isinstance(value, list):
        for each in value:
            yield from _fields(subject, each, f"{path}[]")
    elif isinstance(value, dict):
        for name, each in value.items():
            yield f"{subject} gives {path}.{name}"
            yield from _fields(subject, each, f"{path}.{name}")


def _metrics(source, text):
    for family in text_string_to_metric_families(text):
        # The process_ metrics are the client library's, and differ between systems.
        if family.name.startswith("process_"):
            continue
        yield f"{source} metric {family.name} is a {family.type}"
        for sample in family.samples:
            for label, value in sample.labels.items():
                shown = label if label in _OPEN_ENDED_LABELS else f"{label}={value}"
                yield f"{source} metric {family.name} has the label {shown}"
