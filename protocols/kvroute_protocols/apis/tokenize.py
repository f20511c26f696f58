"""The routes that turn text into token ids and back, as vLLM defines them."""

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.completions import EXAMPLE_TEXT
from kvroute_protocols.apis.schema import DetokenizeRequest, TokenizeRequest


class TokenizeApi(Api):
    """Gives the token ids of a prompt or a chat."""

    schema = TokenizeRequest
    runs_model = False


class DetokenizeApi(Api):
    """Gives the text of token ids."""

    schema = DetokenizeRequest
    runs_model = False


TOKENIZE = TokenizeApi("/tokenize", "Turn text into token ids", {"prompt": EXAMPLE_TEXT})
DETOKENIZE = DetokenizeApi("/detokenize", "Turn token ids into text", {"tokens": [72, 105]})
