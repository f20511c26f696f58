"""Reads values out of an engine's replies. What is in an unknown form counts as not stated."""

import re
from typing import Any, TypeVar

import msgspec

from kvroute_protocols.engines.facts import GENERATION_PATHS, EventSource

T = TypeVar("T")

_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})|ipc://[!-~]{1,100}", re.ASCII)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


class Sample(msgspec.Struct):
    """A line of a Prometheus metrics page."""

    name: str
    labels: dict[str, str]
    value: float


def parse_metrics(page: bytes, names: tuple[str, ...]) -> list[Sample]:
    """Return the samples with these names. A page has thousands of lines, so no others are parsed."""
    wanted = rf"\n({'|'.join(names)})(\{{.*\}})? (\d+(?:\.\d+)?(?:e[-+]?\d\d?)?)\b"
    found = re.findall(wanted, "\n" + page.decode(errors="replace"))
    return [Sample(name, dict(_LABEL.findall(labels)), float(value)) for name, labels, value in found]


def parse_json(body: bytes | str | None, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(body or b"", type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def unsalted_paths(openapi: dict[str, Any]) -> tuple[str, ...]:
    """Return the generation routes whose request has no `cache_salt` in a server's OpenAPI document."""
    paths = openapi.get("paths")
    served = [path for path in GENERATION_PATHS if isinstance(paths, dict) and path in paths]

    def takes_salt(path: str) -> bool:
        schema = dig(paths, path, "post", "requestBody", "content", "application/json", "schema")
        if isinstance(reference := dig(schema, "$ref"), str):
            schema = dig(openapi, *reference.split("/")[1:])
        return dig(schema, "properties", "cache_salt") is not None

    return tuple(path for path in served or GENERATION_PATHS if not takes_salt(path))


def dig(value: Any, *keys: str) -> Any:
    """Return what lies under `keys` in nested JSON objects, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def text_of(value: object) -> str:
    """Return an engine's string at a length that fits a card, and "" for anything else."""
    return value[:1024] if isinstance(value, str) else ""


def weights_version(*labels: object) -> str:
    """Join an engine's labels for its weights, without those that it has when none is given."""
    return "@".join(text for label in labels if (text := text_of(label)) not in ("", "main", "default"))


def is_at_least(version: str, release: tuple[int, ...]) -> bool:
    """Whether a version such as "0.32.0+cpu" is that release or a later one. An unknown one is not."""
    found = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return found is not None and tuple(map(int, found.groups())) >= release


def is_endpoint(text: str) -> bool:
    """Whether this is a ZeroMQ endpoint that a sidecar can reach."""
    found = _ENDPOINT.fullmatch(text)
    return found is not None and 0 < int(found[2] or 1) < 2**16


def source_from(config: dict[str, Any]) -> EventSource | None:
    """Return the endpoints in an engine's --kv-events-config, or None if it publishes no events."""
    endpoint, replay = str(config.get("endpoint") or "tcp://*:5557"), str(config.get("replay_endpoint"))
    endpoint = endpoint.replace("tcp://:::", "tcp://*:")
    if config.get("publisher") != "zmq" or not is_endpoint(endpoint):
        return None
    return EventSource(endpoint, replay if is_endpoint(replay) else "", str(config.get("topic") or ""))


def positive(value: object) -> int | None:
    """Return a whole number above 0, given as a number or as text, and None for anything else."""
    text = str(value)
    return int(text) or None if text.isdecimal() and len(text) < 16 else None
