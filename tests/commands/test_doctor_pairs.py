"""What the doctor finds in a pair that does not work. tests/engines/test_split.py has one that does."""

import pytest

from kvroute.diagnosis.client import open_client
from kvroute.diagnosis.pair_checks import PairCheck, pairs_among
from tests.support.engine_site import open_site
from tests.support.split_engines import add_stand_ins, attach


@pytest.mark.parametrize(
    ("kind", "side", "faults", "message"),
    [
        ("vllm", 1, {"garbles": True}, "the text differed"),
        ("sglang", 1, {"garbles": True}, "the text differed"),
        ("vllm", 0, {"has_connector": False}, "the transfer failed"),
        ("vllm", 1, {"has_connector": False}, "no sign of the transfer"),
        ("vllm", 1, {"has_connector": False, "shows_connector": False}, "does not pair them"),
    ],
)
async def test_a_pair_that_moves_nothing_or_the_wrong_blocks_fails(tmp_path, kind, side, faults, message):
    async with open_site(tmp_path) as site, open_client(site.url, None) as client:
        engines = await add_stand_ins(site, kind, "prefill", "decode")
        vars(engines[side]).update(faults)
        await attach(site, *engines)
        [pair] = pairs_among(site.router.status.workers())
        [finding] = await PairCheck(client, *pair).run()
        assert finding.level == "failure" and message in finding.message and finding.remedy


async def test_each_engine_is_tried_in_some_pair(tmp_path):
    async with open_site(tmp_path) as site:
        await attach(site, *await add_stand_ins(site, "sglang", *["prefill"] * 2, *["decode"] * 3, "agg"))
        pairs = pairs_among(site.router.status.workers())
        assert [(prefill.role, decode.role) for prefill, decode in pairs] == [("prefill", "decode")] * 3
        assert len({each.id for pair in pairs for each in pair}) == 5
