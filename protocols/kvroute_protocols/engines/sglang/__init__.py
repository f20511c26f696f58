"""What is particular to SGLang."""

from kvroute_protocols.engines.base import Engine
from kvroute_protocols.engines.sglang.events import SglangEvents
from kvroute_protocols.engines.sglang.probe import SglangProbe


class Sglang(Engine):
    name = "sglang"
    title = "SGLang"
    probe = SglangProbe
    events = SglangEvents()
