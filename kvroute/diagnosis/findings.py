"""What the doctor has to say."""

from typing import Literal

import msgspec


class Finding(msgspec.Struct, frozen=True):
    """The outcome of one check, with its remedy if it did not pass."""

    level: Literal["ok", "warning", "failure"]
    # One of nats, jetstream, router, workers, tokenizer, chat_template, events, prediction, tenants, engine,
    # agents and split.
    check: str
    message: str
    remedy: str | None = None
    worker: int | None = None
