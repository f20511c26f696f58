"""Split the reasoning that opens a reply from its answer, as the text arrives."""

from kvroute_router.text.scanner import Scanner

THINK_TAGS = ("<think>", "</think>")
# How much of a prompt's end shows whether it has opened the reasoning.
PROMPT_END_CHARS = 64
# By the names that engines give their reasoning parsers.
REASONING_TAGS: dict[str, tuple[str, str] | None] = {
    "basic": THINK_TAGS,
    "deepseek_r1": THINK_TAGS,
    "qwen3": THINK_TAGS,
    "mistral": ("[THINK]", "[/THINK]"),
    "none": None,
}


class ReasoningSplitter:
    """Divides one reply into its reasoning and its answer, and takes out the tags."""

    def __init__(self, tags: tuple[str, str], prompt: str) -> None:
        self._opening = tags[0]
        self._closing = Scanner(tags[1:])
        self._start = ""
        # Some templates write the opening tag for the model.
        self._thinking = prompt[-PROMPT_END_CHARS:].rstrip().endswith(self._opening)
        # From here on `feed` would pass all text through as the answer.
        self.finished = False

    def feed(self, text: str) -> tuple[str, str]:
        """Return what this piece adds to the reasoning and to the answer."""
        if not self._thinking:
            self._start += text
            start = self._start.lstrip()
            if not start.startswith(self._opening):
                self.finished = not self._opening.startswith(start)
                return ("", self.flush()[1]) if self.finished else ("", "")
            self._thinking, self._start, text = True, "", start[len(self._opening) :]
        reasoning = ""
        if self._closing.found is None:
            reasoning, text = self._closing.feed(text), self._closing.rest
        # The blank line after the closing tag is markup too.
        answer = text.lstrip("\n")
        self.finished = bool(answer)
        return reasoning, answer

    def flush(self) -> tuple[str, str]:
        start, self._start = self._start, ""
        return self._closing.flush(), start
