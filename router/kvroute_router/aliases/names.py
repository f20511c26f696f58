"""Finds the served model for the name in a request, by the aliases and by what the key may reach."""

import asyncio

from kvroute_router.aliases.conversations import Conversations
from kvroute_router.aliases.file import Aliases, AliasFile, Shares
from kvroute_router.aliases.fingerprints import Fingerprints
from kvroute_router.aliases.patterns import is_allowed
from kvroute_router.errors import RequestError, unavailable
from kvroute_router.fleet.catalog import Catalog, ServedModel

# A key's `models`.
Allowed = tuple[str, ...] | None
_NO_ALIASES = Aliases({})
# For this long after its start, a router takes a version that it has not heard of to be there all the same.
START_S = 3.0
_POLL_S = 0.02


class ModelNames:
    """The catalog as clients see it. An alias's own name comes first, then a served name, then a pattern."""

    def __init__(self, catalog: Catalog, path: str | None, conversations: Conversations) -> None:
        """Read the file of aliases at `path`, which may raise UserError."""
        self._catalog = catalog
        self.file = None if path is None else AliasFile(path)
        self.conversations = conversations
        self.is_starting = path is not None
        self._started_by_s = asyncio.get_running_loop().time() + START_S

    async def wait_for_versions(self) -> None:
        """Wait until every version is known. Otherwise, the first to report would take all conversations."""
        now = asyncio.get_running_loop().time
        while self.file and now() < self._started_by_s:
            if all(map(self.is_ready, self.file.current().versions)):
                break
            await asyncio.sleep(_POLL_S)
        self.is_starting = False

    def is_ready(self, name: str) -> bool:
        """Return whether the served model of this name can take a request."""
        return (model := self._catalog.find(name)) is not None and model.ready

    def has_other_version(self, shares: Shares, name: str) -> bool:
        """Return whether the target `name` has lost its workers, and another can take its requests."""
        return not self.is_ready(name) and any(map(self.is_ready, filter(shares.get, shares)))

    def targets(self, name: str, allowed: Allowed) -> Shares | None:
        """Return where an alias leads this key, or None if the name is no alias. May raise a 403."""
        shares = None
        if self.file is not None and (shares := (aliases := self.file.current()).named.get(name)) is None:
            served = self._catalog.find(name)
            shares = None if served and served.members else aliases.matching(name)
        if allowed is None:
            return shares
        reachable = {
            model: share for model, share in (shares or {name: 1}).items() if is_allowed(model, allowed)
        }
        if not any(reachable.values()):
            message = f"This key may not use the model {name[:200]!r}. /v1/models lists those that it may."
            raise RequestError(403, message, param="model", code="model_not_allowed")
        return reachable if shares else None

    def choose(self, shares: Shares, prints: Fingerprints | None, earlier: str | None = None) -> str:
        """Return the target for a request. `earlier` is that of the stored response that it continues."""
        models = {name: model for name in shares if (model := self._catalog.find(name)) and model.ready}
        # Only the engine that has stored a response can go on from it, whatever its weight is now.
        if earlier in models and models[earlier].outside:
            return earlier
        live = [name for name in models if shares[name]]
        if len(live) < 2 or prints is None:
            return max(live or shares, key=shares.__getitem__)
        if (known := earlier or self.conversations.version_of(prints)) in live:
            return known
        well = [
            name for name in live if any(each.state == "serving" for each in models[name].members.values())
        ]
        return self.conversations.draw(prints, shares, well or live)

    def find(self, name: str, allowed: Allowed = None) -> ServedModel | None:
        """Return the model that best stands for a name: for an alias, its heaviest target that is ready."""
        shares = self.targets(name, allowed)
        return self._catalog.find(self.choose(shares, None) if shares else name)

    def get(self, name: str, allowed: Allowed) -> ServedModel:
        """Return what `find` does, or raise RequestError if that is nothing."""
        if (model := self.find(name, allowed)) is None:
            raise self.not_found(name, allowed)
        return model

    def listed(self, allowed: Allowed) -> dict[str, list[ServedModel]]:
        """Return the names that a key can use, each with the served models that answer to it."""
        # Clients wait for a model to be listed, and then expect it to answer.
        loaded = (model for model in self._catalog.served() if not model.is_loading)
        served = {model.name: model for model in loaded if is_allowed(model.name, allowed)}
        names = {name: [model] for name, model in served.items()}
        for name, shares in (self.file.current() if self.file else _NO_ALIASES).named.items():
            targets = sorted(filter(shares.get, shares), key=shares.__getitem__, reverse=True)
            names[name] = [served[target] for target in targets if target in served]
        return {name: models for name, models in names.items() if models}

    def not_found(self, name: str, allowed: Allowed) -> RequestError:
        """Return the error for a name that leads to no known model. Clients take a 404 as final."""
        if shares := self.targets(name, allowed):
            targets = " or ".join(map(repr, filter(shares.get, shares)))
            return unavailable(f"No worker serves {targets}, to which {name[:200]!r} leads.", "no_workers")
        if not self._catalog.all_groups():
            return unavailable("No worker has reported a model yet. Try again shortly.", "no_workers")
        served = ", ".join(map(repr, list(self.listed(allowed))[:10])) or "none now"
        message = f"The model {name[:200]!r} does not exist. Models served here: {served}."
        return RequestError(404, message, param="model", code="model_not_found")
