"""A message is told from others by its words, however they are divided, and without copies of its images."""

import json
import random
import tracemalloc
from zlib import crc32

import pytest

from kvroute_protocols.apis.body import Body
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.history import history_in
from kvroute_protocols.apis.outline import outline_of


def chat_of(content):
    return Body(json.dumps({"messages": [{"role": "user", "content": content}]}).encode())


def test_a_text_has_one_digest_wherever_it_is_cut_into_parts():
    rng = random.Random(0)
    for _ in range(500):
        texts = ["".join(rng.choices("aé \n", k=rng.randrange(4))) for _ in range(rng.randrange(1, 6))]
        whole, cut = chat_of("".join(texts)), chat_of([{"type": "text", "text": each} for each in texts])
        (part,) = outline_of(CHAT, cut).parts
        assert part.digest == outline_of(CHAT, whole).parts[0].digest
        assert (part.digest, part.other_bytes) == (crc32("".join(texts).encode().strip()), 0)
        assert history_in(cut, 1) == history_in(whole, 1)


@pytest.mark.parametrize("read", [lambda body: outline_of(CHAT, body), lambda body: history_in(body, 1)])
def test_reading_a_message_copies_few_of_its_images_at_once(read):
    image_bytes = 100_000
    body = chat_of([{"type": "image_url", "image_url": {"url": "data:," + "A" * image_bytes}}] * 20)
    body.values(["messages"])
    tracemalloc.start()
    try:
        assert read(body)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * image_bytes
