"""Has a release write its files in released/: python -m tests.compatibility.capture COMMIT [PART...]

Use it to pin more of what the release did. It never runs today's code, so it cannot make a failing test pass.
The key file is written by hand, as users write theirs.
"""

import asyncio
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import nats

import kvroute
from tests.compatibility import release, surface
from tests.support.nats_server import NatsServer
from tests.support.processes import KVROUTE, Deployment
from tests.support.waiting import eventually

MOCK = ("builtin", "--engine", "mock")


def write_lines(name, lines):
    (RELEASED / name).write_text("".join(f"{line}\n" for line in lines))


async def public_surface(folder):
    write_lines("python.txt", sorted(set(surface.python_facts())))
    write_lines("commands.txt", sorted(set(surface.command_facts())))
    write_lines("http.txt", sorted(set(await surface.http_facts(folder))))


async def recording_and_saved_runs(folder):
    recording, saved = folder / "recording.jsonl", folder / "saved_runs.jsonl"
    with Deployment(folder) as deployment:
        router = deployment.serve(*MOCK, "--num-workers", 2, "--record", recording)
        await deployment.ready(router, 2)
        workload = "chat:requests=32,prefix=256,input=64,turns=4,output=12,pause=0.2"
        load = deployment.run(
            "loadtest", router.url, "--workload", workload, "--name", "live", "--save", saved
        )
        assert await load.exit_status() == 0, load.log
        async with deployment.client(router) as client:
            abandoned = await client.completions.create(
                model="builtin", prompt="a", max_tokens=9999, stream=True
            )
            await anext(abandoned)
            await abandoned.close()
        await deployment.check(router)
        router.signal(signal.SIGTERM)
        await router.exit_status()
    replay = [KVROUTE, "simulate", recording.name, "--calibrate", "--save", saved]
    if "--save-timing" in subprocess.check_output([KVROUTE, "simulate", "--help"], text=True):
        replay += ["--save-timing", RELEASED / "timing.json"]
    said = subprocess.run(replay, cwd=folder, capture_output=True, text=True, check=True).stderr
    write_lines("calibration.txt", said.splitlines()[:1])
    for path in (recording, saved):
        shutil.copyfile(path, RELEASED / path.name)


async def jetstream(folder):
    """A snapshot, the events that came after it, and what the router that stored them knew."""
    server = NatsServer(folder, f'jetstream {{ store_dir: "{folder}" }}').start()
    client = await nats.connect(server.url)
    try:
        with Deployment(folder, server.url) as deployment:
            stored = await _fill_jetstream(deployment, client)
    finally:
        await client.close()
        server.kill()
    write_lines("jetstream.json", [json.dumps(stored, indent=1)])


async def _fill_jetstream(deployment, client):
    bulk = await client.subscribe("kvroute.*.bulk.*")
    router = deployment.router("--router-durable-kv-events", "--router-snapshot-threshold", 4)
    await router.says("Listening")
    deployment.worker(*MOCK, "--block-size", 16, "--num-gpu-blocks", 16, "--num-host-blocks", 8)
    await deployment.ready(router, 1)
    streams, prompts = client.jetstream(), [f"{number} " * 35 for number in range(8)]
    [name] = [
        each.config.name for each in await streams.streams_info() if each.config.name.startswith("kvroute")
    ]

    async def is_compacted():
        return not (await streams.stream_info(name)).state.messages

    async with deployment.client(router) as openai:
        for prompt in prompts:
            await openai.completions.create(model="builtin", prompt=prompt, max_tokens=1)
            if (await streams.stream_info(name)).state.messages > 4:
                await eventually(is_compacted)
        await deployment.check(router)
        dry_runs = [
            await openai.post(f"{router.url}/admin/route", body={"prompt": prompt}, cast_to=object)
            for prompt in prompts
        ]
    info, objects = await streams.stream_info(name), await streams.object_store(name)
    [snapshot], positions = await objects.list(), range(info.state.first_seq, info.state.last_seq + 1)
    heartbeat = await (await client.subscribe("kvroute.*.heartbeats")).next_msg(5)
    while msgspec.msgpack.decode((files := (await bulk.next_msg()).data)[1:])["type"] != "Files":
        pass
    assert positions and msgspec.msgpack.decode(heartbeat.data[1:])["digest"]
    return {
        "stream": name,
        "subject": info.config.subjects[0],
        "max_age_s": info.config.max_age,
        "first_seq": info.state.first_seq,
        "events": [(await streams.get_msg(name, position)).data.hex() for position in positions],
        "object": snapshot.name,
        "snapshot": (await objects.get(snapshot.name)).data.hex(),
        "heartbeat_subject": heartbeat.subject,
        "heartbeat": heartbeat.data.hex(),
        "files": files.hex(),
        "indexed_blocks": (await deployment.workers(router))[0]["indexed_blocks"],
        "cached_tokens": {
            p: run["predicted_cached_tokens"] for p, run in zip(prompts, dry_runs, strict=True)
        },
    }


PARTS = {part.__name__: part for part in (public_surface, recording_and_saved_runs, jetstream)}

if __name__ == "__main__":
    commit, *parts = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        if parts[:1] != ["--from"]:
            source = release.unpack(scratch, commit)
            again = [sys.executable, "-P", "-m", __spec__.name, commit, "--from", source, *parts]
            sys.exit(subprocess.run(again, env=release.environment(source)).returncode)
        assert Path(kvroute.__file__).is_relative_to(parts[1])
        RELEASED = release.RELEASES[commit]
        RELEASED.mkdir(exist_ok=True)
        for part in parts[2:] or PARTS:
            asyncio.run(PARTS[part](Path(tempfile.mkdtemp(dir=scratch))))
