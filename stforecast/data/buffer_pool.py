"""Reuse of the memory of large arrays, for a computation that is repeated with similar shapes.

The page faults of a new array take several times as long as copying a panel into it.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

MIN_BYTES, MAX_BYTES = 2**19, 2**29  # of a pooled array
SPARE_FRACTION = 0.02  # of a new buffer, so that it fits an array with a few more rows
MIN_USED_FRACTION = 0.9  # of a reused buffer
MAX_IDLE_ACTIVATIONS = 16  # after which an unused buffer is freed

active_pool: ContextVar["BufferPool | None"] = ContextVar("buffer_pool", default=None)


@dataclass
class _Buffer:
    memory: np.ndarray
    last_activation: int = 0  # in which it was allocated
    owner: weakref.ref[np.ndarray] | None = None  # the base of every view of the memory

    @property
    def is_free(self) -> bool:
        return self.owner is None or self.owner() is None


class BufferPool:
    """Anonymous buffers, each reused once no array refers to it. One thread may allocate."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._activation_count = 0

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make `allocate_file_backed` use this pool in the calling thread."""
        self._activation_count += 1
        token = active_pool.set(self)
        try:
            yield
        finally:
            active_pool.reset(token)
            oldest = self._activation_count - MAX_IDLE_ACTIVATIONS
            self._buffers = [
                x for x in self._buffers if x.last_activation > oldest or not x.is_free
            ]

    def allocate_bytes(self, byte_count: int) -> np.ndarray | None:
        """Return uninitialised uint8, or None outside MIN_BYTES to MAX_BYTES."""
        if not MIN_BYTES <= byte_count <= MAX_BYTES:
            return None
        for buffer in self._buffers:
            if buffer.is_free and MIN_USED_FRACTION <= byte_count / len(buffer.memory) <= 1:
                break
        else:
            self._release_outgrown_buffers(byte_count)
            buffer = _Buffer(np.empty(int(byte_count * (1 + SPARE_FRACTION)), np.uint8))
            self._buffers.append(buffer)
        owner = np.frombuffer(buffer.memory.data, np.uint8)
        buffer.owner, buffer.last_activation = weakref.ref(owner), self._activation_count
        return owner[:byte_count]

    def _release_outgrown_buffers(self, byte_count: int) -> None:
        """Free unused buffers just below `byte_count`, which a growing panel would accumulate."""
        self._buffers = [
            x
            for x in self._buffers
            if not (x.is_free and MIN_USED_FRACTION <= len(x.memory) / byte_count < 1)
        ]
