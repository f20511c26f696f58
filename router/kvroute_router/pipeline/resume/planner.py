"""Chooses how a broken stream goes on, and writes the request for it.

No engine takes "this much is already output". What is sent back becomes prompt, so whatever depends on the
output as such (penalties, a grammar, a parser inside a tool call) can only be restarted and compared.
"""

import random
from collections.abc import Callable, Iterator

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.events import Transcript
from kvroute_protocols.apis.prompt_format import ContentError
from kvroute_protocols.apis.sse import MISSHAPEN
from kvroute_protocols.blocks import unpack_tokens
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines import ENGINES
from kvroute_protocols.engines.token_ids import ASK_FOR_IDS
from kvroute_protocols.errors import RequestError
from kvroute_router.pipeline.lifecycle.carrier import Unmovable
from kvroute_router.pipeline.prompts.prompt_tokens import PromptTokens
from kvroute_router.pipeline.request.trace import ResumeMethod
from kvroute_router.pipeline.resume.audit import TokenAudit, repeats_markup
from kvroute_router.pipeline.resume.options import SamplingOptions
from kvroute_router.pipeline.resume.restart import Restart
from kvroute_router.pipeline.resume.resumption import Resumption
from kvroute_router.pipeline.resume.sent_ids import ids_sent
from kvroute_router.pipeline.resume.stream import ClientStream
from kvroute_router.settings.engines import SeedPolicy
from kvroute_router.text.model import TextModel

# An engine echoes the prompt's ids in one event, which must stay within what we hold of one.
MAX_ECHOED_TOKENS = 400_000
# The echo of a shorter prompt costs next to nothing.
MIN_UNECHOED_TOKENS = 2048
# Enough for the markup with which a chat template opens the reasoning.
_PROMPT_END_TOKENS = 8

_TOO_LONG = Unmovable("too_long", "The reply is too long to be kept.")
_UNREADABLE = Unmovable("unreadable", "Its events are not those of a chat, completion, message or response.")
_DIVERGED = Unmovable("diverged", "Another engine did not go on from the same text.")
_NOT_REPEATABLE = Unmovable(
    "not_repeatable", "It was sampled without a seed, and no engine can take it up where it stands."
)


class Plan(msgspec.Struct, kw_only=True):
    """One attempt's request, and what to do with its events."""

    api: Api
    body: Body
    edits: Json = {}
    # How it continues a reply that has begun.
    method: ResumeMethod | None = None
    splice: Restart | Resumption | None = None
    # Whether we have asked for token ids that the client has not.
    hides_ids: bool = False
    # The tokens that have joined the prompt.
    output: list[int] = []


class Planner:
    """Plans the attempts of one request."""

    def __init__(
        self, api: Api, body: Body, prompt: PromptTokens, text: TextModel | None, seeds: SeedPolicy
    ) -> None:
        self._api, self._body, self._prompt, self._text, self._seeds = api, body, prompt, text, seeds
        self.is_streamed = api.writer is not None and body.get("stream") is True
        self._own_seed: int | None = None
        self._failed_methods: set[ResumeMethod] = set()
        # Whether the transcript has the ids of its text, which holds only until an attempt is spliced on.
        self._transcript_has_ids = False
        # Whether the first engine was spared echoing the prompt, whose ids we know.
        self._uses_known_ids = False
        self._resumption: Resumption | None = None

    def first(self, card: WorkerCard, rng: random.Random) -> Plan:
        """Plan an attempt that starts the reply."""
        plan = Plan(api=self._api, body=self._body)
        if not self.is_streamed:
            return plan
        engine = ENGINES[card.engine]
        abilities, options = (
            engine.abilities(self._api, card),
            SamplingOptions(self._api, self._body, engine, card),
        )
        can_resume, self._own_seed = self._can_resume(card, options), None
        wants_seed = self._seeds == "always" or (self._seeds == "needed" and not can_resume)
        if wants_seed and abilities.takes_seed and not (options.is_greedy or options.is_seeded):
            self._own_seed = plan.edits["seed"] = rng.getrandbits(31)
        self._uses_known_ids = can_resume and abilities.streams_ids and self._can_do_without_ids(options)
        self._transcript_has_ids = can_resume and abilities.streams_ids and not self._uses_known_ids
        plan.hides_ids = self._transcript_has_ids
        if plan.hides_ids:
            plan.edits |= ASK_FOR_IDS
        return plan

    def next(self, card: WorkerCard, stream: ClientStream) -> Plan | Unmovable:
        """Plan an attempt that follows output, or say why there can be none. Call `adopt` if it is made."""
        if not self.is_streamed or stream.is_unreadable:
            return _UNREADABLE
        if stream.sent.is_too_long:
            return _TOO_LONG
        try:
            plans = self._plans(card, stream.sent.read(), stream.prompt_ids)
            plan = next((each for each in plans if each and each.method not in self._failed_methods), None)
        except MISSHAPEN:
            stream.is_unreadable = True
            return _UNREADABLE
        finally:
            self._body.forget_values()
        return plan or (_DIVERGED if self._failed_methods else _NOT_REPEATABLE)

    def adopt(self, plan: Plan, stream: ClientStream) -> None:
        """Note that this plan is being carried out."""
        self._resumption = plan.splice if isinstance(plan.splice, Resumption) and plan.hides_ids else None
        self._transcript_has_ids = plan.hides_ids and self._resumption is None
        stream.sent.read().token_ids = []

    def rule_out(self, method: ResumeMethod) -> None:
        """Never try this method again, since an engine has diverged with it."""
        self._failed_methods.add(method)

    def _can_resume(self, card: WorkerCard, options: SamplingOptions) -> bool:
        """Return whether this engine is known to go on rightly from the reply's tokens so far."""
        api, text = self._api.resumes_through or self._api, self._text
        return (
            text is not None
            # The parsers of gpt-oss's Harmony format always begin in a message's header.
            and not (api.converter and text.is_harmony)
            and ENGINES[card.engine].abilities(api, card).resumes
            and self._prompt.num_tokens <= MAX_ECHOED_TOKENS
            and self._prompt.is_single
            # A seeded generator starts anew with each request, and the client expects the seed's reply.
            and not (options.is_seeded and not options.is_greedy)
            and options.allow_resuming()
        )

    def _can_do_without_ids(self, options: SamplingOptions) -> bool:
        """Return whether the reply can be resumed from our ids of its prompt and the client's text.

        No engine gives the output's ids without echoing the prompt's. A greedy reply needs the very ids that
        it had, and reasoning needs those of its markers.
        """
        prompt, text = self._prompt, self._text
        has_all_text = text is not None and not (self._api.converter and text.may_reason)
        is_worth_it = prompt.is_known and prompt.num_tokens >= MIN_UNECHOED_TOKENS
        return is_worth_it and has_all_text and not options.is_greedy

    def _plans(self, card: WorkerCard, sent: Transcript, echoed_ids: bytes | None) -> Iterator[Plan | None]:
        """Yield the quickest plan first. A reply that should be repeatable goes on only in ways that are."""
        api, text = self._api, self._text
        options = SamplingOptions(api, self._body, ENGINES[card.engine], card)
        has_only_words = bool(sent.texts) and sent.texts.keys() <= {api.answer_key, *api.reasoning_keys}
        can_resume = has_only_words and self._can_resume(card, options)
        prompt_ids = msgspec.json.decode(echoed_ids, type=list[int]) if can_resume and echoed_ids else None
        if can_resume and self._uses_known_ids:
            prompt_ids = unpack_tokens(self._prompt.tokens)
        answer = sent.texts.get(api.answer_key, "")
        reasoning = next((sent.texts[key] for key in api.reasoning_keys if key in sent.texts), "")
        ids = self._resumption.output_ids if self._resumption else sent.token_ids * self._transcript_has_ids
        if text and prompt_ids and (ids or (self._uses_known_ids and not reasoning)):
            context = [] if api.converter else prompt_ids
            cut = ids_sent(reasoning, answer, ids, text, context) if ids else ([], answer)
            # Tokenized anew, a greedy reply might take another turn; and stop strings are found late.
            if cut and not (options.is_greedy and (cut[1] or options.stops)):
                output = cut[0] + unpack_tokens(text.tokenizer.encode(cut[1]))
                yield self._resume("ids", card, options, sent, prompt_ids, output)
        if options.is_greedy or options.is_seeded or not sent.texts:
            yield self._restart(card, sent)
            return
        if text and can_resume and not reasoning and self._can_send_back(answer, text):
            yield self._resume(
                "text", card, options, sent, prompt_ids, unpack_tokens(text.tokenizer.encode(answer))
            )
        if self._own_seed is not None:
            yield self._restart(card, sent)

    def _can_send_back(self, answer: str, text: TextModel) -> bool:
        """Return whether the client's text, put after the prompt, would be what the model has written."""
        prompt_end = text.tokenizer.decode(unpack_tokens(self._prompt.tokens)[-_PROMPT_END_TOKENS:])
        # An engine may trim what is sent back as text, and white space alone would then come twice.
        return bool(answer.strip()) and not repeats_markup(answer, prompt_end)

    def _restart(self, card: WorkerCard, sent: Transcript) -> Plan:
        """Return the plan that makes the reply again, and passes on only what the client lacks."""
        api, abilities = self._api, ENGINES[card.engine].abilities(self._api, card)
        plan = Plan(api=api, body=self._body, method="restart", splice=Restart(api, sent))
        if self._own_seed is not None:
            plan.edits["seed"] = self._own_seed
        if abilities.takes_reply_id and api.is_stored(self._body):
            # The reply is to be stored under the id that the client has.
            plan.edits["request_id"] = api.stored_part(sent.first_event)["id"]
        # With nothing to compare, the reply is as free to move later as a new one.
        plan.hides_ids = self._transcript_has_ids and not sent.texts and abilities.streams_ids
        if plan.hides_ids:
            plan.edits |= ASK_FOR_IDS
        return plan

    def _resume(
        self,
        method: ResumeMethod,
        card: WorkerCard,
        options: SamplingOptions,
        sent: Transcript,
        prompt_ids: list[int] | None,
        output: list[int],
    ) -> Plan | None:
        """Plan to send `output` back after the prompt, whose ids the first engine may have echoed."""
        engine, text, api = ENGINES[card.engine], self._text, self._api.resumes_through or self._api
        assert text is not None and self._api.writer is not None
        body, answer = self._body, sent.texts.get(self._api.answer_key, "")
        if api is not self._api:
            if (converted := self._as_chat(sent)) is None:
                return None
            body, prompt_ids = converted, unpack_tokens(self._prompt.tokens)
        # Ids are exact, so text is sent only to an engine that takes no ids, or has ignored them.
        sends_ids = prompt_ids is not None and (method == "ids" or api is not self._api or not api.converter)
        edits = engine.ids_edits(api, [*(prompt_ids or ()), *output]) if sends_ids else None
        if edits is None and method == "text" and api.converter:
            messages = body.values(["messages"])["messages"]
            edits = None if messages[-1]["role"] == "assistant" else engine.text_edits(api, messages, answer)
        streams_ids = engine.abilities(api, card).streams_ids
        if edits is None or (streams_ids and prompt_ids is None):
            return None
        limit, left = options.limit, 1
        if limit is not None:
            left = limit - len(output)
            edits |= dict.fromkeys(api.limit_fields, max(1, left))
        if min_tokens := body.get("min_tokens", int):
            edits["min_tokens"] = max(0, min_tokens - len(output))
        writer = self._api.writer(self._body, "", "", {})
        writer.resume(sent)
        edits["stream_options"] = {
            "include_usage": True,
            "continuous_usage_stats": writer.wants_running_usage,
        }
        resumption = Resumption(
            api,
            engine,
            writer,
            TokenAudit(text, output, answer, has_tools=bool(body.get("tools"))),
            output_ids=output,
            answer=answer,
            stops=options.stops,
            is_at_limit=left <= 0,
            is_right_prompt=_prompt_check(prompt_ids or [], output, text) if streams_ids else None,
        )
        return Plan(
            api=api,
            body=body,
            edits=edits,
            method=method,
            splice=resumption,
            hides_ids=streams_ids,
            output=output,
        )

    def _as_chat(self, sent: Transcript) -> Body | None:
        """Return the request as a chat, if that is known to have the prompt that the first engine had."""
        prompt, stated = self._prompt, self._api.usage_in(sent.first_event)
        if prompt.new_converter is None or prompt.source == "estimate":
            return None
        try:
            chat = (converter := prompt.new_converter()).whole_chat(self._body)
        except (ContentError, RequestError):
            return None
        if stated and stated.prompt_tokens:
            is_same = stated.prompt_tokens == prompt.num_tokens
        else:
            is_same = not converter.left_out or (
                prompt.agreement is not None and prompt.agreement.has_same_count
            )
        given = {name: value for name, value in chat.items() if value is not None}
        return Body(msgspec.json.encode(given)) if is_same else None


def _prompt_check(
    prompt_ids: list[int], output: list[int], text: TextModel
) -> Callable[[bytes | None], bool]:
    """Return a test of whether the ids that an engine echoes are the first prompt's and then the output's."""

    def is_right(echoed: bytes | None) -> bool:
        ids = msgspec.json.decode(echoed or b"[]", type=list[int])
        first, rest = ids[: len(prompt_ids)], ids[len(prompt_ids) :]
        return first == prompt_ids and text.tokenizer.decode(rest) == text.tokenizer.decode(output)

    return is_right
