"""Streamed replies as the official clients put them together."""

import json
from dataclasses import dataclass, field

import anthropic
from openai.lib.streaming.chat import ChatCompletionStreamState

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "minLength": 40}},
    "required": ["a"],
    "additionalProperties": False,
}


@dataclass
class Assembled:
    text: str = ""
    reasoning: str = ""
    # The name and the arguments of each.
    calls: list = field(default_factory=list)
    finish: str = ""
    # Of the prompt and of the output.
    usage: tuple = ()


async def chat(site, prompt, limit, **fields):
    state, chunks = ChatCompletionStreamState(), []
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": limit}
    messages, model = [{"role": "user", "content": prompt}], fields.pop("model")
    async for chunk in await site.client.chat.completions.create(
        model=model, messages=messages, **options, extra_body=fields
    ):
        state.handle_chunk(chunk)
        chunks.append(chunk)
    _check_chunks(chunks)
    assert sum(bool(choice.delta.role) for chunk in chunks for choice in chunk.choices) == 1
    whole = state.current_completion_snapshot
    message, usage = whole.choices[0].message, whole.usage
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None) or ""
    counts = usage.prompt_tokens, usage.completion_tokens
    return Assembled(message.content or "", reasoning, calls, whole.choices[0].finish_reason, counts)


async def completions(site, prompt, limit, **fields):
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": limit}
    stream = await site.client.completions.create(
        model=fields.pop("model"), prompt=prompt, **options, extra_body=fields
    )
    _check_chunks(chunks := [chunk async for chunk in stream])
    choices, usage = [choice for chunk in chunks for choice in chunk.choices], chunks[-1].usage
    text, counts = "".join(choice.text for choice in choices), (usage.prompt_tokens, usage.completion_tokens)
    return Assembled(text, finish=choices[-1].finish_reason, usage=counts)


def _check_chunks(chunks):
    assert len({chunk.id for chunk in chunks}) == 1
    assert sum(bool(choice.finish_reason) for chunk in chunks for choice in chunk.choices) == 1
    assert (
        chunks[-1].usage.total_tokens == chunks[-1].usage.prompt_tokens + chunks[-1].usage.completion_tokens
    )
    assert not [chunk for chunk in chunks if 'token_ids":[' in chunk.model_dump_json()]


async def messages(site, prompt, limit, **fields):
    options = {
        "model": fields.pop("model"),
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": limit,
    }
    if not hasattr(site, "anthropic"):
        site.anthropic = anthropic.AsyncAnthropic(
            base_url=site.url, api_key="none", max_retries=0, http_client=None
        )
        site._stack.push_async_callback(site.anthropic.close)
    async with site.anthropic.messages.stream(**options, extra_body=fields) as stream:
        events = [event async for event in stream if event.type.startswith(("message_", "content_block_"))]
        whole = await stream.get_final_message()
    framing = [
        (event.type, getattr(event, "index", None)) for event in events if event.type != "content_block_delta"
    ]
    blocks = [(f"content_block_{end}", at) for at in range(len(whole.content)) for end in ("start", "stop")]
    assert framing == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    texts = [block.text for block in whole.content if block.type == "text"]
    assert len(texts) <= 1
    usage = whole.usage
    prompt_tokens = (
        usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    )
    return Assembled(
        "".join(texts),
        "".join(block.thinking for block in whole.content if block.type == "thinking"),
        [
            (block.name, json.dumps(block.input, ensure_ascii=False))
            for block in whole.content
            if block.type == "tool_use"
        ],
        whole.stop_reason,
        (prompt_tokens, usage.output_tokens),
    )


async def responses(site, prompt, limit, **fields):
    options = {"model": fields.pop("model"), "input": prompt, "max_output_tokens": limit}
    async with site.client.responses.stream(**options, extra_body={"store": False} | fields) as stream:
        events = [event async for event in stream]
    whole = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].response.id == whole.id
    added = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert added == [event.item.id for event in events if event.type == "response.output_item.done"]
    assert {event.item_id for event in events if hasattr(event, "item_id")} <= set(added)

    def joined(kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    text = joined("output_text")
    assert whole.output_text == text
    assert "".join(event.text for event in events if event.type == "response.output_text.done") == text
    calls = [(item.name, item.arguments) for item in whole.output if item.type == "function_call"]
    usage = whole.usage.input_tokens, whole.usage.output_tokens
    return Assembled(text, joined("reasoning_text"), calls, whole.status, usage)


APIS = {"chat": chat, "completions": completions, "messages": messages, "responses": responses}
