"""The ways in which a broken stream can go on, which of them is right, and what each asks of an engine.

No engine takes "this much is already output". What is sent back becomes prompt, so whatever depends on the
output as such (penalties, a grammar, a parser inside a tool call) can only be restarted and compared.
"""

import random
from collections.abc import Iterator
from typing import Any

import msgspec

from kvroute_protocols.blocks import unpack_tokens
from kvroute_router.pipeline.forward.continuation.apis import Api
from kvroute_router.pipeline.forward.continuation.events import MISSHAPEN, Json
from kvroute_router.pipeline.forward.continuation.splice import Resume, Splice, prompt_tokens_in, reasoning_in
from kvroute_router.pipeline.forward.continuation.stream import ClientStream
from kvroute_router.pipeline.forward.continuation.traits import Traits, read_traits
from kvroute_router.pipeline.forward.continuation.transcript import Transcript
from kvroute_router.pipeline.lifecycle.carrier import Unmovable
from kvroute_router.pipeline.request import paths
from kvroute_router.pipeline.request.token_request import TokenRequest
from kvroute_router.pipeline.request.trace import Way
from kvroute_router.settings.engines import SeedPolicy
from kvroute_router.text.model import TextModel

# An engine echoes the prompt's ids in one event, which must stay within what we hold of one.
MAX_ECHOED_TOKENS = 400_000
_STREAMS_IDS = {("vllm", paths.CHAT), ("vllm", paths.COMPLETIONS), ("sglang", paths.COMPLETIONS)}
_TAKES_SEED = {paths.CHAT, paths.COMPLETIONS}
_LIMIT_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_DEFAULT_COMPLETION_TOKENS = 16

_TOO_LONG = Unmovable("too_long", "The reply is too long to be kept.")
_UNREADABLE = Unmovable("unreadable", "Its events are not those of a chat, completion, message or response.")
_DIVERGED = Unmovable("diverged", "Another engine did not go on from the same text.")
_NOT_REPEATABLE = Unmovable(
    "not_repeatable", "It was sampled without a seed, and no engine can take it up where it stands."
)


class Plan(msgspec.Struct, kw_only=True):
    body: bytes
    way: Way | None = None
    splice: Splice | None = None
    hides_ids: bool = False
    # The tokens that have joined the prompt.
    output: list[int] = []


class Continuation:
    """For one request."""

    def __init__(self, request: TokenRequest, path: str, body: bytes, api: Api, seeds: SeedPolicy) -> None:
        self._request = request
        self._path = path
        self._body = body
        self._api = api
        self._seeds = seeds
        is_known = path in (paths.CHAT, paths.COMPLETIONS, paths.MESSAGES, paths.RESPONSES)
        self._traits = read_traits(body) if is_known else None
        self._own_seed: int | None = None
        self._failed_ways: set[Way] = set()
        # The transcript's ids are those of its text only while every attempt has streamed them.
        self._has_ids = False

    def first(self, engine: str, rng: random.Random) -> Plan:
        """For an attempt that starts the reply."""
        traits, added = self._traits, Json()
        if traits is None or engine not in ("vllm", "sglang"):
            return Plan(body=self._body)
        can_resume = traits.can_resume(engine, self._path)
        wants_seed = self._seeds == "always" or (self._seeds == "needed" and not can_resume)
        self._own_seed = None
        if wants_seed and not (traits.is_greedy or traits.is_seeded) and self._takes_seed(engine):
            self._own_seed = added["seed"] = rng.getrandbits(31)
        self._has_ids = (
            can_resume
            and (engine, self._path) in _STREAMS_IDS
            and not traits.is_seeded
            and self._request.num_prompt_tokens <= MAX_ECHOED_TOKENS
        )
        if self._has_ids:
            added["return_token_ids"] = True
        # A later key beats an earlier one in both engines, so the body need not be parsed.
        rest = msgspec.json.encode(added)[1:]
        return Plan(
            body=b"%b,%b" % (self._body.rstrip()[:-1], rest) if added else self._body, hides_ids=self._has_ids
        )

    def next(self, engine: str, stream: ClientStream, text: TextModel | None) -> Plan | Unmovable:
        """For an attempt that follows output. Call `adopt` if it is used."""
        if self._traits is None or stream.is_unreadable:
            return _UNREADABLE
        if stream.sent.is_too_long:
            return _TOO_LONG
        try:
            plans = self._plans(self._traits, engine, stream.sent.read(), stream.prompt_ids, text)
            plan = next((each for each in plans if each and each.way not in self._failed_ways), None)
        except MISSHAPEN:
            stream.is_unreadable = True
            return _UNREADABLE
        return plan or (_DIVERGED if self._failed_ways else _NOT_REPEATABLE)

    def adopt(self, plan: Plan, stream: ClientStream) -> None:
        self._has_ids = plan.hides_ids
        stream.sent.read().token_ids = list(plan.output)

    def rule_out(self, way: Way) -> None:
        self._failed_ways.add(way)

    def _takes_seed(self, engine: str) -> bool:
        return self._path in _TAKES_SEED or (engine, self._path) == ("vllm", paths.RESPONSES)

    def _plans(
        self, traits: Traits, engine: str, sent: Transcript, prompt_ids: bytes | None, text: TextModel | None
    ) -> Iterator[Plan | None]:
        """The quickest first. What the client can expect to be repeatable goes on only in ways that are."""
        is_seeded = self._takes_seed(engine) and traits.is_seeded and not traits.is_greedy
        reasoning = reasoning_in(sent)
        has_only_words = sent.texts.keys() <= {self._api.content_key, *reasoning}
        resumes = (
            text is not None and has_only_words and traits.can_resume(engine, self._path) and not is_seeded
        )
        if (
            resumes
            and text
            and sent.texts
            and self._has_ids
            and prompt_ids
            and (engine, self._path) in _STREAMS_IDS
        ):
            yield self._by_ids(traits, sent, msgspec.json.decode(prompt_ids, type=list[int]), text)
        if traits.is_greedy or is_seeded or not sent.texts:
            yield self._restart(engine, sent)
            return
        if resumes and text and not reasoning:
            yield self._by_text(traits, engine, sent, text)
        if self._own_seed is not None:
            yield self._restart(engine, sent)

    def _restart(self, engine: str, sent: Transcript) -> Plan:
        fields = self._fields()
        if self._own_seed is not None:
            fields["seed"] = self._own_seed
        if self._path == paths.RESPONSES and fields.get("store") is not False and engine != "openai":
            # So that it is stored under the id that the client has.
            fields["request_id"] = sent.first["response"]["id"]
        # With nothing to compare, the reply is as free to move later as a new one.
        if hides_ids := self._has_ids and not sent.texts and (engine, self._path) in _STREAMS_IDS:
            fields["return_token_ids"] = True
        return Plan(
            body=msgspec.json.encode(fields),
            way="restart",
            splice=Splice(self._api, sent),
            hides_ids=hides_ids,
        )

    def _by_ids(self, traits: Traits, sent: Transcript, prompt: list[int], text: TextModel) -> Plan | None:
        content, reasoning = (
            sent.texts.get(self._api.content_key, ""),
            "".join(list(reasoning_in(sent).values())[:1]),
        )
        context = prompt if self._path == paths.COMPLETIONS else []
        cut = _ids_of(reasoning, content, sent.token_ids, text, context)
        # Tokenized anew, a greedy reply might take another turn; and stop strings are found late.
        if cut is None or (traits.is_greedy and (cut[1] or traits.stops)):
            return None
        output = cut[0] + unpack_tokens(text.tokenizer.encode(cut[1]))
        fields, ids = self._fields() | {"return_token_ids": True}, prompt + output
        if self._path == paths.COMPLETIONS:
            fields["prompt"] = ids
        else:
            fields["kv_transfer_params"] = {"prompt_token_ids": ids}
        plan = self._resume("ids", fields, traits, sent, output, len(prompt), msgspec.json.encode(ids))
        plan.hides_ids = True
        return plan

    def _by_text(self, traits: Traits, engine: str, sent: Transcript, text: TextModel) -> Plan | None:
        fields, content, request = self._fields(), sent.texts[self._api.content_key], self._request
        output = unpack_tokens(text.tokenizer.encode(content))
        num_prompt_tokens = None if request.opaque else request.num_prompt_tokens
        if self._path == paths.COMPLETIONS and isinstance(fields["prompt"], str):
            fields["prompt"] += content
        elif self._path == paths.CHAT and fields["messages"][-1]["role"] != "assistant":
            fields["messages"].append({"role": "assistant", "content": content})
            fields |= {"continue_final_message": True} | (
                {"add_generation_prompt": False} if engine == "vllm" else {}
            )
        elif (
            self._path == paths.MESSAGES
            and prompt_tokens_in(sent.first["message"]["usage"]) == num_prompt_tokens
        ):
            # No last turn is continued there, but ids can replace the whole prompt.
            fields["kv_transfer_params"] = {"prompt_token_ids": unpack_tokens(request.prompt) + output}
        elif self._path == paths.RESPONSES:
            given, part = fields["input"], {"type": "output_text", "text": content, "annotations": []}
            item = {
                "type": "message",
                "role": "assistant",
                "id": "msg_0",
                "status": "in_progress",
                "content": [part],
            }
            fields["input"] = [
                *([{"role": "user", "content": given}] if isinstance(given, str) else given),
                item,
            ]
        else:
            return None
        return self._resume("text", fields, traits, sent, output, num_prompt_tokens)

    def _resume(
        self,
        way: Way,
        fields: Json,
        traits: Traits,
        sent: Transcript,
        output: list[int],
        num_prompt_tokens: int | None,
        prompt_ids: bytes | None = None,
    ) -> Plan:
        if self._path == paths.COMPLETIONS:
            fields.setdefault("max_tokens", _DEFAULT_COMPLETION_TOKENS)
        left = {name: fields[name] - len(output) for name in _LIMIT_FIELDS if fields.get(name)}
        fields |= {name: max(1, count) for name, count in left.items()}
        if fields.get("min_tokens"):
            fields["min_tokens"] = max(0, fields["min_tokens"] - len(output))
        splice = Resume(
            self._api,
            sent,
            num_tokens=len(output),
            is_at_limit=next(iter(left.values()), 1) <= 0,
            stops=traits.stops,
            num_prompt_tokens=num_prompt_tokens,
            prompt_ids=prompt_ids,
        )
        return Plan(body=msgspec.json.encode(fields), way=way, splice=splice, output=output)

    def _fields(self) -> dict[str, Any]:
        return msgspec.json.decode(self._body, type=Json)


def _ids_of(
    reasoning: str, content: str, ids: list[int], text: TextModel, context: list[int]
) -> tuple[list[int], str] | None:
    """The leading ids whose text the client has in full, and what more it has. None if the two disagree.

    Ids run ahead of text: an engine holds back half a character, and what may begin a stop string or a call.
    """
    step = text.detokenizer(context).step
    pieces = list(map(step, ids))
    decoded = "".join(pieces)
    if reasoning:
        # Markers lie before and between the two.
        start = decoded.find(reasoning)
        rest = decoded[start + len(reasoning) :]
        if start < 0 or (content and not rest.endswith(content) and rest.count(content) != 1):
            return None
        end = start + len(reasoning) + (rest.rfind(content) + len(content) if content else 0)
    elif decoded.startswith(content) or decoded.endswith(content):
        end = len(content) if decoded.startswith(content) else len(decoded)
    else:
        return None
    count = covered = length = 0
    for number, piece in enumerate(pieces, 1):
        if (length := length + len(piece)) > end:
            break
        if piece:
            count, covered = number, length
    return ids[:count], decoded[covered:end]
