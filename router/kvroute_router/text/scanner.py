"""Find markers in text that arrives in pieces."""

from collections.abc import Sequence


class Scanner:
    """Passes text on until one of `markers` appears, holding back only what could be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._firsts = {marker[0] for marker in markers}
        self._held = ""
        # Once found: the marker, and the text that came after it in the same piece.
        self.found: str | None = None
        self.rest = ""

    def feed(self, piece: str) -> str:
        """Return the text before any marker, and hold back an ending that may be the start of one."""
        text = self._held + piece
        if self._firsts.isdisjoint(text):
            return text
        matches = [(at, marker) for marker in self._markers if (at := text.find(marker)) >= 0]
        if matches:
            at, self.found = min(matches)
            self._held, self.rest = "", text[at + len(self.found) :]
            return text[:at]
        keep = min(_unfinished_from(text, marker) for marker in self._markers)
        self._held = text[keep:]
        return text[:keep]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished_from(text: str, marker: str) -> int:
    """Return where the longest ending of `text` that begins `marker` starts, or else the text's length."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
