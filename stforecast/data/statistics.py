"""Statistics that take a pass over all readings. They are memoised, and must not be modified."""

import numpy as np

from stforecast.data.memoisation import memoise
from stforecast.data.panel import Panel, iter_row_slices


def count_readings(panel: Panel) -> np.ndarray:
    """Return the number of observed readings at each step, [T, C] int64."""

    def count_by_channel() -> np.ndarray:
        masks = np.moveaxis(panel.observed.view(np.uint8), 2, 0)
        dtype = np.min_scalar_type(len(panel.locations))  # a narrow sum is faster
        return np.stack([mask.sum(1, dtype) for mask in masks], 1).astype(np.int64)

    return memoise(panel, "reading_counts", None, count_by_channel)


def sum_channels(panel: Panel) -> np.ndarray:
    """Return [C, 4] of observed readings: count, sum, sum of squares and count of negative ones."""

    def sum_readings() -> np.ndarray:
        sums = np.zeros((len(panel.channels), 4))
        for channel, row in enumerate(sums):
            values, observed = panel.values[..., channel], panel.observed[..., channel]
            for steps in iter_row_slices(values):
                readings = values[steps][observed[steps]].astype(float)
                row += len(readings), readings.sum(), readings @ readings, (readings < 0).sum()
        return sums

    return memoise(panel, "channel_sums", None, sum_readings)


def compute_moments(panel: Panel) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `Panel.compute_moments`."""
    return memoise(panel, "moments", None, panel.compute_moments)


def find_first_steps(observed: np.ndarray) -> np.ndarray:
    """Return the first step [N, C] that is true in `observed` [T, N, C], or T if there is none."""
    first_steps = np.full(observed.shape[1:], len(observed))
    start, stop, is_pending = 0, 1, np.ones(observed.shape[1:], bool)
    while start < len(observed) and is_pending.any():  # most series have one of the first steps
        if (is_first := is_pending & observed[start:stop].any(0)).any():
            first_steps[is_first] = start + observed[start:stop][:, is_first].argmax(0)
        is_pending &= ~is_first
        start, stop = stop, stop + min(3 * stop, max(1, 2**20 // is_pending.size))
    return first_steps
