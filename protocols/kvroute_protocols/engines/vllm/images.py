"""Where vLLM places images in a way of its own."""

from kvroute_protocols.apis.body import Json
from kvroute_protocols.engines.images import ImageFormat, is_image


class VllmImages(ImageFormat, frozen=True, kw_only=True):
    """Places a conversation's images as vLLM does."""

    @property
    def option_fields(self) -> tuple[str, ...]:
        return "mm_processor_kwargs", "media_io_kwargs"

    @property
    def render_fields(self) -> Json:
        # Otherwise the answer holds every image's tensors.
        return {"mm_payload": "none"}

    def _arranged(self, item: Json) -> list[Json]:
        """Return the messages that vLLM makes of this one, with its images in their new places."""
        # On /v1/messages, the images of a tool's result follow it in a user's message of their own. All
        # results go before the rest of the message that they are in.
        blocks = item.get("content")
        if not isinstance(blocks, list) or not any(map(_images_of_result, blocks)):
            return [item]
        contents = []
        for result in filter(_is_result, blocks):
            if images := _images_of_result(result):
                result = result | {"content": [each for each in result["content"] if not is_image(each)]}
            contents += [[result], images]
        contents.append([block for block in blocks if not _is_result(block)])
        return [item | {"content": content} for content in contents if content]

    def _as_content(self, holder: Json, parts: list[Json]) -> list[Json]:
        # It joins the parts of a tool's result by newlines if all are text. With an image among them, a
        # template that takes parts gets them as they are. Images are first only for one that does not.
        is_result = holder.get("role") == "tool" or "output" in holder
        if not is_result or self.are_first or not all("text" in part for part in parts):
            return parts
        return [parts[0] | {"text": "".join(part["text"] for part in parts)}]


def _is_result(block: Json) -> bool:
    return block.get("type") == "tool_result"


def _images_of_result(block: Json) -> list[Json]:
    content = block.get("content") if _is_result(block) else None
    return list(filter(is_image, content)) if isinstance(content, list) else []
