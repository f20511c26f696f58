"""Completions as kvroute writes them."""

from kvroute_protocols.apis.body import Body, Json
from kvroute_protocols.apis.choices import LOWEST_LOGPROB, ChoicesWriter
from kvroute_protocols.apis.delta import Delta
from kvroute_protocols.apis.writer import Pieces


class CompletionWriter(ChoicesWriter):
    """Writes a completion."""

    id_prefix, chunk_object, reply_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: Body, reply_id: str, model: str, pieces: Pieces) -> None:
        super().__init__(request, reply_id, model, pieces)
        # By choice: the characters that its scored tokens have covered.
        self._offsets: dict[int, int] = {}

    def _streamed(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if delta.scored else None
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _whole(self, delta: Delta) -> Json:
        return self._streamed(delta)

    def _logprobs(self, delta: Delta) -> Json:
        """Return a delta's scores in the completions format, and advance its choice's text offset."""
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        offset = self._offsets.get(delta.index, 0)
        for scored in delta.scored:
            token, scores, piece = scored.token, scored.scores, self._pieces[scored.token]
            top = scores and {
                self._token_text(candidate): max(LOWEST_LOGPROB, logprob)
                for candidate, logprob in (*scores.top, (token, scores.logprob))
            }
            result["tokens"].append(self._token_text(token))
            result["token_logprobs"].append(scores and max(LOWEST_LOGPROB, scores.logprob))
            result["top_logprobs"].append(top)
            result["text_offset"].append(offset)
            # A character that is split over tokens counts where it starts.
            offset += len(piece) if isinstance(piece, str) else sum(byte & 0xC0 != 0x80 for byte in piece)
        self._offsets[delta.index] = offset
        return result
