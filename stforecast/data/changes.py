"""What has changed between two panels, for computations that update an earlier result."""

from collections.abc import Iterator

import numpy as np

from stforecast.data.panel import Panel, allocate_file_backed, iter_row_slices


def find_changed_steps(panel: Panel, previous: Panel) -> np.ndarray:
    """Return [T], true at a step whose readings or announced events are not those of `previous`.

    The first and the last step are true too, since their neighbours may be gone. `previous` has
    the same locations, channels and grid of times, and starts no later.
    """
    shift = (panel.timeline.start - previous.timeline.start) // panel.timeline.interval
    shared_count = int(np.clip(len(previous) - shift, 0, len(panel)))
    is_changed = np.ones(len(panel), bool)
    shared = is_changed[:shared_count]
    values, observed = (x[shift:][:shared_count] for x in (previous.values, previous.observed))
    shared[:] = find_changed_rows(panel.values[:shared_count], values)
    shared |= find_changed_rows(panel.observed[:shared_count], observed)
    for rows in iter_row_slices(observed) if panel.covariates or previous.covariates else ():
        steps = np.arange(shared_count)[rows]
        announced = panel.find_announced(steps), previous.find_announced(steps + shift)
        shared[rows] |= find_changed_rows(*announced)
    is_changed[[0, -1]] = True
    return is_changed


def find_changed_rows(array: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return whether each row differs. The comparison is bitwise, so that NaN equals itself."""
    bits, other_bits = (x.view(f"u{x.itemsize}") for x in (array, other))
    is_changed = np.empty(len(array), bool)
    for rows in iter_row_slices(array, 2**18):
        is_different = bits[rows] != other_bits[rows]
        is_changed[rows] = is_different.reshape(len(is_different), -1).any(1)
    return is_changed


def shift_rows(array: np.ndarray, shift: int, row_count: int) -> np.ndarray:
    """Return a copy of `row_count` rows from the row `shift` on, with 0 past the end of `array`."""
    result = allocate_file_backed((row_count, *array.shape[1:]), array.dtype, is_zeroed=False)
    kept = array[shift : shift + row_count]
    result[: len(kept)], result[len(kept) :] = kept, 0
    return result


def iter_runs(mask: np.ndarray, max_length: int) -> Iterator[slice]:
    """Yield slices of at most `max_length` that cover the true elements of `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        for first in range(start, stop, max_length):
            yield slice(first, min(first + max_length, stop))
