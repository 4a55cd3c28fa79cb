"""Asynchronous reads of memory-mapped rows, so that the disk works while the model does.

Without them each page fault waits for the disk, and also reads neighbours that no sample needs.
"""

import ctypes
import mmap

import numpy as np

MIN_PREFETCH_BYTES = 2**28  # a smaller table stays in the page cache


def can_prefetch(table: np.ndarray) -> bool:
    return table.nbytes >= MIN_PREFETCH_BYTES and hasattr(mmap, "MADV_WILLNEED")


def prefetch_rows(tables: list[np.ndarray], rows: np.ndarray) -> None:
    """Request `rows` of each table from the disk, in that order. Rows outside it are ignored."""
    rows = rows[(rows >= 0) & (rows < len(tables[0]))]
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    layouts = [(table.ctypes.data, table.strides[0]) for table in tables]
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for row, count in zip(
        rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True
    ):
        for address, row_bytes in layouts:
            padding = (start := address + row * row_bytes) % mmap.PAGESIZE
            madvise(start - padding, count * row_bytes + padding, mmap.MADV_WILLNEED)
