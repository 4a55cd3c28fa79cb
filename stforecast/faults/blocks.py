"""Readings in blocks of about an hour, and the same blocks on earlier days as their reference."""

import math
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from stforecast.data.timeline import Timeline

MIN_BLOCK_DURATION = timedelta(hours=1)
WEEKLY_LAGS = (7, 14, 21)  # days
DAILY_LAGS = (2, 4, 6)  # for a location with fewer than two weeks of readings


class Reference(NamedTuple):
    """The range of earlier values, [blocks, N]; NaN without any. Usually both are the median."""

    lower: np.ndarray
    upper: np.ndarray


class Blocks:
    """Divides a time axis into blocks that are aligned to the Unix epoch.

    Attributes:
        size: Steps per block: the smallest divisor of a day that lasts an hour or more.
        of_steps: [T], each step's block.
        completed: [T], the last block that is complete at each step; -1 if there is none.
        starts: [blocks], each block's first step, which is negative for an incomplete first block.
        block_offset: The number of blocks from the epoch to block 0.
    """

    def __init__(self, timeline: Timeline, step_count: int) -> None:
        slots, interval = timeline.slots_per_day, timeline.interval
        sizes = range(math.ceil(MIN_BLOCK_DURATION / interval), slots + 1)
        self.size = next(size for size in sizes if slots % size == 0)
        self.duration = self.size * interval
        self.block_offset, offset = divmod(timeline.steps_since_epoch, self.size)
        self.of_steps = (np.arange(step_count) + offset) // self.size
        self.completed = (np.arange(step_count) + offset + 1) // self.size - 1
        self.starts = np.arange(-offset, step_count, self.size)
        lags = np.array([*WEEKLY_LAGS, *DAILY_LAGS])[:, None]
        steps = timeline.shift_back_days(self.starts, lags)
        self._lagged = np.where(steps >= 0, (steps + offset) // self.size, -1)  # [lags, blocks]

    def count_blocks(self, duration: timedelta) -> int:
        """Return the number of blocks in `duration`, and at least 2."""
        return max(2, math.ceil(duration / self.duration))

    def get_steps(self, rows: slice) -> slice:
        """Return the steps of the blocks `rows`."""
        starts = self.starts[rows]
        return slice(max(0, starts[0]), min(starts[-1] + self.size, len(self.of_steps)))

    def sum_steps(self, x: np.ndarray, rows: slice) -> np.ndarray:
        """Sum `x` [steps, N], which covers the blocks `rows`, over each block, as float32."""
        starts = self.starts[rows]
        leading = max(0, -starts[0])
        padding = leading, len(starts) * self.size - leading - len(x)
        by_block = (np.pad(x, (padding, (0, 0))) if any(padding) else x).reshape(
            len(starts), self.size, -1
        )
        if x.dtype == bool:  # a sum of bytes is several times as fast as a conversion
            return by_block.view(np.uint8).sum(1, np.min_scalar_type(self.size)).astype(np.float32)
        return by_block.sum(1, np.float32)

    def find_changed_references(self, previous: "Blocks", is_changed: np.ndarray) -> np.ndarray:
        """Return [blocks], true where a reference reads other blocks than in `previous`.

        A block that `is_changed` [blocks] counts as another. `previous` must not start later.
        """
        shift, has_lag = self.block_offset - previous.block_offset, self._lagged >= 0
        had_lag = previous._lagged[:, shift : shift + len(self.starts)] >= 0
        result = (has_lag & is_changed[self._lagged]).any(0)
        result[: had_lag.shape[1]] |= (had_lag != has_lag[:, : had_lag.shape[1]]).any(0)
        return result

    def compute_reference(self, x: np.ndarray, rows: np.ndarray) -> Reference:
        """Return the median of `x` [blocks, N] at the same local time 1, 2 and 3 weeks earlier.

        With fewer than three such values, return their range, so that one faulty week never
        makes another look faulty. With fewer than two, earlier days widen that range. The result
        has only the blocks `rows`.
        """

        def gather_blocks(indices: np.ndarray) -> np.ndarray:
            values = x[indices]
            values[indices < 0] = np.nan
            return values

        weekly_indices, daily_indices = np.split(self._lagged[:, rows], [len(WEEKLY_LAGS)])
        weeks = gather_blocks(weekly_indices)
        median = _compute_median(*weeks)
        reference, is_unknown = Reference(median, median.copy()), np.isnan(median)
        subset = np.flatnonzero(is_unknown.any(1))
        weeks, days = (
            lagged.reshape(len(lagged), -1).compress(mask.ravel(), axis=1)
            for lagged, mask in (
                (weeks, is_unknown),
                (gather_blocks(daily_indices[:, subset]), is_unknown[subset]),
            )
        )
        needs_days, daily_median = (weeks == weeks).sum(0) < 2, _compute_median(*days)
        extremes: list[np.ufunc] = [np.fmin, np.fmax]
        for bound, extreme in zip(reference, extremes, strict=True):
            daily = np.where(np.isnan(daily_median), extreme.reduce(days), daily_median)
            bound[is_unknown] = extreme(extreme.reduce(weeks), np.where(needs_days, daily, np.nan))
        return reference


def accumulate_evidence(evidence: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """Return the sum of the non-negative `evidence` along axis 0, since the last of `resets`."""
    totals = evidence.cumsum(0, np.int32 if evidence.dtype == bool else np.float64)
    return totals - np.maximum.accumulate(totals * resets)


def find_sustained(evidence: np.ndarray, resets: np.ndarray, threshold: int) -> np.ndarray:
    """Return where `accumulate_evidence` of these [blocks, N] reaches the positive `threshold`."""
    result = np.zeros(evidence.shape, bool)
    totals = evidence.sum(0, np.int32 if evidence.dtype == bool else np.float64)
    if len(columns := np.flatnonzero(totals >= threshold)):  # most locations have too little
        sums = accumulate_evidence(evidence[:, columns], resets[:, columns])
        result[:, columns] = sums >= threshold
    return result


def _compute_median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """NaN if any of the three is."""
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
