"""A stand-in for vLLM with a model that takes images, written from vLLM's source. Nothing comes from kvroute.

An image of n bytes has 200 + n % 100 tokens, so images differ in length as on most models.
"""

import base64
import hashlib
import json
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

from aiohttp import web

from tests.support.stand_in_engine import StandInEngine, write_byte_model
from tests.support.stand_in_prompts import PromptError, Prompts

_ADDED = ("<image>", "<boi>", "<eoi>", "\n\n", "\n\n\n", "\n\n\n\n")
_IMAGE, _BOI, _EOI, _NEWLINES_2, _NEWLINES_3, _NEWLINES_4 = range(261, 261 + len(_ADDED))
_NEWLINE = ord("\n")
_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ TEXT }}{% endif %}{% endfor %}{% endif %}"
)
# By name, how a template writes a message's content.
STYLES = {
    "qwen": _PARTS.replace("IMAGE", "<boi><image><eoi>").replace("TEXT", "part.text"),
    # The processor adds newlines, which merge with those next to them.
    "gemma": _PARTS.replace("IMAGE", "<boi>").replace("TEXT", "part.text | trim"),
    # vLLM then writes the placeholders itself, before the message's text.
    "takes strings": "{{ message.content }}",
    # An image's tokens depend on where it stands.
    "numbered": _PARTS.replace("IMAGE", "Picture {{ loop.index }}: <image>").replace("TEXT", "part.text"),
    # Text parts get something that images do not, so no text can stand for one.
    "quotes text": _PARTS.replace("IMAGE", "<image>").replace("TEXT", "'(' ~ part.text ~ ')'"),
}


def write_vision_model(folder, style):
    folder.mkdir(exist_ok=True)
    file = Path(write_byte_model(folder), "tokenizer.json")
    tokenizer = json.loads(file.read_text())
    tokenizer["added_tokens"] += [
        tokenizer["added_tokens"][0] | {"id": number, "content": text, "special": not text.isspace()}
        for number, text in enumerate(_ADDED, _IMAGE)
    ]
    file.write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(
        "{% for message in messages %}<|{{ message.role }}|>{{ '\\n' }}"
        + STYLES[style]
        + "<|end|>{% endfor %}<|assistant|>"
    )
    return str(folder)


class Prompt(list):
    """Token ids, with the `images` among them."""

    images = ()


class VisionPrompts(Prompts):
    def __init__(self, folder, style, model_path):
        super().__init__("vllm", folder)
        self._style, self._model_path = style, model_path
        # What is at each address, and each image that has come with an id.
        self.web, self._by_uuid = {}, {}

    def tokens_of(self, path, body, earlier=()):
        self._parts = []
        written = super().tokens_of(path, body, earlier)
        options = body.get("mm_processor_kwargs") or {}
        prompt, images, parts = Prompt(), [], iter(self._parts)
        is_gemma = self._style == "gemma"
        for token in written:
            if token != (_BOI if is_gemma else _IMAGE) or not self._parts:
                self._add(prompt, token)
                continue
            if (part := next(parts, None)) is None:
                raise PromptError(
                    "Found more placeholders in input prompt than actual multimodal data items."
                )
            data, uuid = self._load(part), part.get("uuid")
            run = [_IMAGE] * (options.get("tokens") or 200 + len(data) % 100)
            run = [_NEWLINES_2, _BOI, *run, _EOI, _NEWLINES_2] if is_gemma else run
            self._add(prompt, run[0])
            name = uuid or hashlib.sha256(repr((self._model_path, data, options)).encode()).hexdigest()
            images.append(SimpleNamespace(identifier=name, offset=len(prompt) - 1, length=len(run)))
            prompt += run[1:]
        prompt.images = images
        return prompt

    def _add(self, prompt, token):
        merges = {(_NEWLINE, _NEWLINES_2): _NEWLINES_3, (_NEWLINES_2, _NEWLINE): _NEWLINES_3}
        merges[_NEWLINES_2, _NEWLINES_2] = _NEWLINES_4
        if prompt and self._style == "gemma" and (prompt[-1], token) in merges:
            token = merges[prompt.pop(), token]
        prompt.append(token)

    def _load(self, part):
        url, uuid = part.get("image_url"), part.get("uuid")
        url = url["url"] if isinstance(url, dict) else url
        if uuid in self._by_uuid:
            return self._by_uuid[uuid]
        try:
            data = self.web[url] if url in self.web else base64.b64decode(url.split(",")[1], validate=True)
        except (AttributeError, IndexError, ValueError) as error:
            raise PromptError(f"cannot identify image file: {error}") from error
        return self._by_uuid.setdefault(uuid, data) if uuid else data

    def _shape(self, message, takes_parts):
        content = message.get("content")
        images = [each for each in content if "image_url" in each] if isinstance(content, list) else []
        if not images:
            return super()._shape(message, takes_parts)
        self._parts += images
        if takes_parts:
            parts = [
                {"type": "image"} if "image_url" in each else each | {"type": "text"} for each in content
            ]
            return message | {"content": parts}
        texts = [each["text"] for each in content if "text" in each]
        return message | {"content": "\n".join(["<image>"] * len(images) + texts)}

    def _chat_of_messages(self, body):
        messages = []
        for message in body["messages"]:
            if isinstance(message["content"], str):
                messages.append(message)
                continue
            parts = []
            for block in message["content"]:
                if block["type"] == "tool_result":
                    result = block.get("content") or ""
                    inner = [{"type": "text", "text": result}] if isinstance(result, str) else result
                    text = "\n".join(each["text"] for each in inner if each["type"] == "text")
                    messages.append({"role": "tool", "content": text})
                    if images := [_image_part(each) for each in inner if each["type"] == "image"]:
                        messages.append({"role": "user", "content": images})
                elif block["type"] in ("text", "image"):
                    parts.append(_image_part(block) if block["type"] == "image" else block)
            if parts or message["role"] != "user":
                messages.append({"role": message["role"], "content": parts})
        system = super()._chat_of_messages(body | {"messages": []})["messages"]
        return {"messages": system + messages}


def _image_part(block):
    source = block["source"]
    url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}


class VisionCache:
    """Takes the place of a PagedCache, with vLLM's extra keys for each page that an image reaches into."""

    kind = "vllm"

    def __init__(self, page_size, num_pages, emit):
        self.page_size, self.num_pages, self._emit = page_size, num_pages, emit
        self.pages = OrderedDict()

    def serve(self, tokens, salt="", *_, report_hits=False):
        size, chain, keys = self.page_size, [None], []
        for start in range(0, len(tokens) - size + 1, size):
            extra = [
                [each.identifier, each.offset - start]
                for each in getattr(tokens, "images", ())
                if each.offset < start + size and start < each.offset + each.length
            ]
            keys.append(extra + [salt] * bool(salt and not start) or None)
            chain.append(
                hashlib.sha256(repr((chain[-1], tokens[start : start + size], keys[-1])).encode()).digest()
            )
        held = next((at for at, page in enumerate(chain[1:]) if page not in self.pages), len(keys))
        for page in reversed(chain[1:]):
            self.pages[page] = None
            self.pages.move_to_end(page)
        evicted = [self.pages.popitem(last=False)[0] for _ in range(len(self.pages) - self.num_pages)]
        stored = {
            "type": "BlockStored",
            "block_hashes": chain[held + 1 :],
            "parent_block_hash": chain[held],
            "token_ids": tokens[held * size : len(keys) * size],
            "block_size": size,
            "extra_keys": keys[held:],
        }
        events = [{"type": "BlockRemoved", "block_hashes": evicted}, stored]
        if events := [each for each in events if each["block_hashes"]]:
            self._emit(events)
        return min(held, (len(tokens) - 1) // size) * size


class VisionEngine(StandInEngine):
    """`root` is from `write_vision_model`. `model_path` enters images' names, as vLLM's --model does."""

    def __init__(self, dialect="vllm", *, style="qwen", model_path="/models/m", renders=True, **options):
        super().__init__(dialect, renders=renders, **options)
        self._style, self._model_path = style, model_path
        self.caches = [VisionCache(self.page_size, self.caches[0].num_pages, self.publishers[0].publish)]

    async def start(self):
        await super().start()
        self.prompts = VisionPrompts(self.root, self._style, self._model_path)
        return self

    async def _tokenize(self, request):
        reply = await super()._tokenize(request)
        body = await request.json()
        if not request.path.endswith("/render") or not (
            images := self.prompts.tokens_of(request.path, body).images
        ):
            return reply
        features = {
            "mm_hashes": {"image": [each.identifier for each in images]},
            "mm_placeholders": {"image": [{"offset": each.offset, "length": each.length} for each in images]},
        }
        return web.json_response(json.loads(reply.text) | {"features": features})
