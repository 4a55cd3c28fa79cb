"""One model's errors over the windows of a backtest, overall and along each dimension."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stforecast.data.panel import Panel
from stforecast.evaluation.metrics import ErrorSums
from stforecast.storage.tables import ALL_DIMENSIONS, ALL_STEPS, Row


class WindowErrors:
    """Accumulates error sums, so that no forecast has to be kept."""

    def __init__(self) -> None:
        self._origins: list[int] = []
        self._by_step: list[Tensor] = []  # for each window, [statistics, Q, K]
        self._by_location: ErrorSums | None = None  # its step axis is the location

    def add_window(
        self,
        origin: int,
        forecast: Tensor,
        target: Tensor,
        is_scored: Tensor,
        offsets: Tensor | None,
    ) -> None:
        """Add the window after the step `origin`. Arguments are as in ErrorSums, with B = 1."""
        tensors = forecast, target, is_scored, offsets
        self._origins.append(origin)
        self._by_step.append(ErrorSums.from_forecasts(*tensors).sums)
        transposed: list[Any] = [None if x is None else x.transpose(-3, -2) for x in tensors]
        errors = ErrorSums.from_forecasts(*transposed)
        self._by_location = errors + self._by_location if self._by_location else errors

    def iter_rows(self, panel: Panel, channels: Sequence[str]) -> Iterator[Row]:
        """Yield the columns of `backtests` from `channel` to `count`. Times are local."""
        assert self._by_location
        sums = torch.stack(self._by_step, 1)  # [statistics, windows, Q, K]
        windows, steps = np.indices(sums.shape[1:3]).reshape(2, -1)
        times = panel.timeline.get_timestamps(np.array(self._origins)[windows] + steps + 1)
        origin_times = panel.timeline.get_timestamps(np.array(self._origins)).to_pydatetime()

        def sum_groups(groups: Any, labels: Sequence[Any]) -> tuple[Tensor, Sequence[Any]]:
            totals = sums.new_zeros(len(sums), len(labels), len(channels))
            indices = torch.tensor(np.asarray(groups, np.int64))
            return totals.index_add_(1, indices, sums.flatten(1, 2)), labels

        dimensions = {
            "step": sum_groups(steps, range(1, sums.shape[2] + 1)),
            "hour": sum_groups(times.hour, range(24)),
            "weekday": sum_groups(times.weekday, range(1, 8)),
            "month": sum_groups(times.month - 1, range(1, 13)),
            "location": (self._by_location.sums, panel.locations),
            "origin": sum_groups(windows, list(origin_times)),
        }
        for dimension, (totals, labels) in dimensions.items():
            for row in replace(self._by_location, sums=totals).iter_rows(channels):
                if row["step"] != ALL_STEPS:
                    label = labels[row["step"] - 1]
                    yield row | {"dimension": dimension, "step": ALL_STEPS} | {dimension: label}
                elif dimension == "step":
                    yield row | {"dimension": ALL_DIMENSIONS}
