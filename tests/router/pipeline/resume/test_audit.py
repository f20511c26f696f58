"""What real parsers were seen to make of a resumed reply. tests/engines/test_parsers.py runs the parsers."""

import json

import pytest

from tests.support.cut_stream import CutStream

CHAT = "/v1/chat/completions"
CALL = {"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": "{}"}}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def text(content):
    return {"content": content}


def reasoning(content):
    return {"reasoning": content}


def chunk(tokens, delta, finish=None, **fields):
    choice = {"index": 0, "delta": delta, "finish_reason": finish, "token_ids": list(tokens.encode())}
    return b"data: %b\n\n" % json.dumps({"choices": [choice], **fields}, separators=(",", ":")).encode()


def resumed(sent, steps, tools=TOOLS):
    """Return the client's stream after a second engine's steps. Each is its tokens' text, and its delta."""
    cut = CutStream(
        "vllm", CHAT, {"stream": True, "messages": [{"role": "user", "content": "?"}], "tools": tools}
    )
    cut.begin()
    cut.stream.feed(chunk(*sent, prompt_token_ids=[1]), False)
    echo = cut.begin().edits["kv_transfer_params"]
    events = [chunk("", {}, **echo), *(chunk(*step) for step in steps), chunk("", {}, "stop")]
    cut.stream.feed(b"".join(events) + b"data: [DONE]\n\n", True)
    return cut.stream


SAID, THOUGHT = ("See", text("See")), ("<think>Hm", reasoning("Hm"))
WRONG = {
    "a list is swallowed": (SAID, [("[1]", {})]),
    "a list becomes a call": (SAID, [("[f()]", CALL)]),
    "white space is trimmed": (SAID, [("\n", {}), ("it", text("it"))]),
    "a marker is added": (SAID, [(" it", text("<think> it"))]),
    "reasoning comes as text": (THOUGHT, [(" so", text(" so"))]),
    "text comes as reasoning": (SAID, [(" it", reasoning(" it"))]),
    "the answer never begins": (THOUGHT, [(".", reasoning("."))]),
    "reasoning before a call is dropped": (THOUGHT, [(".</think><call>f", CALL)]),
    "text before a call is dropped": (SAID, [(" it", text(" it")), (" now<call>f", CALL)]),
    "a begun call comes as text": (
        ("<call n", text("<call n")),
        [("=f></call>\n</a>", text("=f></call>\n</a>"))],
    ),
}
RIGHT = {
    "text": (SAID, [("\n", {}), ("[1]", text("\n[1]"))]),
    "reasoning, then text": (THOUGHT, [(".", reasoning(".")), ("</think>\n", {}), ("So", text("So"))]),
    "reasoning, then a call": (THOUGHT, [("</think>[f()]", CALL)]),
    "text, then a call": (SAID, [(" it", text(" it")), ("\n<call>f</call>", CALL)]),
    "an element after the cut": (SAID, [(" <b>it</b>", text(" <b>it</b>"))]),
    "an element across the cut": (("<b>it", text("<b>it")), [("</b>.", text("</b>."))]),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_reply_that_its_tokens_do_not_bear_out_does_not_end_as_whole(case):
    stream = resumed(*WRONG[case])
    assert (stream.is_whole, type(stream.failure).__name__) == (False, "DivergedError")
    assert "prompt" not in str(stream.failure)


@pytest.mark.parametrize("case", RIGHT)
def test_a_reply_that_they_bear_out_does(case):
    stream = resumed(*RIGHT[case])
    assert (stream.is_whole, stream.failure) == (True, None)


def test_without_tools_no_element_is_taken_for_a_call():
    assert resumed(*WRONG["a begun call comes as text"], tools=[]).is_whole


@pytest.mark.parametrize(("prompt", "method"), [("Hello.", "text"), ("Hello.<think>\n", None)])
def test_markup_that_a_parser_repeats_from_the_prompt_is_not_sent_back(prompt, method):
    cut = CutStream(
        "sglang", CHAT, {"stream": True, "messages": [{"role": "user", "content": "?"}]}, prompt=prompt
    )
    cut.begin()
    cut.stream.feed(chunk("", text("<think>Hm")), False)
    assert getattr(cut.begin(), "method", None) == method
