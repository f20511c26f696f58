"""A toy API: {"ask": "..."} is answered by events {"say": "..."} and then {"bye": true}."""

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.conversion import Converter
from kvroute_protocols.apis.events import Stage, parts_in
from kvroute_protocols.apis.sse import encode_event
from kvroute_protocols.apis.writer import Writer


class ToyConverter(Converter):
    prompt_fields = ("ask",)

    def prompt(self, request, earlier=()):
        return {"messages": [{"role": "user", "content": request["ask"]}]}


class ToyWriter(Writer):
    def resume(self, sent):
        """Its events have no ids or numbers to go on from."""

    def write(self, delta, usage=None):
        return encode_event({"say": delta.text}) if delta.text else b""

    def end(self, last, usage, extra):
        return self.write(last) + encode_event({"bye": True})

    def whole(self, choices, usage, extra):
        return {"say": choices[0].text}


class ToyApi(Api):
    converter = ToyConverter
    writer = ToyWriter
    resumes_through = CHAT
    answer_key = (0, "say")

    def stage_of(self, event):
        return Stage.LAST if "bye" in event else Stage.OUTPUT

    def parts_of(self, event):
        return parts_in((0,), event, "say")


TOY_API = ToyApi("/toy", "Ask a toy", {"ask": "Hello."})
