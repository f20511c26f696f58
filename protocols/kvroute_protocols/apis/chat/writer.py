"""Chat completions as kvroute writes them."""

from kvroute_protocols.apis.body import Json
from kvroute_protocols.apis.choices import LOWEST_LOGPROB, ChoicesWriter
from kvroute_protocols.apis.delta import Delta, ScoredToken
from kvroute_protocols.apis.events import Transcript
from kvroute_protocols.apis.writer import new_call_id


class ChatWriter(ChoicesWriter):
    """Writes a chat completion."""

    id_prefix, chunk_object, reply_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"
    # Clients know reasoning by one name or the other.
    _reasoning_fields = ["reasoning", "reasoning_content"]

    def resume(self, sent: Transcript) -> None:
        super().resume(sent)
        self._reasoning_fields = [name for name in self._reasoning_fields if (0, name) in sent.texts]

    def _opening(self, index: int) -> bytes:
        return self._event([self._choice(Delta(index), delta={"role": "assistant", "content": ""})])

    def _streamed(self, delta: Delta) -> Json:
        fields = self._fields(delta)
        for call, call_delta in zip(fields.get("tool_calls", ()), delta.calls, strict=True):
            call["index"] = call_delta.index
        return self._choice(delta, delta=fields)

    def _whole(self, delta: Delta) -> Json:
        message = {"role": "assistant", "content": None if delta.calls else "", **self._fields(delta)}
        return self._choice(delta, message=message)

    def _choice(self, of: Delta, **body: Json) -> Json:
        logprobs = {"content": list(map(self._logprobs, of.scored))} if of.scored else None
        return {"index": of.index, **body, "logprobs": logprobs, "finish_reason": of.finish}

    def _fields(self, delta: Delta) -> Json:
        """Return a delta's text, reasoning and tool calls as the fields of a chat message."""
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.reasoning:
            fields.update(dict.fromkeys(self._reasoning_fields, delta.reasoning))
        if delta.calls:
            fields["tool_calls"] = [
                {"function": {"arguments": call.arguments}}
                if call.name is None
                else {
                    "id": new_call_id(),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in delta.calls
            ]
        return fields

    def _logprobs(self, scored: ScoredToken) -> Json:
        assert scored.scores is not None
        top = [self._logprob(*alternative) for alternative in scored.scores.top]
        return {**self._logprob(scored.token, scored.scores.logprob), "top_logprobs": top}

    def _logprob(self, token: int, logprob: float) -> Json:
        piece = self._pieces[token]
        return {
            "token": self._token_text(token),
            "logprob": max(LOWEST_LOGPROB, logprob),
            "bytes": list(piece.encode() if isinstance(piece, str) else piece),
        }
