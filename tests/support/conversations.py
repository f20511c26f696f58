"""One awkward conversation as each API carries it: numbers in columns, parts, tools, system and developer."""

import json

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
APIS = (COMPLETIONS, CHAT, MESSAGES, RESPONSES)
AWKWARD = "Rules:\n\n1. Be brief.\nx  1\n   42    7"
SCHEMA = {"type": "object", "properties": {"day": {"type": "string"}}, "required": ["day"]}
TOOL = {"name": "agenda", "description": "What is planned."}
CALL_ID, ARGUMENTS = "call00001", {"day": "Monday"}
CALL = {"name": "agenda", "arguments": json.dumps(ARGUMENTS)}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def billing_line(number):
    return f"x-anthropic-billing-header: cc_version=2.1.0.0a1; cc_entrypoint=cli; cch={number:05x};"


def conversation(path, opening, rest):
    """`opening` comes first in the prompt, and `rest` last."""
    if path == COMPLETIONS:
        return {"prompt": f"{opening}\n{AWKWARD}\n{rest}", "max_tokens": 1}
    if path == CHAT:
        return {
            "max_tokens": 1,
            "tools": [{"type": "function", "function": {"parameters": SCHEMA, **TOOL}}],
            "messages": [
                {"role": "system", "content": opening},
                {"role": "developer", "content": AWKWARD},
                {"role": "user", "content": parts("Read these notes first.", AWKWARD)},
                {
                    "role": "assistant",
                    "content": None,
                    "reasoning_content": "Let me see.",
                    "tool_calls": [{"id": CALL_ID, "type": "function", "function": CALL}],
                },
                {"role": "tool", "tool_call_id": CALL_ID, "content": parts(AWKWARD, "Done.")},
                {"role": "user", "content": rest},
            ],
        }
    if path == MESSAGES:
        thought = {"type": "thinking", "thinking": "Let me see.", "signature": ""}
        call = {"type": "tool_use", "id": CALL_ID, "name": "agenda", "input": ARGUMENTS}
        result = {"type": "tool_result", "tool_use_id": CALL_ID, "content": parts(AWKWARD, "Done.")}
        return {
            "max_tokens": 1,
            "system": parts(opening, AWKWARD),
            "tools": [{**TOOL, "input_schema": SCHEMA}],
            "messages": [
                {"role": "user", "content": parts("Read these notes first.", AWKWARD)},
                {"role": "assistant", "content": [thought, *parts("I will look."), call]},
                {"role": "user", "content": [result, *parts(rest)]},
            ],
        }
    return {
        "max_output_tokens": 16,
        "instructions": opening,
        "tools": [{"type": "function", **TOOL, "parameters": SCHEMA}],
        "input": [
            {"role": "developer", "content": parts(AWKWARD, kind="input_text")},
            {"role": "user", "content": parts("Read these notes first.", AWKWARD, kind="input_text")},
            {"type": "reasoning", "id": "rs_1", "summary": parts("Let me see.", kind="summary_text")},
            {"type": "function_call", "call_id": CALL_ID, **CALL},
            {"type": "function_call_output", "call_id": CALL_ID, "output": AWKWARD},
            {"role": "user", "content": rest},
        ],
    }
