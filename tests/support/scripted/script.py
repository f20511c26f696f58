"""What both scripted servers share: the script that stands for a model, and the loop that starts servers.

This runs in an engine's own environment, so it imports nothing of the repository.
"""

import json
import os
import signal
import sys
import traceback
from pathlib import Path

from tokenizers import Tokenizer


class Script:
    """Writes the reply that `scripts.json` in a model's folder has for the question in a prompt."""

    def __init__(self, folder):
        self._tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self._scripts = json.loads(Path(folder, "scripts.json").read_text())

    def continuation(self, prompt_ids):
        """Returns the tokens that follow a prompt, of which the last ends the reply.

        Like a model, it goes on from whatever part of the reply the prompt ends with, with or without the
        reasoning and markers that come before the text. After anything else it starts from the beginning.
        """
        prompt = self._tokenizer.decode(list(prompt_ids), skip_special_tokens=False)
        question = next((each for each in self._scripts if each in prompt), None)
        if question is None:
            return self._encode(next(iter(self._scripts.values()))["reply"])[-1:]
        reply, text_start = self._scripts[question]["reply"], self._scripts[question]["text_start"]
        reply_ids, prompt_ids = self._encode(reply), list(prompt_ids)
        # By tokens first, since a prompt may end within a character.
        said_ids = _overlap(prompt_ids, reply_ids[:-1])
        said = len(self._tokenizer.decode(reply_ids[:said_ids], skip_special_tokens=False))
        overlaps = {start: _overlap(prompt, reply[start:]) for start in (0, text_start)}
        start = max(overlaps, key=overlaps.get)
        if said >= overlaps[start]:
            return reply_ids[said_ids:]
        return self._encode(reply[start + overlaps[start] :])

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def _overlap(first, second):
    """Returns the length of the longest end of `first` that `second` starts with."""
    return next(size for size in range(len(second), -1, -1) if not size or first[-size:] == second[:size])


def serve_in_turn(serve):
    """Calls `serve` in a fork for each JSON list of flags on stdin, after ending the fork before it.

    So the engine's modules are imported once, and every server still starts from a clean state.
    """
    child = None
    for line in sys.stdin:
        if child:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        print(flush=True)
        if not (child := os.fork()):
            try:
                os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
                serve(json.loads(line))
            except BaseException:
                traceback.print_exc()
            finally:
                print("The scripted server has ended.", flush=True)
                os._exit(1)
    if child:
        os.kill(child, signal.SIGKILL)
