"""API keys: who is calling, from a TOML file that is read again when it changes."""

import difflib
import hashlib
import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from kvroute_protocols.priority import PriorityClass
from kvroute_router.settings.watched_file import WatchedFile

_Label = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
_UNKNOWN_FIELD = re.compile(r"unknown field `(.*?)`(?= - at |$)", re.DOTALL)
_PLAIN_WORDS = re.compile(r"[a-z]{1,12}(_[a-z]{1,12})*")


class ApiKey(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table of the file."""

    # Printable ASCII without spaces, or it could not be sent in a header.
    key: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]+\Z")]
    tenant: _Label
    # What the usage log calls it. By default that is the start of the key's SHA-256 digest.
    name: Annotated[str, msgspec.Meta(max_length=256)] = ""
    admin: bool = False
    # It may read /metrics.
    metrics: bool = False
    max_concurrent: Annotated[int, msgspec.Meta(ge=1)] | None = None
    priority: PriorityClass = "normal"
    # Names and patterns of the served models that it may reach; None is all.
    models: tuple[_Label, ...] | None = None
    # The tenant's rate, which binds all the tenant's keys once one of them states it.
    tokens_per_minute: Annotated[int, msgspec.Meta(ge=1, le=2**40)] | None = None

    def __repr__(self) -> str:
        return f"ApiKey(tenant={self.tenant!r})"


class _KeyTables(msgspec.Struct, forbid_unknown_fields=True):
    """The whole of a file of keys."""

    keys: list[ApiKey]
    version: Literal[1] = 1


class KeyFile(WatchedFile[dict[bytes, ApiKey]]):
    """The keys by their digests, so that the time a comparison takes says nothing about a key."""

    contents, flag = "keys", "--api-keys"
    format = (
        f"Each [[keys]] table takes key, tenant, and optionally {', '.join(ApiKey.__struct_fields__[2:])}."
    )

    def find(self, presented: bytes) -> ApiKey | None:
        return self.current().get(hashlib.sha256(presented).digest())

    def parse(self, tables: dict[str, Any]) -> dict[bytes, ApiKey]:
        """Return the keys by their SHA-256 digest. No error's message shows a key."""
        try:
            given = msgspec.convert(tables, _KeyTables).keys
        except msgspec.ValidationError as error:
            raise ValueError(_UNKNOWN_FIELD.sub(_name_unless_secret, str(error))) from None
        rates = _rates_of_tenants(given)
        keys: dict[bytes, ApiKey] = {}
        for number, key in enumerate(given, 1):
            if (digest := hashlib.sha256(key.key.encode()).digest()) in keys:
                raise ValueError(f"table {number} repeats an earlier key, and each needs its own")
            if key.name == key.key:
                raise ValueError(
                    f"table {number} has its key as its name, which would put it in the usage log"
                )
            name = key.name or f"sha256:{digest[:4].hex()}"
            keys[digest] = replace(key, name=name, tokens_per_minute=rates.get(key.tenant))
        return keys


def _rates_of_tenants(keys: list[ApiKey]) -> dict[str, int]:
    """Return each tenant's tokens a minute. It is an error if its keys disagree."""
    rates: dict[str, int] = {}
    for number, key in enumerate(keys, 1):
        rate = key.tokens_per_minute
        if rate is not None and rates.setdefault(key.tenant, rate) != rate:
            raise ValueError(
                f"table {number} has tokens_per_minute = {rate}, but an earlier key of its tenant has "
                f"{rates[key.tenant]}, and a tenant has one rate"
            )
    return rates


def _name_unless_secret(unknown: re.Match[str]) -> str:
    """Name an unknown field only if it looks like one, since a key may have been put in a field's place."""
    name = unknown[1]
    is_typo = difflib.get_close_matches(name.lower(), ApiKey.__struct_fields__, cutoff=0.8)
    return unknown[0] if is_typo or _PLAIN_WORDS.fullmatch(name) else "an unknown field"
