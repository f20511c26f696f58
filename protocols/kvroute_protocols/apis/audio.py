"""The routes for speech, which take a form and which only outside engines serve."""

from collections.abc import Iterable

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.choices import ChoicesApi
from kvroute_protocols.apis.form import FormBody


class AudioApi(ChoicesApi):
    """Turns the speech in the form's `file` into text."""

    takes_form = True
    limit_fields = ()

    def read_body(self, data: bytes, headers: Iterable[tuple[bytes, bytes]]) -> Body:
        return FormBody(data, dict(headers).get(b"content-type", b""))


_EXAMPLE: Json = {"language": "en"}
AUDIO: tuple[Api, ...] = (
    AudioApi("/v1/audio/transcriptions", "Transcribe speech", _EXAMPLE),
    AudioApi("/v1/audio/translations", "Translate speech into English", _EXAMPLE),
)
