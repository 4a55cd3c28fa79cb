"""Each step's usual reading, the median of five earlier weeks, and recent deviations from it."""

import numpy as np
import torch
from torch import Tensor

from stforecast.data.memoisation import memoise
from stforecast.data.panel import Panel, allocate_file_backed, iter_row_slices
from stforecast.data.tensors import accumulate_rows, gather_rows

WEEK_COUNT = 5
BLOCKS_PER_DAY = 4  # or one for each step, if a day has fewer steps
SPAN_BLOCKS = (4, 12, 28, 84)  # a day, three days, a week and three weeks


def compute_median(values: Tensor) -> Tensor:
    """Return the median of `values` [5, ...]. A NaN counts as the mean of the others."""
    a, b, c, d, e = fill_unknown(values, compute_mean(values))
    low = torch.maximum(a.minimum(b), c.minimum(d))
    high = torch.minimum(a.maximum(b), c.maximum(d))
    return e.clamp(low.minimum(high), low.maximum(high))


def fill_unknown(values: Tensor, fallback: Tensor) -> Tensor:
    return values.where(values == values, fallback)


def compute_mean(values: Tensor) -> Tensor:
    """Return the mean over axis 0 without NaN, several times as fast as `torch.nanmean`."""
    is_known = torch.eq(values, values, out=torch.empty_like(values))
    return values.nan_to_num().sum(0) / is_known.sum(0)


class DeviationSums:
    """Sums over the latest SPAN_BLOCKS blocks, of steps that have a reading and a median.

    Blocks are aligned to the Unix epoch, so a sum does not depend on where the panel starts.

    Args:
        panel: The readings.
        targets: The indices of the K channels.
        medians: [at least T, N, K], on the CPU. `panel` and `targets` determine them.
        device: Of the results.
    """

    def __init__(
        self, panel: Panel, targets: tuple[int, ...], medians: Tensor, device: torch.device
    ) -> None:
        timeline = panel.timeline
        size = self._block_steps = max(1, timeline.slots_per_day // BLOCKS_PER_DAY)
        self._phase = timeline.steps_since_epoch % size
        sums = memoise(
            panel,
            "deviation_sums",
            (timeline, targets),
            lambda: self._sum_blocks(panel, targets, medians),
        )
        self._prefix_sums = torch.from_numpy(sums).to(device)
        self._spans = torch.tensor(SPAN_BLOCKS, device=device)[:, None]

    def compute_sums(self, origins: Tensor) -> Tensor:
        """Return the sums of deviations, absolute deviations and medians, [3, spans, B, N, K]."""
        stops = (origins + 1 + self._phase) // self._block_steps
        earlier = gather_rows(self._prefix_sums, (stops - self._spans).clamp(min=0))
        return (gather_rows(self._prefix_sums, stops) - earlier).float().movedim(2, 0)

    def _sum_blocks(self, panel: Panel, targets: tuple[int, ...], medians: Tensor) -> np.ndarray:
        """Return the prefix sums [1 + blocks, 3, N, K]."""
        blocks = (torch.arange(len(panel)) + self._phase) // self._block_steps
        sums = allocate_file_backed((int(blocks[-1]) + 2, 3, *medians.shape[1:]), np.float64)
        for steps in iter_row_slices(panel.values, 2**17):
            values, observed = (x[steps].take(targets, -1) for x in (panel.values, panel.observed))
            usual = medians[: len(panel)][steps]
            deviation = torch.from_numpy(np.where(observed, values, np.nan)) - usual
            terms = torch.stack([deviation, deviation.abs(), usual.abs() + 0 * deviation], 1)
            torch.from_numpy(sums).index_add_(0, blocks[steps] + 1, terms.nan_to_num_().double())
        accumulate_rows(sums)
        return sums
