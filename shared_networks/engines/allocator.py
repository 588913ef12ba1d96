"""Tuning of the C library's allocator."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 1 << 30


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, which it would otherwise map and fault in afresh for every tensor.

    This lasts for the process, and trades memory for time. It does nothing with another C library.
    """
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, KEPT_BYTES)


def release_freed_memory() -> None:
    """Hand back to the system what glibc still holds of freed blocks."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
