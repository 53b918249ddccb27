"""Keeps the resident memory of a long-running process close to what it really holds."""

import ctypes

_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 1 << 20


def return_large_blocks() -> None:
    """Has glibc give every large block back to the system when it is freed.

    By default it learns to keep blocks of up to 32 MiB, in a heap for each thread. Long prompts,
    and on CPU each step's temporaries, then leave a copy of their size with every thread they meet.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
