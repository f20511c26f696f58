"""The stand-in answers in the shapes that the real engines do.

`make test-vllm` and `make test-sglang` record the shapes in recorded/, so that this needs no engine in CI.
"""

import json
import re
from pathlib import Path

from tests.support.any_engine import REAL, STAND_INS, on_engines
from tests.support.shapes import PAGES, REPLIES, shape_of_page, shape_of_reply
from tests.support.stand_in_engine import StandInEngine
from tests.support.stand_in_replies import NUM_TOKENS

# What the stand-in leaves out of a reply: a response's echo of its request, and counts and notes beyond the
# prompt's, the cached and the output tokens.
LEFT_OUT = re.compile(
    r"(response\.)?(parallel_tool_calls|temperature|tool_choice|tools|top_p|background|max_output_tokens|store"
    r"|service_tier|truncation|\w+_penalty|text\.format\.type|metadata.*)|system_fingerprint|context_management.*"
    r"|.*\.(phase|\w+_per_turn|(reasoning|tool_output|cache_write|created_cache|cache_creation_input)_tokens)"
    r"|part\.logprobs"
)


def recording_of(kind):
    return Path(__file__).with_name("recorded") / f"{kind}.json"


@on_engines(*REAL)
async def test_the_recording_is_what_the_engine_gives(engine):
    path = recording_of(engine.kind)
    before = json.loads(path.read_text())
    replies = {name: await shape_of_reply(engine, *request) for name, request in REPLIES.items()}
    # Pages have thousands of fields, so only those that the stand-in also has are kept.
    async with StandInEngine(engine.kind) as stand_in:
        pages = {
            page: sorted(await shape_of_page(engine, page) & await shape_of_page(stand_in, page))
            for page in PAGES[engine.kind]
        }
    now = {"replies": replies, "pages": pages}
    if now != before:
        path.write_text(json.dumps(now, indent=1) + "\n")
    assert now == before, (
        f"{path} has been recorded anew. Commit it, and mend the stand-in if that now fails."
    )


@on_engines(*STAND_INS)
async def test_the_stand_ins_replies_have_the_recorded_shapes(engine):
    recorded = json.loads(recording_of(engine.kind).read_text())["replies"]
    assert recorded.keys() == REPLIES.keys()
    for name, real in recorded.items():
        events = [
            {field: kind for field, kind in event.items() if not LEFT_OUT.fullmatch(field)}
            for event in real["events"]
        ]
        # The real reply ended at its limit, so the stand-in's shorter one must too.
        limits = {field: NUM_TOKENS for field in real["body"] if field.startswith("max_")}
        assert await shape_of_reply(engine, real["path"], real["body"], **limits) == real | {
            "events": events
        }, name


@on_engines(*STAND_INS)
async def test_the_stand_ins_pages_have_nothing_that_the_real_ones_lack(engine):
    recorded = json.loads(recording_of(engine.kind).read_text())["pages"]
    assert {page: sorted(await shape_of_page(engine, page)) for page in PAGES[engine.kind]} == recorded
