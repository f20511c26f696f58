"""The program that fits the weights of `latency`."""

import random

import pytest
from msgspec.structs import replace

from benchmarks.fit_latency import fit, in_slo, main
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload
from kvroute_router.core.policy.weights import FITTED

CHAT = "chat:requests=80,rate=12,context=20000,turns=5,pause=1,output=8,block=512"


def test_fitting_improves_bad_weights_and_repeats_with_its_seed():
    experiments = [Experiment(workload=load_workload(CHAT), fleet=FleetSpec(workers=3), speedup=1.5)]
    bad = replace(FITTED, copy=0.01, move_steps=1, eviction=0.01)
    first, second = (fit(experiments, bad, 6, random.Random(0)) for _ in range(2))
    assert first == second
    assert in_slo(experiments, first) > in_slo(experiments, bad)


def test_a_workload_cannot_judge_weights_that_were_fitted_on_it(capsys):
    with pytest.raises(SystemExit):
        main(["--fit", f"{CHAT}@1", "--judge", f"{CHAT}@2"])
    assert "cannot judge" in capsys.readouterr().err
