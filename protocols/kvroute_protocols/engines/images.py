"""Takes the images out of a conversation, and leaves a text part in the place of each.

What remains is tokenized like any text. Engines take an image part in any API's form on any route, so a part
is told by its own type, and not by the request's API.
"""

from hashlib import sha256

import msgspec

from kvroute_protocols.apis.base import Api
from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.chat import CHAT

# By the type of an image part: that of a text part in the same API.
_TEXT_TYPES = {"image_url": "text", "image": "text", "input_image": "input_text"}
# The fields of a message, an item or a tool's result that can hold a list of parts.
_PART_FIELDS = ("content", "output")
# What an image or a clip counts as where its length is not known, whatever the size of its encoding.
MEDIA_TOKENS = 256


class Image(msgspec.Struct, frozen=True, gc=False):
    """One image of a request."""

    # A hash of its `uuid` if it has one, since the engine then goes by that, and else of its URL.
    digest: bytes
    # False if the engine fetches it, so that the same URL may later give another image.
    is_inline: bool
    # The role or type of what holds it, and the types of the parts before and after it.
    place: tuple[str, ...]
    # The part as the client wrote it.
    part: Json

    def as_chat_part(self) -> Json:
        """Return the image as a chat has it."""
        url, uuid = _url_of(self.part), self.part.get("uuid")
        part = {"type": "image_url", "image_url": url and {"url": url}}
        return part if uuid is None else part | {"uuid": uuid}


class ImageFormat(msgspec.Struct, frozen=True, kw_only=True):
    """How an engine places images in a prompt. The fields vary with the model, and are found by probing."""

    # The text that stands for every image. Without one, each gets its own, of about MEDIA_TOKENS tokens.
    placeholder: str = ""
    # Whether a message's images go before all of its text.
    are_first: bool = False

    @property
    def render_api(self) -> Api:
        """The API on which an image is rendered alone, whichever it came on."""
        return CHAT

    @property
    def option_fields(self) -> tuple[str, ...]:
        """The request's fields that change how its images are processed."""
        return ()

    @property
    def render_fields(self) -> Json:
        """The fields to add to a request with images that is only to be rendered."""
        return {}

    def without_images(self, item: Json) -> tuple[list[Json], list[Image]]:
        """Return the items that stand for a message or item, and its images in the prompt's order.

        The item itself is not changed. A malformed one raises one of MISSHAPEN.
        """
        images: list[Image] = []
        items = [self._replaced(each, images) for each in self._arranged(item)]
        return items, images

    def _arranged(self, item: Json) -> list[Json]:
        """Return the items that have this one's images where the engine would move them."""
        return [item]

    def _as_content(self, holder: Json, parts: list[Json]) -> list[Json]:
        """Return text parts that the engine writes as it would have written them with their images."""
        return parts

    def _replaced(self, holder: Json, images: list[Image]) -> Json:
        """Return `holder` with text in place of its images, which are appended to `images`."""
        for name in _PART_FIELDS:
            if not isinstance(parts := holder.get(name), list):
                continue
            if self.are_first:
                parts = sorted(parts, key=lambda part: not is_image(part))
            kind, count = str(holder.get("role") or holder.get("type")), len(images)
            types, made = ["", *(str(part.get("type")) for part in parts), ""], []
            for at, part in enumerate(parts):
                if is_image(part):
                    images.append(image := _read(part, (kind, types[at], types[at + 2])))
                    text = self.placeholder or (image.digest.hex() * MEDIA_TOKENS)[:MEDIA_TOKENS]
                    made.append({"type": _TEXT_TYPES[part["type"]], "text": text})
                else:
                    made.append(self._replaced(part, images))
            if len(images) > count:
                holder = holder | {name: self._as_content(holder, made)}
        return holder


def is_image(part: Json) -> bool:
    return part.get("type") in _TEXT_TYPES


def _read(part: Json, place: tuple[str, ...]) -> Image:
    url, uuid = _url_of(part) or "", part.get("uuid")
    name = url if uuid is None else f"uuid {uuid}"
    digest = sha256(name.encode("utf-8", "surrogatepass")).digest()
    return Image(digest, uuid is not None or url.startswith("data:"), place, part)


def _url_of(part: Json) -> str | None:
    """Return where the image is, which is None for one that is named only by an id."""
    match part:
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"type": "url", "url": str(url)}}:
            return url
        case {"source": {"data": str(data)} as source}:
            return f"data:{source.get('media_type', 'image/jpeg')};base64,{data}"
    return None
