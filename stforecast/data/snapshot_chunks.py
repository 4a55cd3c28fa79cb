"""A panel's readings as time chunks, and their assembly into one array for each machine.

A chunk holds only what was observed in its own steps: NaN for a gap, and no column for a location
without a reading. So it is independent of the panel's other steps and locations.
"""

import itertools
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stforecast.data.panel import Panel, fill_gaps
from stforecast.storage.chunks import map_concurrently
from stforecast.storage.local import open_cache_file

# A chunk has PREFERRED_CHUNK_STEPS, unless its size would then be outside these limits.
PREFERRED_CHUNK_STEPS = 256
CHUNK_BYTES_RANGE = 2**22, 2**25

Arrays = dict[str, np.ndarray]


def split_into_chunks(panel: Panel) -> list[range]:
    """Return the steps of each chunk. The boundaries are at fixed times, whatever the first step.

    The length is a power of two, so that it rarely changes with the number of locations.
    """
    step_bytes = panel.values[0].nbytes
    chunk_bytes = int(np.clip(PREFERRED_CHUNK_STEPS * step_bytes, *CHUNK_BYTES_RANGE))
    length = 1 << max(0, (chunk_bytes // step_bytes).bit_length() - 1)
    epoch_step = panel.timeline.steps_since_epoch
    boundaries = 0, *range(length - epoch_step % length, len(panel), length), len(panel)
    return list(itertools.starmap(range, itertools.pairwise(boundaries)))


def encode_arrays(arrays: Mapping[str, Any]) -> memoryview:
    """Return an Arrow file with one row, and a list column for each one-dimensional array."""
    table = pa.table(
        {
            name: pa.LargeListArray.from_arrays([0, len(array)], pa.array(array))
            for name, array in arrays.items()
        }
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue())


def decode_arrays(source: bytes | pa.NativeFile) -> Arrays:
    """Return the concatenated lists of each list column. Numeric arrays are read-only views."""
    rows = pa.ipc.open_file(source).get_batch(0)
    return {
        name: column.values.to_numpy(zero_copy_only=False)
        for name, column in zip(rows.schema.names, rows.columns, strict=True)
        if hasattr(column, "values")
    }


def encode_chunk(panel: Panel, steps: range) -> memoryview:
    observed = panel.observed[steps.start : steps.stop]
    readings = panel.values[steps.start : steps.stop].copy()
    np.copyto(readings, np.nan, where=~observed)
    has_reading = observed.any(axis=0).any(axis=1)
    if not has_reading.all():
        readings = readings.compress(has_reading, axis=1)
    locations = pa.array(list(itertools.compress(panel.locations, has_reading)), pa.string())
    return encode_arrays({"locations": locations, "readings": readings.ravel()})


def get_filled_values(panel: Panel, step: int) -> np.ndarray:
    """Return the forward-filled values of `step`. A chunk that starts there does not have them."""
    return panel.values[step][~panel.observed[step]]


def decode_chunk(
    content: bytes,
    shape: tuple[int, int, int],
    index_by_id: Mapping[str, int],
    filled_values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `Panel.values` and `Panel.observed`.

    Args:
        content: From `encode_chunk`.
        shape: The chunk's step count, and the panel's N and C.
        index_by_id: The index of each of the panel's locations.
        filled_values: From `get_filled_values`, for the chunk's first step.
    """
    arrays = decode_arrays(content)
    indices = [index_by_id[id_] for id_ in arrays["locations"]]
    readings = arrays["readings"].reshape(shape[0], len(indices), shape[2])
    if len(indices) == shape[1]:
        values = readings.copy()
    else:  # `take` is several times as fast as an indexed assignment
        columns = np.full(shape[1], len(indices))
        columns[indices] = np.arange(len(indices))
        padding = np.full((shape[0], 1, shape[2]), np.nan, np.float32)
        values = np.concatenate([readings, padding], axis=1).take(columns, axis=1)
    observed = values == values
    values[0][~observed[0]] = filled_values
    fill_gaps(values, observed)
    return values, observed


def map_readings(
    cache_key: str,
    shape: tuple[int, int, int],
    chunks: Sequence[range],
    steps: range,
    load_chunk: Callable[[int], tuple[np.ndarray, np.ndarray]],
) -> tuple[np.ndarray, np.ndarray]:
    """Memory-map `values` and `observed`, and load the chunks of `steps` that the cache lacks.

    All processes on a machine share one sparse file. It has the values of all steps, then their
    mask, and then one byte for each chunk, which is set once its rows are on the disk.

    Args:
        cache_key: Identifies the content of all steps.
        shape: T, N and C.
        chunks: The steps of each chunk.
        steps: Only these rows of the result are valid.
        load_chunk: Returns the values and the mask of the chunk with an index.
    """
    if not steps:  # a cache entry of the whole `shape` could evict others
        return np.broadcast_to(np.float32("nan"), shape), np.broadcast_to(False, shape)
    row_size, write_lock = math.prod(shape[1:]), threading.Lock()
    mask_offset, flags_offset = 4 * math.prod(shape), 5 * math.prod(shape)
    with open_cache_file(cache_key, flags_offset + len(chunks)) as file:

        def write_at(offset: int, array: np.ndarray) -> None:
            with write_lock:
                file.seek(offset)
                file.write(array.data)

        def assemble_chunk(index: int) -> None:
            values, observed = load_chunk(index)
            write_at(4 * row_size * chunks[index].start, values)
            write_at(mask_offset + row_size * chunks[index].start, observed)

        file.seek(flags_offset)
        is_loaded = np.frombuffer(file.read(), bool)
        is_needed = np.array([c.start < steps.stop and steps.start < c.stop for c in chunks])
        if indices := np.flatnonzero(is_needed & ~is_loaded).tolist():
            map_concurrently(assemble_chunk, indices)
            file.flush()
            os.fsync(file.fileno())
            write_at(flags_offset, is_loaded | is_needed)
        values = np.asarray(np.memmap(file, np.float32, "r", 0, shape))
        observed = np.asarray(np.memmap(file, bool, "r", mask_offset, shape))
    return values, observed
