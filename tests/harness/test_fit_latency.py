"""The program that fits the weights of `latency`."""

import pytest

from benchmarks.simulated.fit_latency import fit, in_slo, main, uninformed
from kvroute_harness.simulator.experiment import Experiment
from kvroute_harness.simulator.fleet import FleetSpec
from kvroute_harness.sources import load_workload

CHAT = "chat:requests=80,rate=12,context=20000,turns=5,pause=1,output=8,block=512"


def test_fitting_improves_on_weights_that_know_nothing():
    experiments = [Experiment(workload=load_workload(CHAT), fleet=FleetSpec(workers=3), speedup=1.5)]
    fitted = fit(experiments, passes=[(64,)])
    assert in_slo(experiments, fitted) > in_slo(experiments, uninformed(experiments))


def test_a_workload_cannot_judge_weights_that_were_fitted_on_it(capsys):
    with pytest.raises(SystemExit):
        main(["--fit", f"{CHAT}@1", "--judge", f"{CHAT}@2"])
    assert "cannot judge" in capsys.readouterr().err
