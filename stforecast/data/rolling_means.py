"""Rolling means over long spans, each from two lookups in a table of prefix sums."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from stforecast.data.memoisation import memoise
from stforecast.data.panel import Panel, allocate_file_backed, iter_row_slices
from stforecast.data.tensors import accumulate_rows, gather_rows

BLOCK_STEPS = 6  # one float64 prefix sum per block takes a third of the readings' memory

_sums_on_demand = ContextVar("sums_on_demand", default=False)


@contextmanager
def sum_on_demand() -> Iterator[None]:
    """Make new RollingMeans on the CPU sum only the spans of each call, which suits one origin."""
    token = _sums_on_demand.set(True)
    try:
        yield
    finally:
        _sums_on_demand.reset(token)


class RollingMeans:
    """Means of forward-filled readings over `spans`, which are lengths in steps.

    Blocks are aligned to the Unix epoch, so a mean does not depend on where the panel starts.
    """

    def __init__(self, panel: Panel, spans: tuple[int, ...], device: torch.device) -> None:
        self._first_step = -panel.timeline.steps_since_epoch % BLOCK_STEPS
        self._span_blocks = torch.from_numpy(np.array(spans) // BLOCK_STEPS).to(device)
        self._values = panel.values[self._first_step :] if _sums_on_demand.get() else None
        if self._values is None:
            tables = memoise(
                panel, "prefix_sums", self._first_step, lambda: _sum_blocks(panel, self._first_step)
            )
            self._prefix_sums, self._first_valid_block = (
                torch.from_numpy(table).to(device) for table in tables
            )

    def compute_means(self, end_steps: Tensor) -> Tensor:
        """Return means [..., spans, N, C] up to the last complete block at `end_steps` [...].

        A mean is NaN if its span starts before the location's first reading.
        """
        stops = (end_steps[..., None] + 1 - self._first_step) // BLOCK_STEPS
        starts = stops - self._span_blocks
        if self._values is None:
            negated_sums = gather_rows(self._prefix_sums, starts.clamp(min=0))
            negated_sums.sub_(gather_rows(self._prefix_sums, stops.clamp(min=0)))
            is_incomplete = starts[..., None, None].int() < self._first_valid_block
        else:
            negated_sums = _sum_spans(self._values, starts.numpy(), stops.numpy()).neg_()
            is_incomplete = negated_sums.isnan()
        means = negated_sums.float().div_(-BLOCK_STEPS * self._span_blocks[:, None, None].float())
        return means.masked_fill_(is_incomplete, torch.nan)


def _sum_spans(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> Tensor:
    """Return [..., spans, N, C] float64, from the blocks `starts` [..., spans] to `stops` [..., 1].

    A span that starts before block 0 gives NaN.
    """
    sums = allocate_file_backed((*starts.shape, *values.shape[1:]), np.float64, is_zeroed=False)
    for index in np.ndindex(starts.shape[:-1]):
        (stop,), total = stops[index], 0.0
        for span in np.argsort(-starts[index]):  # each span extends the shorter ones
            start = starts[index][span]
            readings = values[BLOCK_STEPS * start : BLOCK_STEPS * stop]
            total = np.nan if start < 0 else total + readings.sum(0, np.float64)
            sums[index][span], stop = total, start
    return torch.from_numpy(sums)


def _sum_blocks(panel: Panel, first_step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the prefix sums [1 + blocks, N, C], and the first block [N, C] without NaN."""
    block_count, shape = max(0, len(panel) - first_step) // BLOCK_STEPS, panel.values.shape[1:]
    values = panel.values[first_step : first_step + block_count * BLOCK_STEPS]
    blocks = values.reshape(block_count, BLOCK_STEPS, *shape)
    prefix_sums = allocate_file_backed((block_count + 1, *shape), np.float64)
    first_valid_block = np.zeros(shape, np.int32)
    for rows in iter_row_slices(blocks):
        sums = blocks[rows].sum(1, np.float64, out=prefix_sums[1:][rows])
        torch.from_numpy(sums).nan_to_num_()
        # Values are NaN only before a location's first reading.
        first_valid_block += np.isnan(blocks[rows, 0]).sum(0, np.int32)
    accumulate_rows(prefix_sums)
    return prefix_sums, first_valid_block
