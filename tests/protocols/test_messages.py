import os
import random
import subprocess
import sys
from hashlib import blake2b

import msgspec
import pytest

from kvroute_protocols.blocks import Tier, hash_blocks, pack_tokens, root_id, split_ids, update_digest
from kvroute_protocols.bus.parts import MAX_PARTIAL_MESSAGES, Joiner, split
from kvroute_protocols.codec import PROTOCOL_VERSION, Reader, encode
from kvroute_protocols.messages import Cancel, ToWorker
from kvroute_protocols.subjects import Subjects

VERSION = bytes([PROTOCOL_VERSION])


def test_a_block_id_is_blake2b_of_its_parent_and_its_little_endian_tokens():
    first = blake2b(b"root" + b"\x01\0\0\0\x02\x01\0\0", digest_size=16).digest()
    second = blake2b(first + b"\x03\0\0\0\x04\0\0\0", digest_size=16).digest()
    assert hash_blocks(b"root", pack_tokens([1, 258, 3, 4, 5]), 2) == first + second


def test_ids_are_the_same_in_a_process_with_another_hash_seed():
    call = "hash_blocks(root_id('m', 2, 'salt', 'lora'), pack_tokens(range(9)), 2).hex()"
    code = f"from kvroute_protocols.blocks import *; print({call})"
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    other = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (
        other.stdout.strip() == hash_blocks(root_id("m", 2, "salt", "lora"), pack_tokens(range(9)), 2).hex()
    )


def test_every_part_of_a_root_matters():
    roots = [("m", 16, "", ""), ("n", 16, "", ""), ("m", 32, "", ""), ("m", 16, "a", ""), ("m", 16, "", "a")]
    assert len({root_id(*parts) for parts in roots}) == len(roots)


def test_a_digest_depends_on_the_pairs_and_not_on_their_order_or_grouping():
    ids = random.Random(0).randbytes(16 * 50)
    whole, piecewise = update_digest(0, ids, Tier.DEVICE, 1), 0
    for block in reversed(split_ids(ids)):
        piecewise = update_digest(piecewise, block, Tier.DEVICE, 1)
    assert whole == piecewise != update_digest(0, ids, Tier.HOST, 1)
    assert update_digest(whole, ids, Tier.DEVICE, -1) == 0 != update_digest(whole, ids[16:], Tier.DEVICE, -1)


def test_a_newer_message_with_extra_fields_is_understood():
    heard = []
    newer = msgspec.to_builtins(Cancel(router=1, attempt=2)) | {"why": {"new": [1]}}
    Reader(ToWorker, heard.append)(VERSION + msgspec.msgpack.encode(newer))
    assert heard == [Cancel(router=1, attempt=2)]


def test_an_incompatible_or_damaged_message_is_refused_by_name(caplog):
    heard, good = [], encode(Cancel(router=1, attempt=2))
    reader = Reader(ToWorker, heard.append)
    for payload in (
        b"\x01" + good[1:],
        VERSION + msgspec.msgpack.encode({"type": "Dance"}),
        b"",
        good[:-2],
        good,
    ):
        reader(payload)
    assert (len(heard), reader.refused) == (1, 4)
    assert "protocol version 1" in caplog.text and "Dance" in caplog.text


def test_a_namespace_is_always_one_plain_token_of_a_subject():
    names = ["a", "a.b", "a%2Eb", "*", ">", "a b", "a\r\nPUB x 0", "数据"]
    subjects = {Subjects(name).events for name in names}
    assert len(subjects) == len(names)
    assert all(subject.count(".") == 2 and not set(subject) & set("*> \r\n") for subject in subjects)


@pytest.mark.parametrize("size", [0, 1, 99, 100, 101, 166, 167, 1000])
@pytest.mark.parametrize("first_byte", [b"\x01", b"\xff"])
def test_parts_fit_the_limit_and_join_to_the_message(size, first_byte):
    message, joiner = (first_byte + random.Random(size).randbytes(size))[:size], Joiner()
    parts = list(split(message, 100))
    assert max(map(len, parts)) <= 100
    assert [joiner.add(part) for part in parts] == [None] * (len(parts) - 1) + [message]


def test_a_message_with_a_lost_part_is_dropped_and_others_are_not():
    broken, whole, joiner = list(split(b"a" * 300, 100)), list(split(b"b" * 300, 100)), Joiner()
    mixed = [part for pair in zip(broken, whole, strict=True) for part in pair if part is not broken[1]]
    assert list(filter(None, map(joiner.add, mixed))) == [b"b" * 300]


def test_messages_that_never_finish_are_shed():
    joiner, (first, last) = Joiner(), split(b"a" * 150, 100)
    joiner.add(first)
    for _ in range(MAX_PARTIAL_MESSAGES):
        joiner.add(next(split(b"b" * 150, 100)))
    assert joiner.add(last) is None
