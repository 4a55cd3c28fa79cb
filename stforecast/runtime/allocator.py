"""Tuning of glibc's malloc for the duration of a run, and the release of its free memory."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
MAX_MMAP_THRESHOLD = 2**25


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from releasing each step's tensors, which the next step would page-fault again.

    glibc cannot report its thresholds. On exit they get the values that its own dynamic adjustment
    reaches once a 32 MiB array is freed, and the retained memory is released. Thresholds that the
    user has set in the environment are left unchanged.
    """
    has_user_settings = "glibc.malloc." in os.getenv("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP")
    )
    if has_user_settings or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD)
    libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2 * MAX_MMAP_THRESHOLD)
        release_free_memory()


def release_free_memory() -> None:
    """Return the freed pages that glibc would keep for each thread to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
