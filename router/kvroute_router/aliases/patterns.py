"""Patterns of model names, in which * stands for any text and every other character for itself."""

import fnmatch
import glob


def matches(name: str, pattern: str) -> bool:
    """Return whether a model's name fits a pattern."""
    # Claude Code has names such as claude-opus[1m], so brackets must not be special.
    return fnmatch.fnmatchcase(name, "*".join(map(glob.escape, pattern.split("*"))))


def is_allowed(name: str, patterns: tuple[str, ...] | None) -> bool:
    """Return whether a key with these `models` may reach the served model of this name."""
    return patterns is None or any(matches(name, pattern) for pattern in patterns)
