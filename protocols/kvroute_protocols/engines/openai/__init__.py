"""Any other server that has OpenAI's routes, such as llama.cpp's."""

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines.base import NO_ABILITIES, Abilities, Engine
from kvroute_protocols.engines.openai.probe import OpenaiProbe

_SEEDED = Abilities(takes_seed=True)


class OpenaiCompatible(Engine):
    """A server of which nothing is known beyond OpenAI's API."""

    name = "openai"
    title = "an OpenAI-compatible server"
    probe = OpenaiProbe
    # llama.cpp closes its connection after a stream, though it says that it will keep it.
    headers = (("connection", "close"),)
    # llama.cpp would run the request in this slot, with what another has left there.
    tenant_removed_fields = frozenset({"id_slot"})

    def abilities(self, api: Api, card: WorkerCard) -> Abilities:
        return _SEEDED if api in (CHAT, COMPLETIONS) else NO_ABILITIES
