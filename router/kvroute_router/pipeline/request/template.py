"""The defaults that --template-file gives to chats."""

import json
from pathlib import Path

import msgspec

from kvroute_protocols.apis.schema import Limit, Name, Strict, Temperature
from kvroute_protocols.errors import UserError


class RequestTemplate(Strict):
    """The values for chats that leave these fields out."""

    model: Name
    temperature: Temperature
    max_completion_tokens: Limit

    @classmethod
    def read(cls, path: str) -> "RequestTemplate":
        """Read the file, or raise UserError."""
        try:
            return msgspec.convert(json.loads(Path(path).read_bytes()), cls)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise UserError(
                f"Cannot use the request template {path}: {error}. "
                "It must be a JSON object with model, temperature and max_completion_tokens."
            ) from None
