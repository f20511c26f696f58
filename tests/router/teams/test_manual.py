"""The files that docs/teams.md shows work as it says."""

import json
import re
from pathlib import Path

from tests.support.metrics import Scrape
from tests.support.teams import MESSAGES, Conversation, read_log, replace_file
from tests.support.waiting import eventually

PAGE = (Path(__file__).parents[3] / "docs/teams.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


async def test_the_rollout_with_the_keys_and_the_usage_log(serve, fleet, aliases, tmp_path):
    before, tenth, whole, keys = blocks("toml")
    search, scraper = re.findall(r'key = "(.*)"', keys)
    (tmp_path / "keys.toml").write_text(keys)
    replace_file(aliases, before)
    log = tmp_path / "usage.jsonl"
    site = await serve(
        None, model_aliases=str(aliases), api_keys=str(tmp_path / "keys.toml"), usage_log=str(log)
    )
    for name in ("coder-v1", "coder-v2"):
        await fleet.add_mock_workers(model=name, speedup=1000)

    def new():
        return Conversation(MESSAGES, "claude-opus", key=search)

    async def new_versions(text, count):
        replace_file(aliases, text)
        return [(await new().say(site.http, f"{len(text)}: task {number}")).model for number in range(count)]

    old = new()
    assert (await old.say(site.http, "Begin.")).model == "coder-v1"
    assert 2 <= (await new_versions(tenth, 100)).count("coder-v2") <= 20
    assert (await old.say(site.http, "Go on.")).model == "coder-v1"
    assert set(await new_versions(whole, 10)) == {(await old.say(site.http, "Go on.")).model} == {"coder-v2"}

    scrape = Scrape(await (await site.http.get("/metrics", headers={"x-api-key": scraper})).text())
    [buckets] = re.findall(r"kvroute_\w+", blocks("promql")[0])
    counts = [scrape(buckets, model=name, le="+Inf") for name in ("coder-v1", "coder-v2")]
    assert all(counts) and sum(counts) == 113
    needed = {each.labels["model"] for each in scrape.samples if each.name == "kvroute_router_workers_needed"}
    assert needed == {"coder-v1", "coder-v2"}
    await eventually(lambda: log.read_text().count("\n") == 113)
    assert list(read_log(log)[0]) == list(json.loads(blocks("json")[0]))
