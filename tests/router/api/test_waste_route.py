import random

import pytest

from tests.support.applications import noise


async def test_the_route_names_a_stamp_before_stored_turns_and_counts_the_replies(serve):
    site = await serve({"block_size": 16})

    async def converse(salt, stamps):
        prefilled, previous = 0, None
        for number, stamp in enumerate(stamps):
            body = {"instructions": f"It is {stamp}. " + "Follow the rules. " * 10, "cache_salt": salt}
            body |= {"input": noise(random.Random(number), 400), "previous_response_id": previous}
            _, reply = await site.post(body, "/v1/responses")
            usage, previous = reply["usage"], reply["id"]
            prefilled += usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]
        return prefilled

    before, after = await converse("a", ["9:01", "9:02", "9:03", "9:04"]), await converse("b", ["late"] * 4)
    report = await (await site.http.get("/admin/waste")).json()
    (finding,) = report["findings"]
    assert (finding["tenant"], finding["model"], finding["place"]) == ("", "echo", "instructions")
    # The echo engine's replies are as long as the questions, so leaving them out would miss this by far.
    assert finding["tokens"] == pytest.approx(before - after, rel=0.1)
    assert report["prefilled_tokens"] == before + after and "Remove it" in finding["advice"]
