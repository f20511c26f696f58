"""Formats numbers and names for use in a sentence."""

_MAX_NAME_CHARS = 60


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(ms: float) -> str:
    if ms < 1000:
        return f"{ms:.0f} ms"
    return f"{ms / 1000:.1f} s" if ms < 120_000 else f"{ms / 60_000:.0f} min"


def quoted(name: str) -> str:
    return f'"{name}"' if len(name) <= _MAX_NAME_CHARS else f'"…{name[-_MAX_NAME_CHARS:]}"'
