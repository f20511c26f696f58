"""Conversations with images, as each API carries them, and a list of those that the router has rendered."""

import base64
import random
import re
import struct
import zlib

from kvroute_router.pipeline.prompts import asking
from tests.support.conversations import CHAT, MESSAGES, RESPONSES

IMAGE_APIS = (CHAT, MESSAGES, RESPONSES)


def png(seed):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rng = random.Random(seed)
    width = rng.randint(4, 12)
    rows = b"".join(b"\0" + rng.randbytes(3 * width) for _ in range(4))
    header = struct.pack(">2I5B", width, 4, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def image_url(seed):
    return "data:image/png;base64," + base64.b64encode(png(seed)).decode()


def part(path, value):
    """A text part of a string, an image part of a number, which is its seed, and any other part as it is."""
    if isinstance(value, dict):
        return value
    if isinstance(value, str):
        return {"type": "input_text" if path == RESPONSES else "text", "text": value}
    url = image_url(value)
    if path == MESSAGES:
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {"type": "image", "source": source}
    if path == RESPONSES:
        return {"type": "input_image", "detail": "auto", "image_url": url}
    return {"type": "image_url", "image_url": {"url": url}}


def with_images(path, turns, *, as_results=False):
    """A request of the user's `turns`, each a list for `part`. With `as_results`, tools give later ones."""
    items = []
    for number, turn in enumerate(turns):
        parts, call_id = [part(path, each) for each in turn], f"call{number:05}"
        call = {"name": "look", "arguments": "{}"}
        if not (number and as_results):
            items += [{"role": "assistant", "content": "Yes."}] * bool(number)
            items.append({"role": "user", "content": parts})
        elif path == MESSAGES:
            use = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
            result = {"type": "tool_result", "tool_use_id": call_id, "content": parts}
            items += [
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [result, part(path, "Next.")]},
            ]
        elif path == RESPONSES:
            items.append({"type": "function_call", "call_id": call_id, **call})
            items.append({"type": "function_call_output", "call_id": call_id, "output": parts})
        else:
            items.append(
                {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": call}]}
            )
            items.append({"role": "tool", "tool_call_id": call_id, "content": parts})
    if path == RESPONSES:
        return {"input": items, "max_output_tokens": 1, "store": False}
    return {"messages": items, "max_tokens": 1}


def watch_renders(monkeypatch):
    """Return a list that gains the base64 of each image that the router sends to be rendered or tokenized."""
    sent, post = [], asking._post

    def watched(client, member, route, data, *rest):
        sent.extend(re.findall(rb"iVBOR[\w+/=]+", data))
        return post(client, member, route, data, *rest)

    monkeypatch.setattr(asking, "_post", watched)
    # A busy machine must not turn an answer into an estimate.
    monkeypatch.setattr(asking, "DEADLINE_S", 60)
    monkeypatch.setattr("kvroute_router.pipeline.prompts.image_renderer.IMAGES_DEADLINE_S", 60)
    return sent
