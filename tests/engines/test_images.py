"""On real vLLM, no tenant can use or replace another's image, or make the engine fetch an address.

vLLM keeps images under a `uuid` that the client may choose, in caches that no salt divides. Each test also
goes straight to the engine, where the misuse works, which shows that the test can tell.
"""

import secrets
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.any_engine import ask
from tests.support.conversations import CHAT, MESSAGES, RESPONSES
from tests.support.engine_site import open_site
from tests.support.image_traffic import image_url, png
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]
IMAGES = {name: image_url(name) for name in "ab"}


def chat_with(part):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]
    return {"messages": messages, "max_tokens": 8, "temperature": 0}


def image_part(url, **fields):
    return {"type": "image_url", "image_url": url and {"url": url}, **fields}


# The ways to send an image under an id, as a path and a body. With an id, vLLM goes by a part's keys.
SENDINGS = {
    "chat": lambda url, uuid: (CHAT, chat_with(image_part(url, uuid=uuid))),
    "text part": lambda url, uuid: (
        CHAT,
        chat_with({"type": "text", "text": "", "image_url": url, "uuid": uuid}),
    ),
    "responses": lambda url, uuid: (
        RESPONSES,
        {
            "input": [
                {
                    "role": "user",
                    "content": [{"type": "input_image", "detail": "auto", "image_url": url, "uuid": uuid}],
                }
            ],
            "max_output_tokens": 1,
        },
    ),
}


@pytest.fixture(params=["straight", "through the router"])
async def rig(request, real_engines, tmp_path):
    """Has each image's true answer, and an engine that has cached no image."""
    [engine], is_straight = real_engines("vllm-vision"), request.param == "straight"
    (keys := tmp_path / "keys.toml").write_text(
        "".join(f'[[keys]]\nkey = "{name}"\ntenant = "{name}"\n' for name in "ab")
    )
    async with open_site(tmp_path, api_keys=str(keys)) as site, aiohttp.ClientSession() as http:

        async def send(tenant, path, body):
            """Returns the text of a chat's answer, and None for any other reply."""
            url, headers = engine.url if is_straight else site.url, {"authorization": f"Bearer {tenant}"}
            body = {"model": engine.model, "cache_salt": tenant, **body}
            async with http.post(url + path, json=body, headers=headers) as reply:
                content = await reply.json()
            assert reply.status < 500, content
            return content["choices"][0]["message"]["content"] if "choices" in content else None

        async def forget_images():
            for cache in ("prefix", "mm", "encoder"):
                async with http.post(f"{engine.url}/reset_{cache}_cache") as reply:
                    assert reply.ok

        await forget_images()
        chats = {name: chat_with(image_part(url)) for name, url in IMAGES.items()}
        answers = {
            name: (await ask(engine, CHAT, chats[name]))["choices"][0]["message"]["content"] for name in "ab"
        }
        assert answers["a"] != answers["b"]
        [hash_of_a] = (await ask(engine, CHAT + "/render", chats["a"]))["features"]["mm_hashes"]["image"]
        await forget_images()
        await site.attach(engine)
        await eventually(lambda: site.router.status.ready, 120)
        yield SimpleNamespace(send=send, answers=answers, hash_of_a=hash_of_a, is_straight=is_straight)


async def test_an_id_alone_does_not_give_anothers_image(rig):
    uuid = secrets.token_hex(8)
    assert await rig.send("a", CHAT, chat_with(image_part(IMAGES["a"], uuid=uuid))) == rig.answers["a"]
    stolen = await rig.send("b", CHAT, chat_with(image_part(None, uuid=uuid)))
    assert stolen == (rig.answers["a"] if rig.is_straight else None)


@pytest.mark.parametrize("sending", SENDINGS)
async def test_an_id_that_another_used_first_does_not_replace_an_image(rig, sending):
    uuid = secrets.token_hex(8)
    await rig.send("b", *SENDINGS[sending](IMAGES["b"], uuid))
    answer = await rig.send("a", CHAT, chat_with(image_part(IMAGES["a"], uuid=uuid)))
    assert answer == rig.answers["b" if rig.is_straight else "a"]


@pytest.mark.parametrize("sending", SENDINGS)
async def test_an_images_hash_as_an_id_does_not_replace_it(rig, sending):
    await rig.send("b", *SENDINGS[sending](IMAGES["b"], rig.hash_of_a))
    answer = await rig.send("a", CHAT, chat_with(image_part(IMAGES["a"])))
    assert answer == rig.answers["b" if rig.is_straight else "a"]


async def test_a_tenant_cannot_make_the_engine_fetch_an_address(rig):
    fetched = set()

    async def serve_image(request):
        fetched.add(request.path[1:])
        return web.Response(body=png("a"), content_type="image/png")

    def message_with(url, _):
        return MESSAGES, chat_with({"type": "image", "source": {"type": "url", "url": url}})

    def tokenizing(url, _):
        return "/tokenize", chat_with(image_part(url))

    sendings = SENDINGS | {"messages": message_with, "tokenize": tokenizing}
    async with RawTestServer(serve_image) as server:
        for name, sending in sendings.items():
            await rig.send("b", *sending(str(server.make_url(f"/{name}")), secrets.token_hex(8)))
    assert fetched == (set(sendings) if rig.is_straight else set())
