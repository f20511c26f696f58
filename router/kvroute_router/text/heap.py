"""Giving freed memory back to the system."""

import ctypes

_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "malloc_trim")
# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Ordinary requests stay below this, and reuse their memory.
_LARGE_BLOCK_BYTES = 4 * 2**20


def trim_heap() -> None:
    """Return to the system the memory that glibc keeps after a tokenizer's file or a large request."""
    if _is_glibc:
        _libc.malloc_trim(0)


def limit_thread_heaps() -> None:
    """Stop glibc from keeping up to 64 MiB for each thread, which `trim_heap` does not reach."""
    if _is_glibc:
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)
