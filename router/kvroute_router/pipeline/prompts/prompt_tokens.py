"""A forwarded request's tokens, and what is claimed for them."""

from collections.abc import Callable, Container

import msgspec

from kvroute_protocols.apis.conversion import Converter
from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_router.fleet.member import Member
from kvroute_router.pipeline.prompts.agreement import TokenizerAgreement
from kvroute_router.pipeline.request.token_request import TokenSource


class PromptTokens(msgspec.Struct, kw_only=True):
    """The packed tokens that an outside engine is expected to make of a request."""

    tokens: bytes
    source: TokenSource
    # Why they are an estimate, or why the engine had to be asked; and what would help.
    note: str = ""
    # False if the request has a list of several prompts.
    is_single: bool = True
    # They are the engine's own answer, or ours for a shape on which it agrees, so it need not echo them.
    is_known: bool = False
    # The tokens tell one image from another, and so are not the engine's own ids.
    has_media: bool = False
    # Makes the converter that turned the request into a chat.
    new_converter: Callable[[], Converter] | None = None
    # None if nothing that the engine reports can be compared with them.
    agreement: TokenizerAgreement | None = None
    # The engines that should make them. What any other serves says nothing about the shape.
    matching_engines: Container[Member] = ()
    # Asks the engine about the router's own tokens after all, and passes the mismatch on if they agree.
    recheck: Callable[[bool], None] | None = None
    # Notes the engine's count for the conversation's later turns, and returns tokens of that length.
    learn_count: Callable[[int], bytes] | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def on_mismatch(self, *, is_certain: bool) -> None:
        """Record that the engine has served other tokens than these, or seems to have."""
        if self.recheck is not None:
            self.recheck(is_certain)
        elif self.agreement is not None:
            self.agreement.on_mismatch(is_certain=is_certain)
