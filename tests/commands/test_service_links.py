import pytest

from kvroute.commands.serve import Settings
from kvroute.flags import read_settings
from kvroute_protocols.errors import UserError


def test_a_service_link_of_kubernetes_is_not_a_setting():
    links = {"KVROUTE_WORKER_METRICS_PORT": "tcp://10.96.0.7:9100", "KVROUTE_HTTP_PORT": "tcp://[fd00::7]:80"}
    settings = read_settings(Settings, {}, links | {"KVROUTE_ENGINE_EVENTS": "tcp://engine:5557"})
    assert (settings.metrics.worker_metrics_port, settings.router.http.http_port) == (None, 8000)
    assert settings.worker.engine_events == ("tcp://engine:5557",)
    with pytest.raises(UserError, match="KVROUTE_WORKER_METRICS_PORT must be a whole number"):
        read_settings(Settings, {}, {"KVROUTE_WORKER_METRICS_PORT": "ninety"})
