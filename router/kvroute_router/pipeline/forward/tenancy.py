"""Keeps one request from reaching past its own work on an engine."""

import re

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.schema import MAX_CHOICES
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.errors import RequestError
from kvroute_router.pipeline.request.caller import Caller

# Engines merge what is inside these with their other options.
_NESTED_OPTIONS = ("vllm_xargs", "sampling_params", "custom_params", "extra_args")


class Confinement:
    """Applies the rules of every kind of engine, since a server may be any of them behind its API."""

    def __init__(self) -> None:
        self._engines = engines = list(ENGINES.values())
        self._removed_for_all = frozenset(name for each in engines for name in each.removed_fields)
        self._removed_for_tenants = self._removed_for_all.union(
            *(each.tenant_removed_fields for each in engines)
        )
        self._for_admins = re.compile("|".join(each.admin_fields for each in engines if each.admin_fields))

    def apply(self, body: Body, caller: Caller) -> None:
        """Remove some fields, and raise RequestError for others. Without keys, everyone is an admin."""
        body.remove(self._removed_for_all if caller.may_name_workers else self._removed_for_tenants)
        for engine in self._engines:
            engine.sanitize(body)
        if not caller.may_name_workers:
            checked = [name for name in body.fields if self._for_admins.fullmatch(name)]
            self._check(body.values([*checked, *_NESTED_OPTIONS, "n"]))
            # They are written as we have read them, so that no repeated key can carry another value.
            for name, value in body.values(_NESTED_OPTIONS).items():
                body.set(name, value)
        for engine in self._engines:
            if engine.handshake is not None:
                engine.handshake.remove_client_fields(body)

    def _check(self, options: Json) -> None:
        """Refuse options, at any depth, that are only for admins or that ask for too many choices."""
        for name, value in options.items():
            if value is None:
                continue
            if self._for_admins.fullmatch(name):
                raise RequestError(
                    403, f"`{name[:64]}` needs an admin key.", param=name[:64], code="admin_only"
                )
            if name == "n" and not (type(value) is int and value <= MAX_CHOICES):
                raise RequestError(400, f"`n` must be a whole number up to {MAX_CHOICES}.", param="n")
            if name in _NESTED_OPTIONS:
                for nested in value if isinstance(value, list) else [value]:
                    self._check(nested if isinstance(nested, dict) else {})
