"""Traces with a JSON object on each line: Mooncake's, AIPerf's, Bailian's, and our recordings."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec

from kvroute_harness.lines import bad_line, decode_line
from kvroute_harness.traces.entry import MAX_MS, NO_TIMESTAMP, Entry, Numbered
from kvroute_router.observe.recorder import FORMAT_VERSION

E = TypeVar("E", bound=Entry)

_RECORDED_LINE_START = '{"kvroute_trace":'
# Times look like seconds if, as milliseconds, they would put requests closer together than this on average.
_CLOSEST_GAP_MS = 10.0
_MIN_LINES_TO_JUDGE = 20
_UNIX_SECONDS = (1.5e9, 4e9)


def decode_entries(path: str, lines: Iterable[tuple[int, str]], kind: type[E]) -> Iterator[tuple[int, E]]:
    """Yield each line's number and its entry."""
    decoder = msgspec.json.Decoder(kind, strict=False)
    for count, (number, text) in enumerate(lines):
        if count and _is_truncated_recording(text):
            return
        entry = decode_line(decoder, path, number, text)
        if entry.kvroute_trace not in (None, FORMAT_VERSION):
            problem = f"`kvroute_trace` is {entry.kvroute_trace}, but this kvroute reads {FORMAT_VERSION}."
            raise bad_line(path, number, f"{problem} Upgrade it.")
        yield number, entry


def read_json_lines(path: str, lines: Iterable[tuple[int, str]], warnings: list[str]) -> list[Numbered]:
    """Return a trace's entries, with times in milliseconds. What was assumed is added to `warnings`."""
    numbered = list(decode_entries(path, lines, Entry))
    entries = [entry for _, entry in numbered]
    times = [entry.timestamp for entry in entries if entry.timestamp != NO_TIMESTAMP]
    for number, entry in numbered:
        if times and entry.timestamp == NO_TIMESTAMP and entry.session_id is None:
            raise bad_line(
                path, number, "it has neither a `timestamp` nor a `session_id`. Correct or remove it."
            )
        if not entry.is_recorded:
            entry.outcome = entry.ended_ms = None
        elif (ms := entry.ended_ms) is not None and not (isinstance(ms, int | float) and 0 <= ms <= MAX_MS):
            raise bad_line(path, number, "the field `ended_ms` must be a number of milliseconds.")
    if len({str(entry.key_id) for entry in entries if entry.is_recorded}) > 1:
        warnings.append(
            "It joins recordings that were made under different keys, so they share no prefixes and may "
            "replay on top of each other. Give the routers one --record-key."
        )
    if len(times) == len(entries) and all(_is_bailian(entry) for entry in entries):
        _convert_bailian(entries, times)
    elif not any(entry.is_recorded for entry in entries) and _look_like_seconds(times):
        warnings.append(
            f"Its timestamps were read as milliseconds, which puts {len(times):,} requests into "
            f"{(max(times) - min(times)) / 1000:.3g} s. If they count seconds, multiply them by 1,000."
        )
    return numbered


def _is_truncated_recording(text: str) -> bool:
    """Return whether this is the half line that a crash, or reading during a write, leaves last."""
    size = len(_RECORDED_LINE_START)
    return not text.rstrip(" \t").endswith(("\n", "}")) and _RECORDED_LINE_START.startswith(text[:size])


def _is_bailian(entry: Entry) -> bool:
    return entry.chat_id is not None and entry.parent_chat_id is not None


def _convert_bailian(entries: list[Entry], times: list[float]) -> None:
    """Convert Bailian's seconds to milliseconds, and its links to parent chats to sessions."""
    is_converted = all(map(float.is_integer, times)) and _mean_gap(times) >= _CLOSEST_GAP_MS
    sessions: dict[str, str] = {}
    for entry in sorted(entries, key=lambda entry: entry.timestamp):
        entry.timestamp *= 1 if is_converted else 1000
        # A second reply to the same parent is a branch, and so a session of its own.
        chat = str(entry.chat_id)
        entry.session_id = sessions[chat] = sessions.pop(str(entry.parent_chat_id), chat)


def _look_like_seconds(times: list[float]) -> bool:
    if times and _UNIX_SECONDS[0] < min(times) < max(times) < _UNIX_SECONDS[1]:
        return True
    return len(times) >= _MIN_LINES_TO_JUDGE and 0 < _mean_gap(times) < _CLOSEST_GAP_MS


def _mean_gap(times: list[float]) -> float:
    return (max(times, default=0) - min(times, default=0)) / max(1, len(times) - 1)
