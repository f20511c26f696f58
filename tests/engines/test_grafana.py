"""Grafana's queries, run by Prometheus's own engine over what a router and a sidecar export for vLLM."""

import json

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvroute_worker.reporting.metrics import WorkerMetrics
from tests.support.any_engine import fresh_text, on_engines
from tests.support.engine_site import open_site
from tests.support.images import DEPLOY, need, run

DASHBOARD = json.loads((DEPLOY / "monitoring/grafana/dashboards/kvroute.json").read_text())
VARIABLES = {"$__rate_interval": "5m", "$model": ".*", "$tenant": ".*"}


def series_in(page, job):
    for family in text_string_to_metric_families(page.decode()):
        for sample in family.samples:
            labels = sample.labels | {"job": job, "instance": job}
            yield (
                f"{sample.name}{{{','.join(f'{k}={json.dumps(v)}' for k, v in labels.items())}}}",
                sample.value,
            )


def has_data(expression):
    """A case for promtool, which fails unless the query gives a finite number."""
    for name, value in VARIABLES.items():
        expression = expression.replace(name, value)
    return {"expr": f"count(({expression}) < Inf) > bool 0", "eval_time": "1m", "exp_samples": [{"value": 1}]}


@on_engines("stand-in-vllm", "vllm")
@pytest.mark.parametrize("tenant", ["shop", None])
async def test_every_query_of_grafana_has_data_with_names(engine, start_engines, tmp_path, tenant):
    (keys := tmp_path / "keys.toml").write_text(f'[[keys]]\nkey = "k"\ntenant = "{tenant}"')
    async with open_site(tmp_path, api_keys=str(keys) if tenant else None) as site:
        site._stack.push_async_callback(start_engines.stop_stand_ins)
        sidecar = WorkerMetrics(site.bus)
        sidecar.group = await site.attach(engine)
        await site.sees("exact")
        scrapes = []
        for _ in range(2):
            body = {"model": engine.model, "prompt": fresh_text(80), "max_tokens": 4, "stream": True}
            reply = await site.post(
                "/v1/completions", body | {"ignore_eos": True}, headers={"x-api-key": "k"}
            )
            assert reply.status == 200
            pages = {
                "kvroute-router": await site.router.whole.metrics(),
                "kvroute-worker": sidecar.scrape().body,
            }
            scrapes.append(
                {name: value for job, page in pages.items() for name, value in series_in(page, job)}
            )

    queries = {
        panel["title"]: [each["expr"] for each in panel.get("targets", [])] for panel in DASHBOARD["panels"]
    }
    expected = [query for each in queries.values() for query in each]
    for title, label, value in (
        *((title, "name", engine.url) for title in queries if title.endswith("by worker")),
        *((title, "tenant", tenant or "no keys") for title in queries if title.endswith("by tenant")),
    ):
        wanted = f'label_replace(vector(1), "{label}", "{value}", "", "")'
        expected.append(f"({queries[title][0]}) and on ({label}) {wanted}")
    expected.append("kvroute_worker_preemptions_total")
    before, after = scrapes
    series = [{"series": name, "values": f"{before.get(name, '_')} {value}"} for name, value in after.items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": list(map(has_data, expected))}
    (cases := tmp_path / "cases.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    run(need("promtool"), "test", "rules", cases)
