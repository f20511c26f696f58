"""What is particular to SGLang's cache events."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.engines.events import EventFormat


class SglangEvents(EventFormat):
    """SGLang follows vLLM's format, with a field of its own for the salt."""

    # Without "bind", SGLang dials a concrete address.
    flags = (
        '--kv-events-config \'{"publisher":"zmq","endpoint":"tcp://PRIVATE_IP:5557","bind":true,'
        '"replay_endpoint":"tcp://PRIVATE_IP:5657"}\''
    )
    hybrid_remedy = (
        "For sliding windows, --disable-hybrid-swa-memory makes SGLang keep them all, in more memory."
    )

    def hash_pages(self, tokens: bytes, salt: str, page_size: int) -> Iterator[int]:
        digest = sha256(b"sglang-cache-salt-v1\0" + salt.encode()).digest() if salt else b""
        stride = page_size * TOKEN_BYTES
        for end in range(stride, len(tokens) + 1, stride):
            digest = sha256(digest + tokens[end - stride : end]).digest()
            yield int.from_bytes(digest[:8], signed=True)

    def _name_fields(self, name: str, values: list[Any]) -> dict[str, Any]:
        fields = super()._name_fields(name, values)
        # SGLang 0.5.19 has a map with the salt where vLLM has the adapter's name.
        if isinstance(fields.get("lora_name"), dict):
            fields["cache_salt"] = fields.pop("lora_name").get("cache_salt")
        return fields
