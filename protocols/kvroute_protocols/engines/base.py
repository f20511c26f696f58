"""What kvroute needs to know of one kind of outside engine."""

from collections.abc import Awaitable, Callable, Mapping

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.conversion import Converter
from kvroute_protocols.apis.prompt_format import PromptFormat
from kvroute_protocols.apis.tokenize import TOKENIZE
from kvroute_protocols.cards import WorkerCard
from kvroute_protocols.engines.events import EventFormat
from kvroute_protocols.engines.handshake import Handshake
from kvroute_protocols.engines.images import ImageFormat
from kvroute_protocols.engines.probe import Probe

# Sends a GET for a path to one engine, and returns the status and the body. The status is 0 for no answer.
Get = Callable[[str], Awaitable[tuple[int, bytes]]]
# A path, and the body to post there.
Query = tuple[str, Json]


class Abilities(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine can do on one API."""

    # A `seed` makes a sampled reply repeatable.
    takes_seed: bool = False
    # The request can choose a data-parallel rank, and a LoRA adapter.
    takes_rank: bool = False
    takes_adapter: bool = True
    # `request_id` sets the id under which the reply is stored.
    takes_reply_id: bool = False
    # With `return_token_ids`, the stream has the prompt's ids and then those of each event.
    streams_ids: bool = False
    # It can go on from a reply that is sent back, and says which tokens it has added.
    resumes: bool = False
    # It reports a request that it has aborted as finished, so `has_aborted` must be asked.
    hides_aborts: bool = False


NO_ABILITIES = Abilities()


class Engine:
    """One kind of outside engine. The defaults assume nothing beyond OpenAI's API."""

    # As in --engine, and on a worker's card.
    name: str
    # As its makers write it.
    title: str
    # How a sidecar asks the engine about itself, and how it reads its cache events, if it has any.
    probe: type[Probe] = Probe
    events: EventFormat | None = None
    # How it splits a request between a prefill and a decode engine, if it can.
    handshake: Handshake | None = None
    # Whether it refuses a `model` that it does not have. Otherwise its base model may answer to any name.
    checks_model_name = False
    # Further headers for every request.
    headers: tuple[tuple[str, str], ...] = ()
    # The sampling options that count only the output, and so would forget what has joined the prompt.
    output_only_options: tuple[str, ...] = ("frequency_penalty", "presence_penalty")

    # The fields by which a request could reach past its own work. These are removed from every request,
    # these from a tenant's, and those that match the pattern need an admin key.
    removed_fields: frozenset[str] = frozenset()
    tenant_removed_fields: frozenset[str] = frozenset()
    admin_fields: str | None = None

    # How it usually prepares a chat for the template, and converts other APIs' requests to chats.
    prompt_format = PromptFormat()
    # Where it puts a conversation's images.
    image_format = ImageFormat()
    converters: Mapping[type[Converter], type[Converter]] = {}
    # Whether it has a /tokenize in vLLM's form, and which fields of a plain prompt's request that heeds.
    can_tokenize = False
    text_prompt_options: tuple[str, ...] = ("add_special_tokens",)
    # Whether it may write a model's chats by code of its own, which its /tokenize does not run.
    may_hide_chats = False

    def abilities(self, api: Api, card: WorkerCard) -> Abilities:
        """Return what the engine with this card can do on an API."""
        return NO_ABILITIES

    def converter(self, usual: type[Converter], prompt_format: PromptFormat) -> Converter:
        """Return an API's converter with this engine's quirks."""
        return self.converters.get(usual, usual)(prompt_format)

    def address_edits(self, api: Api, card: WorkerCard, model: str) -> Json:
        """Return the fields that direct a request to this worker's rank, and to the served name `model`."""
        return {"model": name} if (name := card.engine_model_names.get(model)) else {}

    def report_hits_edits(self, api: Api, body: Body, card: WorkerCard) -> Json | None:
        """Return the fields that make it announce a request's cache hits as events, or None if it cannot."""
        return None

    def sanitize(self, body: Body) -> None:
        """Remove from inside any request's fields what only the router may set."""

    def adapt(self, api: Api, body: Body, prompt_format: PromptFormat) -> None:
        """Rewrite what coding agents send and this engine would refuse, where another form means the same."""

    async def has_aborted(self, get: Get) -> bool:
        """Return whether it is in a state in which it aborts its open requests."""
        return False

    # Resuming a reply. These are asked only where `Abilities.resumes`.

    def ids_edits(self, api: Api, prompt_ids: list[int]) -> Json | None:
        """Return the fields that put these ids in place of the request's prompt, or None if none do."""
        return None

    def text_edits(self, api: Api, messages: list[Json], text: str) -> Json | None:
        """Return the fields that make a chat's reply go on from `text`, or None if none do."""
        return None

    def output_ids_in(self, event: Json) -> list[int]:
        """Return the output's token ids that this event adds."""
        return [token for choice in event.get("choices") or () for token in choice.get("token_ids") or ()]

    # Asking for a prompt's tokens. These are asked only where `can_tokenize`.

    def text_query(self, request: Json) -> Query:
        """Return how to ask for the tokens of a request's plain `prompt`."""
        return TOKENIZE.path, request

    def chat_query(self, chat: Json) -> Query:
        """Return how to ask for the tokens that the chat route would make of a chat."""
        return TOKENIZE.path, chat

    def render_query(self, api: Api, request: Json) -> Query | None:
        """Return how to get the tokens from the very code that serves a request, or None if we cannot."""
        return None
