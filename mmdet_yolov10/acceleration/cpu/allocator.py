"""Allocator settings. By default, glibc unmaps each large tensor, and page-faults it in again."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_UNLIMITED = -1
_BLOCK_BYTES, _MAX_BLOCKS = 2**30, 16
_STRICT_OVERCOMMIT = "2"


@cache  # a later call must not lower the limit again
def keep_freed_memory(limit: int = 2**31 - 1) -> None:
    """Makes glibc keep up to `limit` bytes of freed heap for reuse; a no-op with another libc."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, limit)


@cache
def use_huge_pages() -> None:
    """Grows the heap by address space that is marked for transparent huge pages.

    The addresses take no memory until they are used. NumPy marks each large array with `madvise`,
    and the mark outlives the array.
    """
    keep_freed_memory(_UNLIMITED)
    with suppress(OSError, MemoryError):
        # Under strict accounting, each forked worker would be charged for all the addresses.
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() != _STRICT_OVERCOMMIT:
            reserved_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
            _ = [
                np.empty(_BLOCK_BYTES, np.uint8)
                for _ in range(min(reserved_bytes // _BLOCK_BYTES, _MAX_BLOCKS))
            ]
