"""What can be said of the chart with no cluster."""

import subprocess
import tomllib

import pytest
import yaml

from tests.support.images import CHART, CHECKOUT, DEPLOY, need


def test_the_chart_has_the_packages_version_and_the_same_alerts_as_compose():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    assert chart["version"] == chart["appVersion"] == version
    alerts = (DEPLOY / "monitoring/prometheus/alerts.yaml").read_text()
    assert (CHART / "alerts.yaml").read_text() == alerts, "Run make format."


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("values", "words"),
    [
        ("engine.service=vllm", "engine"),
        ("engines.service=ml/vllm", "service"),
        ("engines.kind=tgi", "kind"),
        ("router.replicas=two", "replicas"),
        ("nats.url=nats://a,nats.secret=b", "not both"),
        ("autoscaling.enabled=true", "autoscaling.prometheusUrl"),
        ("autoscaling.enabled=true,engines.service=vllm", "autoscaling.deployment"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=9", "above autoscaling.maxReplicas"),
        (
            "networkPolicy.enabled=true,networkPolicy.clients[0].ipBlock.cidr=::/0,serviceMonitor.enabled=true",
            "networkPolicy.scrapers",
        ),
    ],
)
def test_bad_values_are_refused_by_name(values, words):
    result = subprocess.run(
        [need("helm"), "template", CHART, "--set", values], capture_output=True, text=True
    )
    assert result.returncode and words in result.stderr
