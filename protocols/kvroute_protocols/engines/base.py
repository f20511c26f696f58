"""What kvroute needs to know of one kind of outside engine."""

from kvroute_protocols.engines.events import EventFormat
from kvroute_protocols.engines.probe import Probe


class Engine:
    """One kind of outside engine. The defaults assume nothing beyond OpenAI's API."""

    # As in --engine, and on a worker's card.
    name: str
    # As its makers write it.
    title: str
    # How a sidecar asks the engine about itself, and how it reads its cache events, if it has any.
    probe: type[Probe] = Probe
    events: EventFormat | None = None
