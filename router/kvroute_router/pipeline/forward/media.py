"""Keeps a request's media from naming another tenant's, or an address that the operator has not allowed.

Engines tell media by a part's keys and not by its type, on any route, so the whole body is searched.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import blake2b
from operator import is_
from typing import Any, NamedTuple

import msgspec

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller

# An engine fetches, or opens as a file, a string under one of these, and the `url` of an object there.
_SOURCE_KEYS = frozenset(
    {
        *("image_url", "video_url", "audio_url", "file_url", "source"),
        *("image", "images", "video", "image_data", "video_data", "audio_data"),
    }
)
# The lists whose items are content parts.
_PART_KEYS = frozenset({"content", "output", "input", "content_parts"})
# These hold the client's own data or schemas, where any key is ordinary and no engine looks for media.
_OPAQUE_KEYS = frozenset(
    {
        *("tools", "functions", "tool_calls", "response_format", "output_config", "output_format", "text"),
        *("structured_outputs", "guided_json", "json_schema", "metadata", "client_metadata"),
        *("chat_template_kwargs", "logit_bias", "prompt", "input_ids", "token_ids", "citations"),
    }
)
# It admits nothing on which URL parsers differ, such as a user name, a backslash or white space.
_URL = re.compile(r"https?://([a-z0-9.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?(?:[/?#][!-\[\]-~]*)?", re.I | re.A)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64,}={0,2}")


def confine_media(body: Body, caller: Caller, allowed_domains: Collection[str]) -> None:
    """Give the ids of a tenant's media a namespace of its own, and refuse a source that is not allowed."""
    if not (caller.has_key or allowed_domains):
        return
    # Without a list, an admin may name any source, as everyone may without keys.
    domains = frozenset(allowed_domains) if allowed_domains or not caller.may_name_workers else None
    for name, value in body.values(body.fields.keys() - _OPAQUE_KEYS).items():
        search = _Search(caller.tenant, domains)
        if isinstance(value, list) and name not in _SOURCE_KEYS:
            changed = body.map_items(name, _ConfineItem(search, name))
            if any(changed):
                body.set(name, [new[0] if new else item for new, item in zip(changed, value, strict=True)])
        elif (confined := search.confined({name: value}, is_part=False)[name]) is not value:
            body.set(name, confined)


@dataclass(frozen=True)
class _ConfineItem:
    """Returns a list's item in a tuple if it had to change. Equal ones share what they found in old turns."""

    search: "_Search"
    key: str

    def __call__(self, item: Any) -> tuple[Any, ...]:
        (confined,) = self.search.confined_list([item], are_parts=self.key in _PART_KEYS)
        return () if confined is item else (confined,)


class _Search(NamedTuple):
    """Goes through decoded JSON. What has to change is copied, and all else stays the same object."""

    tenant: str
    allowed_domains: frozenset[str] | None

    def confined(self, holder: Json, *, is_part: bool) -> Json:
        """Return an object with its media sources checked and its media ids made the tenant's own."""
        changes = {}
        for key, value in holder.items():
            # On vLLM's token route, a part has its source directly under `url`.
            if key in _SOURCE_KEYS or (key == "url" and is_part and str(holder.get("type")) in _SOURCE_KEYS):
                new = self._checked_source(key, value)
            elif key == "uuid" and is_part and value is not None and self.tenant:
                # vLLM caches media under this id, whatever the salt, and takes it for a content hash.
                new = blake2b(msgspec.json.encode([self.tenant, value]), digest_size=16).hexdigest()
            elif isinstance(value, list) and key not in _OPAQUE_KEYS:
                new = self.confined_list(value, are_parts=key in _PART_KEYS)
            # A part's `input` is a tool call's arguments.
            elif isinstance(value, dict) and key not in _OPAQUE_KEYS and not (is_part and key == "input"):
                new = self.confined(value, is_part=key in _PART_KEYS)
            else:
                continue
            if new is not value:
                changes[key] = new
        return holder | changes if changes else holder

    def confined_list(self, items: list[Any], *, are_parts: bool) -> list[Any]:
        """Return a list with each of its objects confined, or the same list if none has changed."""
        confined = [
            self.confined(item, is_part=are_parts)
            if isinstance(item, dict)
            else self.confined_list(item, are_parts=are_parts)
            if isinstance(item, list)
            else item
            for item in items
        ]
        return items if all(map(is_, confined, items)) else confined

    def _checked_source(self, key: str, source: Any) -> Any:
        """Return a media source that is safe to pass on, or refuse the request."""
        if isinstance(source, list):
            checked = [self._checked_source(key, each) for each in source]
            return source if all(map(is_, checked, source)) else checked
        if isinstance(source, dict):
            # SGLang can be set to trust this, and caches the image under it.
            if self.tenant and source.get("content_hash") is not None:
                source = {name: each for name, each in source.items() if name != "content_hash"}
            if "url" in source:
                if (url := self._checked_source("url", source["url"])) is not source["url"]:
                    source = source | {"url": url}
            elif key.endswith("_data") and self.allowed_domains is not None:
                raise _refusal(key, "must be a data: URL")
            return self.confined(source, is_part=False)
        # A plain string under `source` only credits a document.
        if isinstance(source, str) and source and key != "source":
            return self._checked_url(key, source)
        return source

    def _checked_url(self, key: str, url: str) -> str:
        """Return a media URL that the operator allows, or refuse the request."""
        domains = self.allowed_domains
        if domains is None or url.startswith("data:"):
            return url
        if _BASE64.fullmatch(url):
            # SGLang takes bare base64, but would first try it as a path.
            return f"data:application/octet-stream;base64,{url}"
        if (found := _URL.fullmatch(url)) and ("*" in domains or found[1].lower().strip("[]") in domains):
            return url
        raise _refusal(key, "must be a data: URL, or an http(s) URL on a host in --allowed-media-domains")


def _refusal(key: str, rule: str) -> RequestError:
    return RequestError(400, f"Media in `{key}` {rule}.", param=key, code="media_not_allowed")
