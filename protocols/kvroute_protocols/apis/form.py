"""A request whose body is a multipart form.

The reading is strict, because a form that the engine could read in another way might hide a field from us.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw

from kvroute_protocols.apis.body import Body, decode_request
from kvroute_protocols.errors import RequestError

MAX_PARTS = 256
MAX_TEXT_BYTES = 64 * 1024
_MAX_HEAD_BYTES = 4096
_CONTENT_TYPE = re.compile(
    rb'multipart/form-data(?:; *charset=utf-8)?; *boundary=("?)([\w\'()+,./:=?-]{1,70})\1'
    rb"(?:; *charset=utf-8)?",
    re.IGNORECASE,
)
_DISPOSITION = re.compile(
    rb'content-disposition: *form-data; *name=("?)([\w.\[\]-]{1,256})\1'
    rb'((?:; *filename\*?=(?:"(?:[^"\\]|\\[^"]|\\"(?=[^;]*"$))*"|[^;"\s]+)){0,2})',
    re.IGNORECASE,
)
_OTHER_HEADER = re.compile(rb"content-(?:type|length|transfer-encoding):[ -~]*", re.IGNORECASE)
_TRUE = ("true", "1", "yes", "on", "t", "y")


class _Part(NamedTuple):
    """One field or file of a form."""

    name: str
    # Where it is in the body, from the start of its boundary line up to the next one's.
    span: slice
    # Its value as JSON; None for a file.
    value: Raw | None


class FormBody(Body):
    """Offers a form's text fields as JSON. The client's bytes go on as they came, unless a field changes."""

    def __init__(self, data: bytes, content_type: bytes) -> None:
        """Find the parts, or raise RequestError if this is not a plain multipart form."""
        super().__init__(b"{}")
        if not (found := _CONTENT_TYPE.fullmatch(content_type.strip())):
            raise RequestError(415, "This route takes a form: send multipart/form-data, with its boundary.")
        self.content_type, self._boundary, self._form = found[0].decode(), b"--" + found[2], data
        self._parts = self._find_parts()
        self._given = {part.name: part.value for part in self._parts if part.value is not None}
        self.fields = dict(self._given)

    def encode(self, edits: Mapping[str, object] | None = None) -> bytes:
        wanted = self.fields | {name: Raw(msgspec.json.encode(each)) for name, each in (edits or {}).items()}
        if wanted == self._given:
            return self._form
        changed = {name for name in (*wanted, *self._given) if wanted.get(name) != self._given.get(name)}
        pieces = [self._text_part(name, value) for name, value in wanted.items() if name in changed]
        pieces += [self._form[part.span] for part in self._parts if part.name not in changed]
        return b"".join([*pieces, self._boundary, b"--\r\n"])

    def _text_part(self, name: str, value: Raw) -> bytes:
        decoded = msgspec.json.decode(value)
        text = decoded.encode() if isinstance(decoded, str) else bytes(value)
        head = b'Content-Disposition: form-data; name="%b"' % name.encode()
        return b"%b\r\n%b\r\n\r\n%b\r\n" % (self._boundary, head, text)

    def _find_parts(self) -> list[_Part]:
        """Return each part's name and place in the form, and its value unless it is a file."""
        form, boundary = self._form, self._boundary
        parts: list[_Part] = []
        start = 0
        while form.startswith(boundary + b"\r\n", start):
            if len(parts) == MAX_PARTS:
                raise _malformed(f"it has over {MAX_PARTS} parts")
            head_at = start + len(boundary) + 2
            head_end = form.find(b"\r\n\r\n", head_at, head_at + _MAX_HEAD_BYTES)
            if head_end < 0 or (end := form.find(b"\r\n" + boundary, head_end + 2)) < head_end + 4:
                raise _malformed("a part is cut short")
            name, is_file = _read_head(form[head_at:head_end])
            value = None if is_file else _read_text(name, form[head_end + 4 : end])
            parts.append(_Part(name, slice(start, end + 2), value))
            start = end + 2
        if form[start:].rstrip(b"\r\n") != boundary + b"--":
            raise _malformed("it has something other than parts between its boundaries")
        return parts


def _read_head(head: bytes) -> tuple[str, bool]:
    """Return a part's name, and whether it is a file."""
    lines = [line for line in head.split(b"\r\n") if not _OTHER_HEADER.fullmatch(line)]
    if len(lines) != 1 or re.search(rb"[\r\n]", lines[0]) or not (found := _DISPOSITION.fullmatch(lines[0])):
        raise _malformed("a part needs one Content-Disposition, with a name and at most a file name")
    # Only there do the engines take a file, and some parsers would read another part as text all the same.
    if found[3] and found[2] != b"file":
        raise _malformed("only the part `file` may be a file")
    return found[2].decode(), found[2] == b"file"


def _read_text(name: str, data: bytes) -> Raw:
    """Return a text field as JSON, with its own type where the router or a tenant's limits go by it."""
    if len(data) > MAX_TEXT_BYTES:
        raise _malformed(f"`{name}` is over {MAX_TEXT_BYTES >> 10} KiB")
    text = data.decode(errors="replace")
    value: object = text.lower() in _TRUE if name == "stream" else text
    if name in ("n", "vllm_xargs"):
        value = decode_request(data, object, within=name)
    return Raw(msgspec.json.encode(value))


def _malformed(reason: str) -> RequestError:
    return RequestError(400, f"The form cannot be read: {reason}.", code="invalid_form")
