"""Real LiteLLM in front of kvroute, with the configuration that docs/teams.md gives."""

import os
import random
import re
from pathlib import Path

from benchmarks.router.front_load import text
from benchmarks.teams.fleet import open_fleet
from tests.support.ports import free_port
from tests.support.teams import CHAT, MESSAGES, Conversation, read_log
from tests.support.waiting import eventually

PAGE = Path(__file__).parents[2] / "docs/teams.md"
TURNS = 4
# LiteLLM fetches these from the internet, unless it is told to use its own copies.
_DOWNLOADED_TABLES = [
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
]


async def run(engines, program):
    async with open_fleet(engines) as fleet:
        router, port, rng = await fleet.router(), free_port(), random.Random(0)
        [config] = re.findall(r"```yaml\n(model_list:.*?)```", PAGE.read_text(), re.DOTALL)
        (path := fleet.folder / "litellm.yaml").write_text(config.replace("http://kvroute:8000", router.url))
        variables = {"KVROUTE_KEY": "sk-team", "LITELLM_MASTER_KEY": "sk-gateway"}
        variables |= {f"LITELLM_LOCAL_{name}": "True" for name in _DOWNLOADED_TABLES}
        flags = ("--config", path, "--host", "127.0.0.1", "--port", port)
        gateway = fleet.processes.run(*flags, program=program, env=os.environ | variables)
        gateway.url = f"http://127.0.0.1:{port}"

        async def is_up():
            assert gateway.popen.poll() is None, gateway.log
            return (await fleet.processes.call(gateway, "/health/liveliness"))[0] == 200

        await eventually(is_up, 180, interval_s=0.5)
        print("Through LiteLLM, streamed. For each turn: cached/prompt tokens in kvroute's log, and as told")
        for api, model in ((CHAT, "coder"), (MESSAGES, "claude-opus")):
            conversation, first = (
                Conversation(api, model, text(rng, 100), "sk-gateway", 8),
                len(read_log(fleet.log)),
            )
            told = [
                await conversation.say(fleet.http, text(rng, 60), stream=True, url=gateway.url)
                for _ in range(TURNS)
            ]
            if failed := [each.error for each in told if each.status != 200 or each.error or not each.text]:
                raise SystemExit(f"{api} failed: {failed}\n{gateway.log[-4000:]}")
            await eventually(lambda first=first: len(read_log(fleet.log)) == first + TURNS)
            lines = read_log(fleet.log)[first:]
            print(
                f"  {api} arrives as {lines[0]['path']}:",
                *(f"{each['cached_tokens']}/{each['prompt_tokens']}" for each in lines),
                "told",
                *(f"{each.usage[1]}/{each.usage[0]}" for each in told),
            )
