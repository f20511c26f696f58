import pytest

from kvroute_protocols.apis import APIS
from kvroute_router.api.docs import TITLES


async def operations(site):
    page = await (await site.http.get("/openapi.json")).json()
    return {
        (method, path): each for path, methods in page["paths"].items() for method, each in methods.items()
    }


async def test_every_route_has_a_title_and_every_example_runs_and_changes_nothing(serve):
    site = await serve(policy="dynamo")
    await site.fleet.add_workers(engine="echo", model_name="second")
    statuses = {}
    for (method, path), operation in (await operations(site)).items():
        assert operation.get("tags", [None])[0] in TITLES, f"Give {method} {path} a title in api/docs.py"
        if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            statuses[path], _ = await site.post(body["example"], path)
    assert {path for path, status in statuses.items() if status != 200} == {
        path
        for path in TITLES["Only in front of vLLM or SGLang"]
        if path in APIS and not APIS[path].takes_form
    }
    assert {each.sampling.max_tokens for each in site.sent} == {16}
    assert site.router.placer.policy_name == "dynamo"


@pytest.mark.parametrize("has_keys", [False, True])
async def test_the_examples_name_a_model_only_where_anyone_may_list_them(serve, tmp_path, has_keys):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "k"\ntenant = "t"')
    site = await serve(workers={"model_name": "unannounced"}, api_keys=str(keys) if has_keys else None)
    assert ("unannounced" in str(await operations(site))) != has_keys
