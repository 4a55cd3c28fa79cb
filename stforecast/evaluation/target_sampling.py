"""Samples of targets of a bounded size, which are equal for any batch size and worker count."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stforecast.data.step_sampling import DENSITY_EXPONENT
from stforecast.evaluation.evaluator import Evaluator, Prediction, sample_origins

SAMPLE_SIZE = 2**17
MAX_PREDICTED_TARGETS = 2**21  # of the origins that the model is run on
MAX_ORIGINS = 2048


class TargetSample(NamedTuple):
    """M targets. `columns` is [M, number of columns], and the others are indices [M]."""

    columns: np.ndarray
    origin: np.ndarray
    step: np.ndarray  # from 0
    series: np.ndarray  # a location or a group
    channel: np.ndarray  # among the targets

    def select_rows(self, rows: np.ndarray) -> "TargetSample":
        return TargetSample(*(array[rows] for array in self))


def sample_targets(
    evaluator: Evaluator,
    origins: np.ndarray,
    compute_columns: Callable[[Prediction, Tensor], Sequence[Tensor]],
    column_count: int,
    is_used: np.ndarray,
) -> TargetSample:
    """Draw up to SAMPLE_SIZE targets whose columns are finite. Every worker must call this.

    Args:
        evaluator: Runs the model.
        origins: The origins to draw from.
        compute_columns: Takes a prediction and its targets, which are NaN if unobserved. Returns
            tensors that broadcast to [b, Q, S, K], where S counts the series.
        column_count: The number of those tensors.
        is_used: [S, K], true for the series and channels to keep.
    """
    task = evaluator.model.task
    shape = (task.horizon, *is_used.shape)
    origin_targets = task.horizon * task.locations * len(task.targets)
    origins = sample_origins(
        origins, task, min(MAX_PREDICTED_TARGETS, MAX_ORIGINS * origin_targets)
    )
    indices = _draw_indices(shape, len(origins))

    def select_columns(prediction: Prediction, target: Tensor) -> Tensor:
        rows = np.searchsorted(origins, prediction.origins)
        index = torch.tensor(indices[:, rows], device=target.device).unbind()
        batch_index = torch.arange(len(rows), device=target.device)[:, None]
        columns = compute_columns(prediction, target)
        return torch.stack([x.expand(len(rows), *shape)[batch_index, *index] for x in columns], -1)

    columns = evaluator.map_predictions(origins, (indices.shape[2], column_count), select_columns)
    sample = TargetSample(
        columns.flatten(0, 1).numpy(), origins.repeat(indices.shape[2]), *indices.reshape(3, -1)
    )
    is_finite = np.isfinite(sample.columns).all(1)
    return sample.select_rows(is_finite & is_used[sample.series, sample.channel])


def _draw_indices(shape: tuple[int, ...], origin_count: int) -> np.ndarray:
    """Return the step, series and channel [3, origin_count, m]. Early steps are more frequent."""
    size = SAMPLE_SIZE // max(1, origin_count)
    if np.prod(shape) <= size:
        return np.indices(shape).reshape(3, 1, -1).repeat(origin_count, 1)
    fractions = np.random.default_rng(0).random((3, origin_count, size))
    fractions[0] **= DENSITY_EXPONENT
    return (fractions * np.reshape(shape, (3, 1, 1))).astype(np.int64)
