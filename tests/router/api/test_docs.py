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


async def test_each_route_describes_its_reply_its_errors_and_its_parameters(site):
    described = await operations(site)
    for (method, path), operation in described.items():
        # Swagger UI shows "string" for a reply without these, and "Undocumented" for a status like "4XX".
        assert all(map(str.isdigit, operation["responses"])), path
        content = operation["responses"]["200"].get("content", {}).get("application/json")
        assert content is None or content.get("example") or content["schema"]["$ref"], path
        if content and "example" in content and "{" not in path:
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
            async with site.http.request(method, path, json=body.get("example")) as reply:
                assert (await reply.json()).keys() == content["example"].keys(), path
    errors = described["post", "/v1/messages"]["responses"]
    assert errors["429"]["content"]["application/json"]["example"]["type"] == "error"
    assert [each["name"] for each in described["post", "/admin/route"]["parameters"]] == ["path", "tenant"]


@pytest.mark.parametrize("page", ["docs", "dashboard"])
async def test_a_page_opens_with_a_slash_at_its_end_under_a_prefix_and_without_a_key(serve, tmp_path, page):
    (keys := tmp_path / "keys.toml").write_text('[[keys]]\nkey = "k"\ntenant = "t"')
    site = await serve(api_keys=str(keys), root_path="/llm")
    async with site.http.get(f"/llm/{page}/") as reply:
        assert (reply.status, reply.url.path, reply.content_type) == (200, f"/llm/{page}", "text/html")
