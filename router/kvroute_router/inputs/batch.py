"""The batch input: it reads a file of prompts, and writes a file of results beside it."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import TextIO

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvroute_protocols.blocks import TOKEN_BYTES
from kvroute_protocols.errors import UserError
from kvroute_protocols.user_files import open_text
from kvroute_router.errors import RequestError
from kvroute_router.fleet.catalog import Catalog, ServedModel
from kvroute_router.inputs.chat import ChatInput
from kvroute_router.pipeline.entry import Pipeline
from kvroute_router.settings.inputs import BATCH_PREFIX
from kvroute_router.settings.router import RouterSettings

OUTPUT_NAME = "output.jsonl"
# A busy fleet is no reason to fail a line, since nobody is waiting on it.
MAX_BUSY_WAIT_S = 600.0
_BUSY_CODES = ("busy", "queue_full", "queue_timeout", "worker_busy")
_BUSY_RETRY_S = 0.25
_FAILURES_NAMED = 10

logger = logging.getLogger(__name__)


class _Entry(msgspec.Struct):
    """One line of a batch file."""

    text: str


class Record(msgspec.Struct, kw_only=True):
    """One line of the results."""

    line: int
    text: str | None = None
    response: str | None = None
    # Without the chat template's tokens; 0 when the router has no tokenizer.
    tokens_in: int = 0
    tokens_out: int = 0
    elapsed_ms: int = 0
    finish_reason: str | msgspec.UnsetType = msgspec.UNSET
    error: str | msgspec.UnsetType = msgspec.UNSET


class BatchInput(ChatInput):
    """Sends each line of a file as a chat, several at a time."""

    def __init__(
        self, settings: RouterSettings, pipeline: Pipeline, catalog: Catalog, executor: Executor | None
    ) -> None:
        super().__init__(settings, pipeline, catalog)
        self._executor = executor
        path = settings.inputs.input.removeprefix(BATCH_PREFIX)
        self._path = Path(path).expanduser()
        self._output = self._path.parent / OUTPUT_NAME
        if not self._path.is_file():
            raise UserError(f'There is no batch file {path!r}. It needs one {{"text": "..."}} on each line.')
        if self._output.exists() and self._output.samefile(self._path):
            raise UserError(f"The results go to {self._output}, which is the batch itself. Rename the batch.")
        try:
            self._num_lines = sum(1 for _ in self._read_lines())
        except OSError as error:
            raise UserError(f"Cannot read the batch file {path!r}: {error.strerror}.") from None
        except UnicodeError as error:
            raise UserError(f"Cannot read the batch file {path!r}: {error}. Save it as UTF-8.") from None
        if not self._num_lines:
            raise UserError(f'The batch file {path!r} is empty. It needs one {{"text": "..."}} on each line.')
        self._failed_lines: list[int] = []
        self._tokens_in = self._tokens_out = 0

    async def run(self) -> None:
        """Run every line and log the totals. Raise at the end if any line failed."""
        model, now = await self.wait_for_model(), asyncio.get_running_loop().time
        started_at_s = now()
        try:
            with self._output.open("w", encoding="utf-8", buffering=1) as output:
                await self._run_lines(model, output)
        except* OSError as errors:
            raise UserError(f"Cannot write {self._output}: {errors.exceptions[0]}.") from None
        elapsed_s = max(now() - started_at_s, 1e-3)
        logger.info(
            "Ran %d lines in %.1f s: %d tokens in (%.0f/s), %d out (%.0f/s). The results are in %s.",
            *(self._num_lines, elapsed_s),
            *(self._tokens_in, self._tokens_in / elapsed_s, self._tokens_out, self._tokens_out / elapsed_s),
            self._output,
        )
        if failed := sorted(self._failed_lines):
            named = ", ".join(map(str, failed[:_FAILURES_NAMED])) + ", ..." * (len(failed) > _FAILURES_NAMED)
            raise UserError(
                f"{len(failed)} of {self._num_lines} lines failed (line {named}). "
                f"{self._output} has their errors, and the other lines' replies."
            )

    async def _run_lines(self, model: ServedModel, output: TextIO) -> None:
        """Run the lines several at a time, and write each one's record as it ends."""
        lines, console = self._read_lines(), Console(stderr=True)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        progress = Progress(*columns, console=console, disable=not console.is_terminal)
        bar = progress.add_task("Batch", total=self._num_lines)

        async def run_next_lines() -> None:
            """Take one line after another from those that are left, and write each one's record."""
            for number, line in lines:
                record = await self._run_line(model, number, line)
                output.write(msgspec.json.encode(record).decode() + "\n")
                self._tokens_in += record.tokens_in
                self._tokens_out += record.tokens_out
                if record.error:
                    self._failed_lines.append(number)
                    if len(self._failed_lines) <= _FAILURES_NAMED:
                        logger.warning("Line %d: %s", number, record.error)
                progress.advance(bar)
                await asyncio.sleep(0)

        with progress:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(min(self.settings.inputs.batch_concurrency, self._num_lines)):
                    tasks.create_task(run_next_lines())

    async def _run_line(self, model: ServedModel, number: int, line: str) -> Record:
        """Return one line's reply or its error. A busy fleet is asked again, for a limited time."""
        now = asyncio.get_running_loop().time
        record, started_at_s = Record(line=number), now()
        try:
            record.text = text = self._parse(line)
            while record.response is None:
                try:
                    record.response, finish = await self.chat(model, [{"role": "user", "content": text}])
                except RequestError as error:
                    if error.code not in _BUSY_CODES or now() - started_at_s > MAX_BUSY_WAIT_S:
                        raise
                    await asyncio.sleep(_BUSY_RETRY_S)
            record.finish_reason = finish or msgspec.UNSET
            record.tokens_in = await self._count_tokens(model, text)
            record.tokens_out = await self._count_tokens(model, record.response)
        except RequestError as error:
            record.error = error.message
        record.elapsed_ms = round(1000 * (now() - started_at_s))
        return record

    def _parse(self, line: str) -> str:
        """Return the prompt on one line of the file, or raise an error that says what is wrong."""
        if len(line) > self.limit_bytes:
            raise RequestError(413, f"It is over {self.limit_bytes >> 20} MiB (--http-body-limit-mb).")
        try:
            # Files joined with `cat` have a byte order mark where each began.
            return msgspec.json.decode(line.strip().lstrip("\ufeff"), type=_Entry).text
        except UnicodeError:
            raise RequestError(400, "It is not UTF-8. Save the file in that encoding.") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise RequestError(400, f'It must be like {{"text": "..."}}. {error}.') from None

    async def _count_tokens(self, model: ServedModel, text: str) -> int:
        if model.text is None:
            return 0
        ids = await model.text.encode_text(text, self._executor, add_special_tokens=False)
        return len(ids) // TOKEN_BYTES

    def _read_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the numbered lines that are not blank. One that is too long is cut just past the limit."""
        with open_text(self._path.open("rb"), "surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(self.limit_bytes + 1), ""), 1):
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = file.readline(self.limit_bytes)
                if line.strip().lstrip("\ufeff"):
                    yield number, line
