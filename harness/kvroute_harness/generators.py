"""Generates seeded workloads. All four kinds are sessions of one shape, with different numbers."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta

from kvroute_harness.workload import TraceRequest, Workload
from kvroute_protocols.errors import UserError

MAX_BLOCK_IDS = 100_000_000

Tokens = Annotated[int, Meta(ge=0, le=2**22)]
SomeTokens = Annotated[int, Meta(ge=1, le=2**22)]
Count = Annotated[int, Meta(ge=1, le=1_000_000)]


class Shape(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A session opens with one of `prefixes` shared prefixes and a `context` of its own. Each of its `turns`
    sends `siblings` requests at once, which add `input` tokens each. The last of them and its reply join the
    history, and the next turn comes about `pause` seconds later.
    """

    requests: Count = 1000
    # Requests a second, once sessions end as often as they start.
    rate: Annotated[float, Meta(ge=1e-3, le=1e6)] = 10.0
    prefixes: Count = 1
    prefix: Tokens = 0
    context: Tokens = 0
    turns: Count = 1
    siblings: Count = 1
    input: SomeTokens = 256
    output: SomeTokens = 128
    pause: Annotated[float, Meta(ge=0, le=86400)] = 0.0
    # Sigma of the log-normal factor on `context`, `input`, `output` and `pause`, whose means stay as given.
    spread: Annotated[float, Meta(ge=0, le=2)] = 0.5
    block: Annotated[int, Meta(ge=2, le=65536)] = 64
    seed: int = 0


class Generated(Workload, frozen=True, kw_only=True):
    """A workload that keeps its shape, so that more of the same traffic can be made."""

    shape: Shape


SHAPES = {
    "shared-prefix": Shape(prefixes=16, prefix=4096),
    "chat": Shape(prefixes=4, prefix=1024, turns=8, output=192, pause=8.0),
    "agents": Shape(prefixes=2, prefix=8192, context=2048, turns=20, input=1024, pause=3.0),
    "bursts": Shape(prefix=512, context=8192, siblings=8, input=128),
}


def parse_shape(spec: str) -> Shape:
    """Read a shape's name, and any changes after it, as in `chat:requests=200,turns=4`."""
    name, _, changes = spec.partition(":")
    values = msgspec.structs.asdict(SHAPES[name])
    for change in filter(str.strip, changes.split(",")):
        key, _, value = (part.strip() for part in change.partition("="))
        if key not in values:
            raise UserError(f"The workload {spec!r} sets {key!r}, which is none of {', '.join(values)}.")
        # Python reads ".5", which JSON's rules do not.
        values[key] = "0" + value if value.startswith(".") else value
    try:
        return msgspec.convert(values, Shape, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"The workload {spec!r} is wrong: {str(error).replace('$.', '')}.") from None


def generate(shape: Shape, name: str, until_s: float = math.inf) -> Generated:
    """Return a shape's requests that come before `until_s`, or raise UserError if they are too large."""
    last_turn = min(shape.turns, shape.requests)
    mean_tokens = shape.prefix + shape.context + (shape.input + shape.output) * (last_turn + 1) / 2
    if shape.requests * mean_tokens / shape.block > MAX_BLOCK_IDS:
        raise UserError(f"The workload {name!r} has over {MAX_BLOCK_IDS} blocks. Raise its `block`.")
    rng, fresh_ids = random.Random(shape.seed), itertools.count(shape.prefixes * shape.prefix)
    sessions = _sessions(shape, rng, fresh_ids, until_s)
    requests = sorted(itertools.islice(sessions, shape.requests), key=lambda request: request.timestamp_ms)
    return Generated(name=name, requests=requests, block_size=shape.block, shape=shape)


def _sessions(
    shape: Shape, rng: random.Random, fresh_ids: Iterator[int], until_s: float
) -> Iterator[TraceRequest]:
    """Yield the requests of one session after another, until `until_s` in the workload's time."""

    def about(mean: float) -> float:
        return mean * rng.lognormvariate(-(shape.spread**2) / 2, shape.spread)

    def extended(ids: tuple[int, ...], length: int) -> tuple[int, ...]:
        return ids + tuple(itertools.islice(fresh_ids, length // shape.block - len(ids)))

    start_s = 0.0
    for session in itertools.count():
        if start_s >= until_s:
            return
        first_id = rng.randrange(shape.prefixes) * shape.prefix
        length = shape.prefix + round(about(shape.context))
        history = extended(tuple(range(first_id, first_id + shape.prefix // shape.block)), length)
        at_s, pause_s = start_s, 0.0
        for _ in range(shape.turns):
            for sibling in range(shape.siblings):
                input_length = length + math.ceil(about(shape.input))
                output_length = math.ceil(about(shape.output))
                ids = extended(history, input_length)
                yield TraceRequest(
                    timestamp_ms=1000 * at_s,
                    input_length=input_length,
                    output_length=output_length,
                    hash_ids=ids,
                    session=session,
                    delay_ms=0.0 if sibling else 1000 * pause_s,
                )
            length = input_length + output_length
            history = extended(ids, length)
            pause_s = about(shape.pause)
            if (at_s := at_s + pause_s) >= until_s:
                break
        start_s += rng.expovariate(shape.rate / (shape.turns * shape.siblings))
