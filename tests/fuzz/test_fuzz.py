import asyncio
import re

import msgspec
import pytest

from tests.fuzz.runner import fuzz
from tests.fuzz.targets import TARGETS
from tests.support.virtual_time import run_virtual


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_does_no_harm(name):
    target, cases = TARGETS[name]
    outcome = fuzz(target, 0, range(cases))
    assert outcome.findings == {}
    assert outcome.damaged_inputs >= cases


def crashes(mutator):
    mutator.damage(b"text").decode()


def crashes_in_a_callback(mutator):
    async def handle():
        asyncio.get_running_loop().call_soon(crashes, mutator)
        await asyncio.sleep(1)

    run_virtual(handle())


def backtracks(_):
    re.fullmatch("(a+)+b", "a" * 99)


def waits_for_ever(_):
    run_virtual(asyncio.Event().wait())


def believes_a_length(mutator):
    length = msgspec.json.decode(mutator.damage(b"1", msgspec.json), type=int)
    bytes(min(length, 2**27))


def leaks(_, kept=[]):  # noqa: B006
    kept.append(bytes(2**20))


@pytest.mark.parametrize(
    ("target", "cases", "finding"),
    [
        (crashes, 30, "UnicodeDecodeError"),
        (crashes_in_a_callback, 30, "UnicodeDecodeError"),
        (backtracks, 1, "Hang"),
        (waits_for_ever, 1, "TimeoutError"),
        (believes_a_length, 100, "allocation"),
        (leaks, 20, "leak"),
    ],
)
def test_a_faulty_parser_is_noticed(target, cases, finding):
    outcome = fuzz(target, 0, range(cases), max_cpu_s=0.1)
    assert finding in [each.split()[0] for each in outcome.findings]
