"""The HTTP APIs that reach a model, each in a folder of its own. Nothing here does I/O."""

from kvroute_protocols.apis.audio import AUDIO
from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.chat import CHAT
from kvroute_protocols.apis.completions import COMPLETIONS
from kvroute_protocols.apis.generate import GENERATE
from kvroute_protocols.apis.messages import COUNT_TOKENS, MESSAGES
from kvroute_protocols.apis.passed_on import PASSED_ON
from kvroute_protocols.apis.pooling import POOLING
from kvroute_protocols.apis.responses import RESPONSES
from kvroute_protocols.apis.token_route import TOKEN_ROUTE
from kvroute_protocols.apis.tokenize import DETOKENIZE, TOKENIZE

# By path. No other route is passed on to an outside engine, and none of these controls one.
APIS: dict[str, Api] = {
    api.path: api
    for api in (
        CHAT,
        COMPLETIONS,
        MESSAGES,
        COUNT_TOKENS,
        RESPONSES,
        TOKENIZE,
        DETOKENIZE,
        GENERATE,
        TOKEN_ROUTE,
        *POOLING,
        *AUDIO,
        *PASSED_ON,
    )
}
