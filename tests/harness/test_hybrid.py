"""A simulated fleet of hybrid models."""

import json

from kvroute.cli import main
from kvroute_worker.blocks import hybrid_cache


def test_admission_keeps_a_hybrid_pools_hits_only_if_it_counts_the_points(capsys, monkeypatch):
    def hit_rate():
        fleet = "--workers 1 --pool-tokens 400000 --hybrid-tokens 4096"
        assert main(f"simulate agents --agents 32 --warm-up 60 --duration 200 --json {fleet}".split()) == 0
        return json.loads(capsys.readouterr().out)["hit_rate"]

    counted = hit_rate()
    monkeypatch.setattr(hybrid_cache.HybridCache, "usable_blocks", 0)
    assert counted > 1.25 * hit_rate()
