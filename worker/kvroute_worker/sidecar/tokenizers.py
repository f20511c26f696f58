"""Finds an engine's tokenizer, which it does not hand out. Without one, only precision is lost."""

import asyncio
import logging
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from kvroute_protocols.cards import TextFiles
from kvroute_protocols.errors import UserError
from kvroute_worker.models.daemon_thread import in_daemon_thread
from kvroute_worker.models.model import load_model

# A hub that was out of reach at the start may not be later.
RETRY_S = 300.0
# Engines that come and go may each name another checkpoint. One that is forgotten is only loaded again.
MAX_KEPT_LOADS = 16

logger = logging.getLogger(__name__)


class ModelFiles(msgspec.Struct, frozen=True):
    """What a sidecar reads from a model's folder."""

    text: TextFiles
    digest: str
    generation_config: dict[str, Any]


class Tokenizers:
    """Loads each model's files once, for all the engines of a process."""

    def __init__(self, override: str | None, template_path: str | None) -> None:
        self._override = override
        self._template = _read_template(template_path) if template_path else None
        self._loads: dict[tuple[str, ...], tuple[asyncio.Task[ModelFiles | None], float]] = {}

    def find(self, loaded_from: str | None, served_name: str) -> "asyncio.Task[ModelFiles | None]":
        """Return the task that loads the model's files, whose result is None if they cannot be had."""
        # A served name may be anything, so only one in the form of a hub id is tried.
        guesses = [loaded_from, served_name if served_name.count("/") == 1 else None]
        names = (self._override,) if self._override else tuple(dict.fromkeys(filter(None, guesses)))
        now = asyncio.get_running_loop().time()
        task, retry_at_s = self._loads.get(names, (None, now))
        if task is None or (task.done() and task.result() is None and now >= retry_at_s):
            task = asyncio.create_task(in_daemon_thread(lambda: self._load(names, served_name)))
            self._loads[names] = task, now + RETRY_S
            for old in [key for key, (load, _) in self._loads.items() if load.done()][:-MAX_KEPT_LOADS]:
                del self._loads[old]
        return task

    def close(self) -> None:
        for task, _ in self._loads.values():
            task.cancel()

    def _load(self, names: tuple[str, ...], served_name: str) -> ModelFiles | None:
        """Return the files of the first of these models that loads, or None with a warning."""
        problems = []
        for name in names:
            try:
                # The engine states the context length, so any will do here.
                model = load_model(name, weights=False, context_length=1)
            # These are someone else's files, in whatever state.
            except Exception as error:
                problems.append(str(error))
            else:
                templates = {"default": self._template} if self._template else model.files.chat_templates
                files = replace(model.files, chat_templates=templates)
                return ModelFiles(files, files.digest(), model.generation_config)
        logger.warning(
            "No tokenizer for %r, so its prompts are matched by their text. %s",
            served_name,
            " ".join(problems) or "The engine does not say where its model came from.",
        )
        return None


def _read_template(path: str) -> str:
    """Return the text of --chat-template, or raise an error if it is unreadable or empty."""
    try:
        template = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read --chat-template {path} ({error}). Give the Jinja file that the engines were given."
        ) from None
    if not template.strip():
        raise UserError(f"--chat-template {path} is empty. Give the Jinja file that the engines were given.")
    return template
