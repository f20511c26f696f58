"""Giving freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """glibc keeps what parsing a tokenizer has freed, tens of megabytes, unless it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
