"""Turning a file that a user hands us into text."""

import io
import json
from typing import Any


def open_text(file: "io.BufferedReader[Any]", errors: str = "strict") -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, without its byte order mark, and with every line ending in a line feed."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)
