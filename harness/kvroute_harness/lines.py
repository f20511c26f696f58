"""Reads a file of JSON lines, whatever its encoding, and whether or not it is compressed."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from kvroute_protocols.errors import UserError
from kvroute_protocols.user_files import open_text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

MAX_LINE_CHARS = 2**28
# By the bytes that a compressed file starts with.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_FIELD_PATH = re.compile(r"(.*) - at `\$\.(.+)`")


def bad_line(path: str, number: int, problem: str) -> UserError:
    return UserError(f"{path}, line {number}: {problem}")


def read_lines(path: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines that are not blank. Only an unfinished last one lacks a line break."""
    try:
        with open(path, "rb") as file:
            unpack = next((each for magic, each in _OPENERS.items() if file.peek().startswith(magic)), None)
            stream = io.BufferedReader(unpack(file)) if unpack else file
            with open_text(stream, "replace") as text:
                for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARS), ""), 1):
                    if len(line) == MAX_LINE_CHARS:
                        raise bad_line(path, number, f"it is over {MAX_LINE_CHARS} characters long.")
                    # Files that were joined have a byte order mark at each seam.
                    if line := line.lstrip("\ufeff \t\n"):
                        yield number, line
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def decode_line(decoder: "msgspec.json.Decoder[T]", path: str, number: int, line: str) -> T:
    """Decode a line, or raise a `UserError` that names the line and what is wrong with it."""
    if line.startswith("["):
        raise bad_line(path, number, "it opens an array. Put one object on each line, as `jq -c '.[]'` does.")
    try:
        try:
            return decoder.decode(line)
        except msgspec.DecodeError:
            # Python writes NaN, which JSON lacks. It is harmless in a field that is not read.
            converted: T = msgspec.convert(json.loads(line), decoder.type, strict=decoder.strict)
            return converted
    except msgspec.ValidationError as error:
        at_field = _FIELD_PATH.fullmatch(str(error))
        problem = f"the field `{at_field[2]}` is wrong. {at_field[1]}" if at_field else str(error)
    except json.JSONDecodeError as error:
        problem = f"it is not one whole JSON object (column {error.pos + 1}: {error.msg})"
    except (ValueError, RecursionError):
        problem = "it has too long a number, or is nested too deeply"
    raise bad_line(path, number, f"{problem}. Correct or remove the line.")
