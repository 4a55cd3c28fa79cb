"""Data quality statistics, as the rows of the `quality` table."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np

from stforecast.data.panel import Panel, iter_columns
from stforecast.storage.tables import Row

MIN_DEAD_DURATION = timedelta(weeks=1)  # without a reading, up to the end of the data
MIN_STUCK_DURATION, MIN_STUCK_READINGS = timedelta(hours=12), 12  # with a constant value
COPY_LOOKBACK_WEEKS = 4  # the maximum age of the day that was copied
MIN_COPIED_DAY_CHANGES = 8  # a day with fewer changes of value may repeat by chance


def compute_quality_rows(panel: Panel, repeats: np.ndarray) -> Iterator[Row]:
    """Yield a row for each channel and location. One series at a time fits the CPU cache.

    Args:
        panel: The readings.
        repeats: The count of duplicate readings, shape [N, C].
    """
    interval, detector = panel.timeline.interval, _CopiedDayDetector(panel)
    isolated = set(panel.graph.find_isolated_nodes().tolist()) if panel.graph else set()
    for channel_index, channel in enumerate(panel.channels):
        series = (
            iter_columns(array[..., channel_index]) for array in (panel.values, panel.observed)
        )
        for location_index, (values, observed) in enumerate(zip(*series, strict=True)):
            changes = np.concatenate([[True], values[1:] != values[:-1]])
            reading_count, gap_lengths = np.count_nonzero(observed), _get_run_lengths(~observed)
            longest_constant_run = _get_run_lengths(observed & ~changes).max(initial=0)
            yield {
                "location": panel.locations[location_index],
                "channel": channel,
                "readings": reading_count,
                "coverage": reading_count / len(panel),
                "total": float(values.sum(dtype=np.float64, where=observed)),
                "gaps": len(gap_lengths),
                "longest_gap": int(gap_lengths.max(initial=0)),
                "repeats": int(repeats[location_index, channel_index]),
                "negative": np.count_nonzero(observed & (values < 0)),
                "dead": not observed[-(MIN_DEAD_DURATION // interval) :].any(),
                "stuck": int(longest_constant_run) + 1
                >= max(MIN_STUCK_DURATION // interval, MIN_STUCK_READINGS),
                "copied_days": detector.count_copied_days(values, observed & changes),
                "isolated": location_index in isolated,
            }


def _get_run_lengths(flags: np.ndarray) -> np.ndarray:
    """Return the length of each run of True."""
    padded = np.concatenate([[False], flags, [False]])
    (boundaries,) = (padded[1:] != padded[:-1]).nonzero()
    return boundaries[1::2] - boundaries[::2]


class _CopiedDayDetector:
    def __init__(self, panel: Panel) -> None:
        steps = np.arange(len(panel))
        _, slots = panel.timeline.get_calendar(steps)
        self._day_starts = np.flatnonzero(np.r_[True, slots[1:] == 0])
        lengths = np.diff(self._day_starts, append=len(panel))
        weights = np.random.default_rng(0).integers(1, 2**62, lengths.max(), np.uint64)
        self._weights = weights[steps - self._day_starts.repeat(lengths)]

    def count_copied_days(self, values: np.ndarray, changes: np.ndarray) -> int:
        """Count the days whose readings equal those of the same weekday in an earlier week.

        A day's hash is the sum of its values' bit patterns, with a random weight for each slot.
        """
        day_hashes = np.add.reduceat(values.view(np.uint32) * self._weights, self._day_starts)
        is_copied = np.zeros(len(day_hashes), bool)
        for lag_days in range(7, 7 * COPY_LOOKBACK_WEEKS + 1, 7):
            is_copied[lag_days:] |= day_hashes[lag_days:] == day_hashes[:-lag_days]
        if is_copied.any():
            is_copied &= (
                np.add.reduceat(changes, self._day_starts, dtype=np.int32) >= MIN_COPIED_DAY_CHANGES
            )
        return np.count_nonzero(is_copied)
