"""Telling glibc what to do with freed tensors' memory: keep it for speed, or return it at once."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for these options


def keep_freed_tensors() -> None:
    """Have glibc keep up to 2 GB of freed memory, which the next pass will ask for again.

    It otherwise shrinks its heap after each pass, and page faults can take a third of an update.
    """
    _set_thresholds(mapped_bytes=32 * 2**20, kept_bytes=2**31 - 1)  # the most that glibc takes


def return_freed_tensors() -> None:
    """Have glibc give each large tensor's memory back to the system as soon as it is freed.

    It otherwise keeps tensors of up to 32 MB in its heap, whose holes can add up to more than they
    do. The price is that every new tensor takes fresh pages, which slows an update.
    """
    _set_thresholds(mapped_bytes=2**20, kept_bytes=2 * 2**20)


def _set_thresholds(mapped_bytes: int, kept_bytes: int) -> None:
    """Set the size from which a block lies outside the heap, and the heap's most free memory."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, mapped_bytes)
        libc.mallopt(_M_TRIM_THRESHOLD, kept_bytes)
