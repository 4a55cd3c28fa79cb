"""The in-memory representation of readings, independent of their file format."""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from stforecast.data.buffer_pool import active_pool
from stforecast.data.covariates import Covariate, find_announced
from stforecast.data.graph import Graph
from stforecast.data.grid import Grid
from stforecast.data.groups import Group
from stforecast.data.timeline import Timeline
from stforecast.storage.failures import translate_temporary_file_errors

MAX_ANONYMOUS_BYTES = 2**25  # a larger array is allocated in a temporary file


def iter_row_slices(array: np.ndarray, element_count: int = 2**20) -> Iterator[slice]:
    """Yield row slices of about `element_count` elements, to bound the size of temporary arrays."""
    row_count = max(1, element_count // max(1, math.prod(array.shape[1:])))
    return (slice(start, start + row_count) for start in range(0, len(array), row_count))


def iter_columns(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield contiguous copies of the columns of `array` [T, N], transposed in cache-sized tiles."""
    for start in range(0, array.shape[1], 128):
        columns = array[:, start : start + 128]
        transposed = np.empty(columns.shape[::-1], columns.dtype)
        for steps in iter_row_slices(columns, 2**15):
            transposed[:, steps] = columns[steps].copy().T
        yield from transposed


def allocate_file_backed(
    shape: tuple[int, ...], dtype: DTypeLike = np.float32, is_zeroed: bool = True
) -> np.ndarray:
    """Return a contiguous array that the operating system can page out, unless it is small.

    An active BufferPool has priority. The array is 0 if `is_zeroed`, and else may be uninitialised.

    Raises:
        StorageError: The temporary directory has no space for the array.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if (pool := active_pool.get()) and (pooled := pool.allocate_bytes(byte_count)) is not None:
        if is_zeroed:
            pooled.fill(0)
        return pooled.view(dtype).reshape(shape)
    if byte_count <= MAX_ANONYMOUS_BYTES:
        return np.zeros(shape, dtype)
    with translate_temporary_file_errors(), tempfile.TemporaryFile() as file:
        file.truncate(byte_count)
        if hasattr(os, "posix_fallocate"):  # otherwise a full disk is a SIGBUS at a later write
            os.posix_fallocate(file.fileno(), 0, byte_count)
        buffer = mmap.mmap(file.fileno(), byte_count)
    with suppress(AttributeError, OSError):  # far fewer page faults, where the system has them
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, buffer)


def copy_file_backed(array: np.ndarray) -> np.ndarray:
    """Return a writable, contiguous copy from `allocate_file_backed`."""
    copy = allocate_file_backed(array.shape, array.dtype, is_zeroed=False)
    copy[...] = array
    return copy


def take_file_backed(
    array: np.ndarray, indices: Sequence[int] | np.ndarray, axis: int
) -> np.ndarray:
    """Return `array.take(indices, axis)` from `allocate_file_backed`. `axis` is 1 or more."""
    shape = (*array.shape[:axis], len(indices), *array.shape[axis + 1 :])
    result, indices = allocate_file_backed(shape, array.dtype, False), np.asarray(indices, np.intp)
    for rows in iter_row_slices(array):
        result[rows] = array[rows].take(indices, axis)
    return result


def fill_gaps(values: np.ndarray, observed: np.ndarray) -> None:
    """Forward-fill `values` [T, N, C] in place, where `observed` is false after step 0."""
    for step in np.flatnonzero(~observed[1:].all(axis=(1, 2))) + 1:
        np.copyto(values[step], values[step - 1], where=~observed[step])


@dataclass(frozen=True, eq=False)
class Panel:
    """Readings on a regular time axis. The arrays may be read-only; `len(panel)` is T.

    Attributes:
        values: [T, N, C] float32, in original units. Gaps are forward-filled, so that each step
            holds the latest reading. NaN before a location's first reading.
        observed: [T, N, C] bool, whether the value was measured at that step.
        weather: [T, W] float32, the latest report at the end of each step. NaN where unknown.
        timeline: Maps step indices to timestamps, calendar fields and holidays.
        locations: The N location ids.
        channels: The C channel names.
        weather_names: The W weather column names.
        graph: The road graph over the locations, if there is one.
        grid: The grid's shape, if the locations are its cells in row-major order.
        simulated: Whether the readings come from the built-in simulation.
        coordinates: [N, 2] latitude and longitude, if given. NaN where unknown.
        groups: Those of data.groups. All of their members are in `locations`.
        covariates: The F inputs that are known in advance. They extend past the last step.
    """

    values: np.ndarray
    observed: np.ndarray
    weather: np.ndarray
    timeline: Timeline
    locations: tuple[str, ...]
    channels: tuple[str, ...]
    weather_names: tuple[str, ...] = ()
    graph: Graph | None = None
    grid: Grid | None = None
    simulated: bool = False
    coordinates: np.ndarray | None = None
    groups: tuple[Group, ...] = ()
    covariates: tuple[Covariate, ...] = ()

    @classmethod
    def from_readings(cls, values: np.ndarray, **fields: Any) -> Self:
        """Return a panel without weather.

        Args:
            values: [T, N, C] float32 with NaN for a missing reading. It is forward-filled in
                place, and the panel takes ownership of it.
            fields: `timeline`, `locations`, `channels` and any optional attributes.
        """
        observed = allocate_file_backed(values.shape, bool)
        np.equal(values, values, out=observed)  # ~isnan, without a temporary mask
        fill_gaps(values, observed)
        return cls(values, observed, np.empty((len(values), 0), np.float32), **fields)

    def __len__(self) -> int:
        return len(self.values)

    def find_observed_steps(self) -> np.ndarray:
        """Return the indices of the steps that have at least one observed reading."""
        return np.flatnonzero(self.observed.any(axis=(1, 2)))

    def find_announced(self, steps: np.ndarray, locations: slice = slice(None)) -> np.ndarray:
        """Return [steps, locations], true where a covariate announces an event or a closure."""
        return find_announced(self.covariates, self.timeline, steps, self.locations[locations])

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation [N, C] of observed readings; NaN if none."""
        sums = np.zeros((3, *self.values.shape[1:]))
        for steps in iter_row_slices(self.values):
            observed = self.observed[steps]
            values = np.where(observed, self.values[steps], 0).astype(float)
            sums += observed.sum(0), values.sum(0), np.square(values).sum(0)
        mean, mean_square = sums[1:] / np.where(sums[0], sums[0], np.nan)
        variance = (mean_square - mean**2).clip(min=0)
        return mean.astype(np.float32), np.sqrt(variance, dtype=np.float32)

    def sum_by_group(
        self, groups: np.ndarray, group_count: int, channels: tuple[int, ...]
    ) -> np.ndarray:
        """Return the sums and the counts of observed readings, [2, group_count, N, len(channels)].

        Args:
            groups: [T], each step's group index.
            group_count: The number of groups.
            channels: The indices of the channels to sum.
        """
        totals = np.zeros((2, group_count, len(self.locations), len(channels)))
        for group, values, observed in zip(groups, self.values, self.observed, strict=True):
            totals[0, group] += np.where(observed, values, 0).take(channels, axis=1)
            totals[1, group] += observed.take(channels, axis=1)
        return totals

    def select_locations(self, mask: np.ndarray) -> Self:
        """Return the locations where `mask` [N] is true, without graph, grid or groups."""
        indices = np.flatnonzero(mask)
        return replace(
            self,
            values=take_file_backed(self.values, indices, axis=1),
            observed=take_file_backed(self.observed, indices, axis=1),
            locations=tuple(compress(self.locations, mask)),
            coordinates=None if self.coordinates is None else self.coordinates[mask],
            graph=None,
            grid=None,
            groups=(),
        )

    def select_channels(self, indices: Sequence[int]) -> Self:
        """Return a copy with only the channels `indices`, in that order."""
        return replace(
            self,
            values=take_file_backed(self.values, indices, axis=2),
            observed=take_file_backed(self.observed, indices, axis=2),
            channels=tuple(self.channels[index] for index in indices),
        )

    def slice_before_step(self, step: int) -> Self:
        """Return a view of the steps before `step`, so that later data cannot leak into a fit."""
        values, observed, weather = self.values[:step], self.observed[:step], self.weather[:step]
        return replace(self, values=values, observed=observed, weather=weather)
