"""The inputs that read standard input."""

import asyncio
import codecs
import io
import os
import select
import sys
from collections.abc import AsyncIterator

from kvroute_protocols.apis.body import Json
from kvroute_protocols.errors import UserError
from kvroute_protocols.user_files import open_text
from kvroute_router.errors import RequestError
from kvroute_router.inputs.chat import ChatInput

_POLL_S = 0.1
# A model must not be able to send the terminal commands.
_CONTROLS = {code: None for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


class TextInput(ChatInput):
    """An interactive chat, in which each line is a turn."""

    async def run(self) -> None:
        """Answer each typed line as the next turn of one chat. A turn that fails is forgotten."""
        model = await self.wait_for_model()
        _show(f"Chatting with {model.name}. Ctrl-C or Ctrl-D ends it.\n> ")
        history: list[Json] = []
        async for line in _read_lines(self.limit_bytes):
            if line.strip():
                asked = [*history, {"role": "user", "content": line}]
                try:
                    reply, _ = await self.chat(model, asked, _show)
                    history = [*asked, {"role": "assistant", "content": reply}]
                except RequestError as error:
                    print(error.message, end="", file=sys.stderr, flush=True)
                _show("\n")
            _show("> ")
        _show("\n")


class StdinInput(ChatInput):
    """Sends all of standard input as one message, and prints the reply."""

    async def run(self) -> None:
        """Read all of standard input as one message, and print the reply."""
        data = bytearray()
        async for piece in _read():
            data += piece
            _check_size(len(data), self.limit_bytes)
        try:
            text = open_text(io.BufferedReader(io.BytesIO(data))).read()
        except UnicodeError:
            raise UserError("Standard input is not UTF-8 or UTF-16. Convert it, as with iconv.") from None
        if not (message := text.removesuffix("\n")).strip():
            raise UserError("Standard input is empty. Pipe the message in, or use --input text.")
        try:
            await self.chat(await self.wait_for_model(), [{"role": "user", "content": message}], _show)
        except RequestError as error:
            raise UserError(error.message) from None
        _show("\n")


def _show(text: str) -> None:
    print(text.translate(_CONTROLS) if sys.stdout.isatty() else text, end="", flush=True)


async def _read() -> AsyncIterator[bytes]:
    """Yield the bytes of standard input as they come, until it ends."""
    descriptor = 0 if sys.stdin is None else sys.stdin.fileno()
    while True:
        # The loop's own readers refuse files and make a terminal non-blocking for its other users too.
        readable, _, _ = await asyncio.to_thread(select.select, [descriptor], [], [], _POLL_S)
        if not readable:
            continue
        if not (data := os.read(descriptor, 2**20)):
            break
        yield data


async def _read_lines(limit_bytes: int) -> AsyncIterator[str]:
    """Yield the lines of standard input as they are typed, and refuse one that is too long."""
    # Erasing a character on a terminal can leave part of it behind, which is no reason to end a chat.
    decoder, unread = codecs.getincrementaldecoder("utf-8-sig")(errors="replace"), ""
    async for data in _read():
        *lines, unread = (unread + decoder.decode(data)).split("\n")
        _check_size(len(unread), limit_bytes)
        for line in lines:
            yield line.removesuffix("\r")
    if unread:
        yield unread


def _check_size(size: int, limit_bytes: int) -> None:
    if size > limit_bytes:
        raise UserError(
            f"Standard input is over the limit of {limit_bytes >> 20} MiB (--http-body-limit-mb)."
        )
