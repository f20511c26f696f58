"""Tokenizers and chat templates, fetched from a worker that has them, once for each digest."""

import asyncio
import logging
from concurrent.futures import Executor

from kvroute_protocols.cards import TextFiles
from kvroute_protocols.messages import FilesRequest
from kvroute_router.fleet.member import Member
from kvroute_router.text.model import TextModel
from kvroute_router.text.segments import CACHE_BYTES

logger = logging.getLogger(__name__)

FILES_RETRY_S = 2.0


class Tokenizer:
    """The tokenizer and templates with one digest, from the request for them until they are loaded."""

    def __init__(self) -> None:
        self.text: TextModel | None = None
        self.error: str | None = None
        self.loading = False
        self.ask_at_s = float("-inf")
        self.times_asked = 0

    @property
    def wanted(self) -> bool:
        return self.text is None and self.error is None and not self.loading


class Tokenizers:
    """Asks the workers that have a tokenizer's files, in turn, until one of them sends the files."""

    def __init__(
        self,
        router_id: int,
        members: dict[int, Member],
        executor: Executor | None,
        cache_bytes: int = CACHE_BYTES,
    ) -> None:
        self._cache_bytes = cache_bytes
        self._router_id = router_id
        self._members = members
        self._executor = executor
        self._tokenizers: dict[str, Tokenizer] = {}

    def get(self, digest: str) -> Tokenizer:
        return self._tokenizers.setdefault(digest, Tokenizer())

    def keep_only(self, in_use: set[Tokenizer]) -> None:
        self._tokenizers = {digest: each for digest, each in self._tokenizers.items() if each in in_use}

    def on_tick(self, now: float) -> None:
        for digest, tokenizer in self._tokenizers.items():
            if tokenizer.wanted and now >= tokenizer.ask_at_s:
                self._ask_for_files(digest, tokenizer, now)

    def on_files(self, files: TextFiles) -> None:
        """Load a wanted tokenizer from the files that a worker has sent, off the event loop."""
        tokenizer = self._tokenizers.get(files.digest())
        if tokenizer is None or not tokenizer.wanted:
            return

        def finish(loaded: asyncio.Future[TextModel]) -> None:
            """Keep the loaded tokenizer, or the reason why it could not be loaded."""
            tokenizer.loading = False
            if loaded.cancelled():
                return
            if error := loaded.exception():
                tokenizer.error = repr(error)
                logger.warning("A worker's tokenizer cannot be loaded: %s", tokenizer.error)
            else:
                tokenizer.text = loaded.result()

        tokenizer.loading = True
        run = asyncio.get_running_loop().run_in_executor
        run(self._executor, TextModel, files, self._cache_bytes).add_done_callback(finish)

    def _ask_for_files(self, digest: str, tokenizer: Tokenizer, now: float) -> None:
        holders = [each for each in self._members.values() if each.card.model.files_digest == digest]
        if holders:
            holders[tokenizer.times_asked % len(holders)].send(FilesRequest(router=self._router_id))
            tokenizer.times_asked += 1
        tokenizer.ask_at_s = now + FILES_RETRY_S
