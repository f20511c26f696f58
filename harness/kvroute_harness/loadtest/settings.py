"""Where a load test sends its requests, and when."""

from typing import Annotated, Literal

import msgspec

from kvroute_harness.settings import AgentSettings
from kvroute_protocols.options import Text, option

PromptForm = Literal["ids", "text", "chat", "messages", "responses"]


class EndpointSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that say which server a load test calls, and how."""

    url: Annotated[str, option("An OpenAI-compatible server, such as http://127.0.0.1:8000.", flag="URL")]
    model: Annotated[Text | None, option("The model to ask for, if the server has several.")] = None
    api_key: Annotated[Text | None, option("Sent as a bearer token. Its variable keeps it out of `ps`.")] = (
        None
    )
    prompts: Annotated[
        Literal["auto", PromptForm],
        option(
            "Completions of token ids or of text, chats, /v1/messages or /v1/responses. "
            "auto takes the first that the server accepts."
        ),
    ] = "auto"
    prompt_seed: (
        Annotated[int, option("Fixes the prompts' tokens. By default they are new, and in no cache.", ge=0)]
        | None
    ) = None
    worker_header: Annotated[str, option("The reply header that names the worker.", min_length=1)] = (
        "x-kvroute-worker"
    )
    timeout: Annotated[float, option("Seconds that one request may take.", gt=0, le=86400)] = 300.0


class LoadSettings(AgentSettings, frozen=True, kw_only=True):
    """The flags that say when a load test sends each request."""

    speedup: (
        Annotated[
            float,
            option("Follow the timestamps, or the pauses of --agents, this many times faster.", ge=1e-6),
        ]
        | None
    ) = None
    rate: Annotated[float, option("Open loop: this many Poisson arrivals a second.", ge=1e-6)] | None = None
    concurrency: Annotated[int, option("Closed loop: keep this many requests open.", ge=1)] | None = None
    max_requests: Annotated[int, option("Send no more than this many requests.", ge=1)] | None = None
    duration: Annotated[float, option("Send nothing after this many seconds.", gt=0)] | None = None
    max_in_flight: Annotated[
        int, option("A request that is due while this many are open is counted as failed.", ge=1, le=60_000)
    ] = 4096

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.speedup or self.agents, self.rate, self.concurrency].count(None) < 2:
            raise ValueError(
                "--speedup or --agents, --rate and --concurrency each set the pace. Give one of them."
            )
        if self.warm_up and not self.agents:
            raise ValueError("--warm-up is for a closed loop over sessions. Give --agents N as well.")
        if (self.concurrency or self.agents or 0) > self.max_in_flight:
            flag = "--agents" if self.agents else "--concurrency"
            raise ValueError(f"{flag} is above --max-in-flight, which is {self.max_in_flight}. Raise that.")
