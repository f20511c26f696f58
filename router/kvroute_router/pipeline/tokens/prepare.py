"""An OpenAI request as work for the token side: checked, tokenized, and one TokenRequest for each choice."""

import random
from collections.abc import Callable

import msgspec

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.schema import ChatRequest, CompletionRequest, Nvext
from kvroute_protocols.apis.writer import Writer
from kvroute_protocols.blocks import TOKEN_BYTES, unpack_tokens
from kvroute_protocols.messages import Sampling
from kvroute_router.errors import RequestError, too_long
from kvroute_router.fleet.catalog import ServedModel
from kvroute_router.pipeline.request.caller import Caller, first_given
from kvroute_router.pipeline.request.token_request import HashedPrompt, SharedPrompt, TokenRequest
from kvroute_router.pipeline.tokens.choice import Choice
from kvroute_router.pipeline.tokens.constraints import Constraints, chat_constraints, plain_constraints
from kvroute_router.pipeline.tokens.encoder import PromptEncoder, chat_of, prompts_of
from kvroute_router.pipeline.tokens.strict_calls import StrictCalls
from kvroute_router.text.reasoning import PROMPT_END_CHARS

# Dividing logits by less would overflow, and the draw is as good as greedy.
_LOWEST_TEMPERATURE = 1e-5
_CONTEXT_BYTES = 8 * TOKEN_BYTES
# A shorter prompt is cheaper to send again than the retry that sharing it can cost.
_MIN_SHARED_BYTES = 1024 * TOKEN_BYTES
# Each choice repeats its prompt, so a small request could ask for a reply of gigabytes.
MAX_ECHOED_TOKENS, MAX_PROMPT_LOGPROBS = 2**22, 2**21
NO_NVEXT = Nvext()


class PlannedChoice(msgspec.Struct):
    """One choice's work for a worker, and what turns its tokens into text."""

    request: TokenRequest
    choice: Choice
    # The first choice of each prompt is the one whose prompt counts in the usage.
    is_first_of_prompt: bool
    # The prompt's text, if the reply is to start with it.
    echo: str | None = None
    # Score the prompt and nothing else: the one token that a worker must make is dropped.
    prompt_only: bool = False


class Plan(msgspec.Struct, kw_only=True):
    """A request that is ready to be placed on our own workers."""

    model: ServedModel
    choices: list[PlannedChoice]
    nvext: Nvext
    # The names of the fields, tools and parts that it has and that have no effect.
    ignored: list[str]
    writer: Writer
    # Takes the finished reply, if that is to be stored.
    store: Callable[[Json], None] | None


async def prepare(
    encoder: PromptEncoder, request: ChatRequest | CompletionRequest, caller: Caller, rng: random.Random
) -> list[PlannedChoice]:
    """Return the request's choices, or raise RequestError. Nothing is booked."""
    text, nvext, salt = encoder.text, request.nvext or NO_NVEXT, caller.salt(request.cache_salt)
    placement = caller.placement(nvext, request.service_tier)
    if isinstance(request, ChatRequest):
        constraints, echo = chat_constraints(request, encoder.card, text), False
    else:
        constraints, echo = plain_constraints(request), bool(request.echo)
    sampling = _sampling(request, constraints, encoder)

    chat_prompt, given = None, None
    if nvext.token_data is not None:
        if placement["worker_id"] is None:
            message = "`nvext.token_data` works only together with `nvext.backend_instance_id`."
            raise RequestError(400, message, param="nvext.token_data")
        prompts = [encoder.ids(nvext.token_data, "nvext.token_data")]
    elif isinstance(request, CompletionRequest):
        prompts = await encoder.each(given := prompts_of(request), salt)
    elif nvext.use_raw_prompt:
        prompts = [
            await encoder.plain("".join(message["content"] for message in chat_of(request).messages), salt)
        ]
    else:
        chat_prompt = await encoder.chat(chat_of(request), salt)
        prompts = [chat_prompt.tokens]

    if echo:
        _check_echo(sum(map(len, prompts)) // TOKEN_BYTES * (request.n or 1), sampling.logprobs)
    stops = [
        stop for stop in ([request.stop] if isinstance(request.stop, str) else request.stop or ()) if stop
    ]
    seed = rng.getrandbits(63) if request.seed is None else request.seed
    prompt_end = chat_prompt.text_from(-PROMPT_END_CHARS) if chat_prompt else ""
    choices: list[PlannedChoice] = []
    for number, prompt in enumerate(prompts):
        _check_length(len(prompt) // TOKEN_BYTES, sampling.max_tokens, encoder.card.context_length)
        echoed = None
        if echo:
            source = given[number] if given else None
            echoed = source if isinstance(source, str) else text.tokenizer.decode(unpack_tokens(prompt))
        shared = SharedPrompt() if (request.n or 1) > 1 and len(prompt) >= _MIN_SHARED_BYTES else None
        hashed = HashedPrompt()
        for sample in range(request.n or 1):
            index = len(choices)
            token_request = TokenRequest(
                request_id=f"{caller.request_id}-{index}" if index else caller.request_id,
                prompt=prompt,
                shared=shared,
                hashed=hashed,
                sampling=msgspec.structs.replace(sampling, seed=(seed + sample) % 2**63),
                salt=salt,
                **placement,
            )
            # A chat's reply starts a new text, where a completion continues the prompt.
            context = () if chat_prompt else unpack_tokens(prompt[-_CONTEXT_BYTES:])
            new_splitter, new_parser = constraints.new_reasoning_splitter, constraints.new_call_parser
            choice = Choice(
                index,
                text.detokenizer(context, constraints.markers),
                stops=stops,
                stop_ids=request.stop_token_ids or (),
                min_tokens=sampling.min_tokens,
                reasoning=new_splitter(prompt_end) if new_splitter else None,
                calls=new_parser() if new_parser else None,
                strict_calls=StrictCalls(constraints.strict_schemas) if constraints.strict_schemas else None,
            )
            choices.append(PlannedChoice(token_request, choice, not sample, echoed, _limit(request) == 0))
    return choices


def _sampling(
    request: ChatRequest | CompletionRequest, constraints: Constraints, encoder: PromptEncoder
) -> Sampling:
    """Return the request's sampling options, and refuse those that contradict each other."""
    limit, echo = _limit(request), isinstance(request, CompletionRequest) and bool(request.echo)
    if limit == 0 and not echo:
        raise RequestError(400, "`max_tokens` must be at least 1, unless `echo` is set.", param="max_tokens")
    if limit is not None and (request.min_tokens or 0) > limit:
        raise RequestError(400, f"`min_tokens` is above the limit of {limit} tokens.", param="min_tokens")
    if request.logit_bias:
        encoder.ids(list(request.logit_bias), "logit_bias")
    if isinstance(request, CompletionRequest):
        logprobs = request.logprobs
    elif request.top_logprobs and not request.logprobs:
        raise RequestError(400, "`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    else:
        logprobs = (request.top_logprobs or 0) if request.logprobs else None
    temperature = 1.0 if request.temperature is None else request.temperature
    is_greedy = temperature < _LOWEST_TEMPERATURE or request.top_p == 0
    return Sampling(
        temperature=0.0 if is_greedy or (request.nvext and request.nvext.greed_sampling) else temperature,
        top_p=request.top_p or 1.0,
        top_k=max(0, request.top_k or 0),
        min_p=request.min_p or 0.0,
        presence_penalty=request.presence_penalty or 0.0,
        frequency_penalty=request.frequency_penalty or 0.0,
        repetition_penalty=request.repetition_penalty or 1.0,
        logit_bias=request.logit_bias or {},
        max_tokens=None if limit is None else max(1, limit),
        min_tokens=request.min_tokens or 0,
        ignore_eos=bool(request.ignore_eos),
        logprobs=logprobs,
        prompt_logprobs=echo and logprobs is not None,
        json_schema=constraints.json_schema,
        grammar=constraints.grammar,
    )


def _limit(request: ChatRequest | CompletionRequest) -> int | None:
    return first_given(request.max_completion_tokens, request.max_tokens)


def _check_echo(tokens: int, logprobs: int | None) -> None:
    """Refuse a request that would echo more tokens or log probabilities than the limits allow."""
    scores = 0 if logprobs is None else tokens * (1 + logprobs)
    for count, limit, what in (
        (tokens, MAX_ECHOED_TOKENS, "tokens"),
        (scores, MAX_PROMPT_LOGPROBS, "log probabilities"),
    ):
        if count > limit:
            message = f"With `echo`, the choices would repeat {count} {what}, but the limit is {limit}."
            raise RequestError(400, f"{message} Split the request.", param="echo", code="invalid_value")


def _check_length(prompt_tokens: int, max_tokens: int | None, context_length: int) -> None:
    if not prompt_tokens:
        raise RequestError(400, "The prompt has no tokens.", param="prompt", code="invalid_value")
    if prompt_tokens + (max_tokens or 1) > context_length:
        reply = max_tokens or "at least 1"
        raise too_long(context_length, f"the prompt has {prompt_tokens} and the reply needs {reply}")
