"""Formats numbers and names for use in a sentence."""

_MAX_NAME_CHARS = 60


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, in the plural unless it is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def be(count: int, *, past: bool = False) -> str:
    """Write the form of "to be" that goes with a count."""
    one, many = ("was", "were") if past else ("is", "are")
    return one if count == 1 else many


def duration(ms: float) -> str:
    """Write a time in milliseconds, seconds or minutes, whichever suits it."""
    if ms < 1000:
        return f"{ms:.0f} ms"
    return f"{ms / 1000:.1f} s" if ms < 120_000 else f"{ms / 60_000:.0f} min"


def quoted(name: str) -> str:
    """Put a name in quotes, and keep only the end of a long one."""
    return f'"{name}"' if len(name) <= _MAX_NAME_CHARS else f'"…{name[-_MAX_NAME_CHARS:]}"'
