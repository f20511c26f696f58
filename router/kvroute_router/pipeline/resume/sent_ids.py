"""Finds which of the token ids that an engine has streamed stand for the text that its client has."""

from kvroute_router.text.model import TextModel


def ids_sent(
    reasoning: str, answer: str, ids: list[int], text: TextModel, context: list[int]
) -> tuple[list[int], str] | None:
    """Return the leading ids whose text the client has in full, and what more it has; None if they disagree.

    Ids run ahead of text: an engine holds back half a character, and what may begin a stop string or a call.
    """
    step = text.detokenizer(context).step
    pieces = list(map(step, ids))
    decoded = "".join(pieces)
    if reasoning:
        # Markers lie before and between the two.
        start = decoded.find(reasoning)
        rest = decoded[start + len(reasoning) :]
        if start < 0 or (answer and not rest.endswith(answer) and rest.count(answer) != 1):
            return None
        end = start + len(reasoning) + (rest.rfind(answer) + len(answer) if answer else 0)
    elif decoded.startswith(answer) or decoded.endswith(answer):
        end = len(answer) if decoded.startswith(answer) else len(decoded)
    else:
        return None
    count = covered = length = 0
    for number, piece in enumerate(pieces, 1):
        if (length := length + len(piece)) > end:
            break
        if piece:
            count, covered = number, length
    return ids[:count], decoded[covered:end]
