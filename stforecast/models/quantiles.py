"""Ordered quantiles and their loss. In shapes, G is the number of QUANTILE_LEVELS."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

QUANTILE_LEVELS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
MEDIAN_INDEX = len(QUANTILE_LEVELS) // 2
GAP_COUNT = len(QUANTILE_LEVELS) - 1


def create_gap_matrix() -> Tensor:
    """Return [GAP_COUNT, G], which sums relative gaps to offsets from the median.

    Gaps of 1 give the quantiles of a standard logistic distribution.
    """
    gaps = torch.tensor(QUANTILE_LEVELS).logit().diff()[:, None]
    is_below = (torch.arange(GAP_COUNT)[:, None] < torch.arange(GAP_COUNT + 1)).float()
    return gaps * (is_below - is_below[:, MEDIAN_INDEX, None])


def compute_pinball_loss(quantiles: Tensor, target: Tensor, levels: Tensor) -> Tensor:
    """Return twice the pinball loss [..., G] of `quantiles` [..., G] at `levels` [G].

    At the level 0.5 this is the absolute error. `target` has the shape [...].
    """
    residual = target[..., None] - quantiles
    return residual * (residual.detach().sign() + (2 * levels - 1))


def resample_quantiles(
    values: Tensor, knots: Sequence[float], quantiles: Sequence[float]
) -> Tensor:
    """Return `values` [len(knots), ...] at `quantiles`, [len(quantiles), ...].

    Interpolation and extrapolation are linear in the logit, and exact at a knot.
    """
    known, requested = (np.log(np.divide(x, np.subtract(1, x))) for x in (knots, quantiles))
    starts = (np.searchsorted(known, requested, "right") - 1).clip(0, len(known) - 2)
    weights = (requested - known[starts]) / np.diff(known)[starts]
    result = values.new_empty(len(quantiles), *values.shape[1:])
    for row, start, weight in zip(result, starts, weights.tolist(), strict=True):
        torch.lerp(values[start], values[start + 1], weight, out=row)
    return result
