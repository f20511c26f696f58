"""A toy engine, which goes on from a chat's `said`, and gives the ids of what it has `made` at the end."""

from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.engines.base import Abilities, Engine


class ToyEngine(Engine):
    name = "toy"
    title = "a toy"

    def abilities(self, api, card):
        return Abilities(resumes=api is CHAT)

    def text_edits(self, api, messages, text):
        return {"said": text}

    def output_ids_in(self, event):
        return event.get("made", [])
