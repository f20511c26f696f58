"""A stream that is cut and continued with no sockets: the router's planner, and stand-in engines."""

import json
import random

from kvroute_protocols.apis import APIS
from kvroute_protocols.apis.body import Body
from kvroute_protocols.blocks import pack_tokens
from kvroute_protocols.cards import ModelCard, WorkerCard
from kvroute_protocols.engines import ENGINES
from kvroute_router.pipeline.prompts.prompt_tokens import PromptTokens
from kvroute_router.pipeline.resume.planner import Planner
from kvroute_router.pipeline.resume.stream import ClientStream
from kvroute_router.text.model import TextModel
from kvroute_worker.models import builtin_model
from tests.support.stand_in_writer import byte_tokens

TEXT = TextModel(builtin_model.FILES)


class CutStream:
    def __init__(self, kind, path, body, seeds="needed", prompt=None, **card):
        """`prompt` is the text of the prompt, if it is not what the byte model's template writes."""
        api, engine = APIS[path], ENGINES[kind]
        model = ModelCard(name="m", context_length=4096)
        self.card = WorkerCard(model=model, engine=kind, namespace="n", block_size=16, num_blocks=9, **card)
        tokens = byte_tokens(path, body) if prompt is None else list(prompt.encode())
        prompt = PromptTokens(tokens=pack_tokens(tokens), source="router", is_known=True)
        prompt.new_converter = lambda: engine.converter(api.converter, engine.prompt_format)
        self.planner = Planner(api, Body(json.dumps(body).encode()), prompt, TEXT, seeds)
        self.stream = ClientStream(api)

    def begin(self, rng=None):
        """Start the next attempt. Return its plan, or why there can be none."""
        if not self.stream.has_output:
            plan = self.planner.first(self.card, rng or random.Random(0))
        elif hasattr(plan := self.planner.next(self.card, self.stream), "reason"):
            return plan.reason
        else:
            self.planner.adopt(plan, self.stream)
        self.stream.begin(plan.splice, hides_ids=plan.hides_ids)
        return plan
