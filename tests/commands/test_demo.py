import json
import os
import signal

from tests.support.processes import Deployment
from tests.support.waiting import eventually


async def test_the_demo_makes_its_own_hits_with_no_download_and_logs_json(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    with Deployment(tmp_path) as deployment:
        demo = deployment.serve(
            "--num-workers", 2, "--rate", 10, "--log-format", "json", command="demo", env=offline
        )
        await demo.says(f"Open {demo.url}/dashboard")

        async def has_hits():
            overview = (await deployment.call(demo, "/admin/overview"))[1]
            return overview["last_minute"]["cached_tokens"] and overview

        overview = await eventually(has_hits, 60)
        assert (overview["num_workers"], overview["last_minute"]["errors"]) == (2, 0)
        for request in overview["requests"]:
            assert request["cached_tokens"] + sum(request["misses"].values()) == request["prompt_tokens"]
        demo.signal(signal.SIGINT)
        assert await demo.exit_status() == 0
    first = json.loads(demo.log.splitlines()[0])
    assert first.keys() == {"time", "level", "logger", "message"} and first["level"] == "info"
