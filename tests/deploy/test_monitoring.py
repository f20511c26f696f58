import json
import math
import re
from pathlib import Path

import aiohttp
import yaml

from tests.support.compose import Project
from tests.support.images import CHECKOUT, DEPLOY, need, run
from tests.support.waiting import eventually

ALERTS = DEPLOY / "monitoring/prometheus/alerts.yaml"
CASES = Path(__file__).with_name("alert_cases.yaml")
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "monitoring/grafana/dashboards/kvroute.json").read_text())


def test_promtool_accepts_the_configuration_and_each_alert_fires_only_when_it_should():
    promtool = need("promtool")
    run(promtool, "check", "config", "--syntax-only", ALERTS.with_name("prometheus.yaml"))
    run(promtool, "check", "rules", ALERTS)
    run(promtool, "test", "rules", CASES)


def test_every_alert_has_a_case_and_a_remedy():
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    assert set(re.findall(r"Kvroute[A-Z]\w+", CASES.read_text())) == alerts
    assert set(re.findall(r"Kvroute[A-Z]\w+", (CHECKOUT / "docs/operations.md").read_text())) == alerts


async def test_prometheus_scrapes_the_fleet_and_every_query_has_data(tmp_path, deploy):
    variables = {"WORKERS": "2", "WORKLOAD": "chat:requests=24,turns=3,pause=0.5,output=8"}
    with Project(tmp_path, deploy / "compose.mock.yaml", "--profile", "monitoring", **variables) as project:
        await project.start("prometheus")
        await project.up("router")
        [source] = yaml.safe_load((deploy / "monitoring/grafana/datasources/prometheus.yaml").read_text())[
            "datasources"
        ]
        url = project["grafana"].translate(source["url"])

        async def values(expression):
            async with aiohttp.request(
                "GET", f"{url}/api/v1/query", params={"query": expression}
            ) as response:
                answer = await response.json()
            assert answer["status"] == "success", answer
            return [float(series["value"][1]) for series in answer["data"]["result"]]

        async def has_data(expression):
            found = await values(expression)
            assert found and all(map(math.isfinite, found)), expression
            return found

        await eventually(
            lambda: has_data("count(up == 1) == 3 and count(kvroute_router_hit_tokens_total)"), 60
        )
        await project.start("loadtest")
        await project["loadtest"].reaches("service_completed_successfully")

        model, _ = DASHBOARD["templating"]["list"]
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", model["query"]).groups()
        queries = [f'{metric}{{{label}="builtin"}}']
        for panel in DASHBOARD["panels"]:
            for target in panel.get("targets", []):
                assert panel["datasource"]["uid"] == source["uid"]
                query = target["expr"].replace("$__rate_interval", "1m").replace("$tenant", ".*")
                queries += [query.replace("$model", chosen) for chosen in (model["allValue"], "builtin")]
        # A rule on a misspelt name would never fire.
        names = {name for rule in RULES for name in re.findall(r"kvroute[_:][\w:]+", rule["expr"])}
        # Mock workers give these two no series.
        about_engines = {"kvroute_router_engine_up", "kvroute_router_discovery_failing"}
        async with aiohttp.request("GET", f"{url}/api/v1/metadata") as response:
            assert about_engines <= names & (await response.json())["data"].keys()
        queries += names - about_engines
        for query in queries:
            await eventually(lambda query=query: has_data(query))

        async def hit_rate_is_within_the_possible():
            assert 0 < (await has_data(queries[1]))[0] <= (await has_data(queries[3]))[0] < 1
            return True

        # The latest scrape may be from the middle of the load test.
        await eventually(hit_rate_is_within_the_possible)

        for worker in project.resolve("workers"):
            worker.process.kill()
        await eventually(lambda: has_data('ALERTS{alertname="KvrouteNoWorkers"}'))
        # The health checks can fail too.
        for container, words in ((project["router"], "not_ready"), (project["worker"], "No answer")):
            check = await container.exec(*container.spec.health)
            assert check.returncode == 1 and words in check.stdout + check.stderr
