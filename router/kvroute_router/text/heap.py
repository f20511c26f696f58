"""Giving freed memory back to the system."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc keeps what a tokenizer's file or a large request has freed, unless it is asked."""
    if _malloc_trim is not None:
        _malloc_trim(0)
