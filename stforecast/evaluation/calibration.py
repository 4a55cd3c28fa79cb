"""Conformal scaling: factors for the offsets from a forecast to its quantiles.

A quantile's factor is the product of one for the range of steps, one for the hour of the day and
one for the series. Each makes the share of targets beyond that quantile equal to its nominal value,
and is shrunk towards 1 according to the number of independent errors that it rests on.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stforecast.data.batches import Task
from stforecast.evaluation.levels import KNOT_LOGITS, KNOTS, MEDIAN_KNOT
from stforecast.evaluation.target_sampling import TargetSample

HOURS_PER_DAY = 24
BISECTION_STEPS = 11
MAX_LOG_FACTOR = 12  # and at most 6 prior standard deviations
# Offsets below this fraction of their mean count less. Most offsets of sparse counts are near 0,
# and their ties would otherwise decide the factor of the others.
FULL_WEIGHT_OFFSET = 0.25

_IS_CALIBRATED = np.arange(len(KNOTS)) != MEDIAN_KNOT
_LOGITS = KNOT_LOGITS.numpy()[_IS_CALIBRATED]
_TAILS = np.minimum(KNOTS, np.subtract(1, KNOTS))[_IS_CALIBRATED]


class Prior(NamedTuple):
    """The shrinkage of the log factors.

    Attributes:
        stds: Of the term that all quantiles share, and of those by step, hour and series.
        mean: Of the shared term. Offsets that fit the training errors are usually too narrow.
        block_horizons: Errors less than this many horizons apart count as dependent.
    """

    stds: tuple[float, float, float, float]
    mean: float
    block_horizons: float


FITTED_PRIOR = Prior((0.3, 0.1, 0.1, 0.1), 0.15, 1.0)  # for offsets fitted on training data
WEAK_PRIOR = Prior((3.0, 0.3, 0.3, 0.5), 0.0, 0.1)  # for offsets that only have a plausible shape


class Calibration(NamedTuple):
    """Bundles store these fields by name. A NaN factor means that there is no interval."""

    by_step: Tensor  # [G, step ranges, K]
    by_hour: Tensor  # [G, 24, K]
    by_series: Tensor  # [G, S, K]

    def scale_offsets(self, offsets: Tensor, slot: Tensor, task: Task) -> Tensor:
        """Calibrate and order `offsets` [G, B, Q, S, K] in place. `slot` [B, Q] is the targets'."""
        by_step, by_hour, by_series = (x.to(offsets.device) for x in self)
        by_time = by_hour[:, slot * HOURS_PER_DAY // task.slots_per_day]
        by_time *= by_step[:, None, _get_step_ranges(np.arange(task.horizon))]
        offsets.mul_(by_time[:, :, :, None]).mul_(by_series[:, None, None])
        for distance in range(1, MEDIAN_KNOT + 1):
            offsets[MEDIAN_KNOT - distance].clamp_(max=offsets[MEDIAN_KNOT - distance + 1])
            offsets[MEDIAN_KNOT + distance].clamp_(min=offsets[MEDIAN_KNOT + distance - 1])
        return offsets


def fit_calibration(
    sample: TargetSample, task: Task, series_count: int, prior: Prior
) -> Calibration:
    """Fit the factors of each channel. With WEAK_PRIOR, one without targets gets NaN.

    Args:
        sample: Its columns are the residual, the offset from the forecast to the floor (or any
            offset that no quantile reaches), the target's slot, and the G offsets.
        task: Of the model.
        series_count: S.
        prior: Decides the shrinkage.
    """
    sizes = (_get_step_ranges(np.arange(task.horizon))[-1] + 1, HOURS_PER_DAY, series_count)
    factors = [np.ones((len(KNOTS), size, len(task.targets)), np.float32) for size in sizes]
    for channel in range(len(task.targets)):
        rows = sample.select_rows(sample.channel == channel)
        if len(rows.columns):
            for factor, logs in zip(
                factors, _fit_log_factors(rows, task, sizes, prior), strict=True
            ):
                factor[_IS_CALIBRATED, :, channel] = np.exp(logs)
        elif prior is WEAK_PRIOR:
            factors[0][..., channel] = np.nan
    return Calibration(*map(torch.from_numpy, factors))


def _get_step_ranges(steps: np.ndarray) -> np.ndarray:
    """Return the range of each step index: 0, 1, 2 to 3, 4 to 7 and so on."""
    return np.frexp(steps)[1].astype(np.int64)


def _fit_log_factors(
    sample: TargetSample, task: Task, sizes: tuple[int, ...], prior: Prior
) -> list[np.ndarray]:
    """Return the log factors [G - 1, size] by step range, hour and series, fitted in turn."""
    columns = np.ascontiguousarray(sample.columns.T)
    (residual, floor, slot), offsets = columns[:3], columns[3:][_IS_CALIBRATED]
    side = np.sign(_LOGITS)[:, None]
    widths = np.maximum(side * offsets, 1e-12)
    log_ratios = np.log(np.maximum(side * residual / widths, 1e-12))
    weights = np.minimum(widths / (FULL_WEIGHT_OFFSET * widths.mean(1, keepdims=True)), 1)
    # A quantile below the floor cannot be exceeded, whatever its factor.
    is_censored = (offsets <= floor) & (side < 0)
    weights[is_censored | (widths <= 1e-12)] = 0

    hour = slot.astype(np.int64) * HOURS_PER_DAY // task.slots_per_day
    keys = (0 * hour, _get_step_ranges(sample.step), hour, sample.series)
    block_steps = max(
        1, task.slots_per_day // HOURS_PER_DAY, int(prior.block_horizons * task.horizon)
    )
    block, results = (sample.origin + sample.step) // block_steps, []
    log_ratios -= prior.mean
    for index, (key, size, std) in enumerate(zip(keys, (1, *sizes), prior.stds, strict=True)):
        counts = _count_independent_errors(block, sample.series, key, size)
        results.append(_solve_log_factors(log_ratios, weights, key, counts, std, not index))
        log_ratios -= results[-1][:, key]
    overall, by_step, *others = results
    return [prior.mean + overall + by_step, *others]


def _count_independent_errors(
    block: np.ndarray, series: np.ndarray, key: np.ndarray, size: int
) -> np.ndarray:
    """Return for each key its number of blocks of time, times the root of the series in each.

    Series count less than blocks, because their errors are correlated.
    """
    blocks, cells = (
        np.bincount(np.unique(x * size + key) % size, minlength=size)
        for x in (block, block * (series.max() + 1) + series)
    )
    return np.sqrt(blocks * cells)


def _solve_log_factors(
    log_ratios: np.ndarray,
    weights: np.ndarray,
    key: np.ndarray,
    counts: np.ndarray,
    prior_std: float,
    is_pooled: bool,
) -> np.ndarray:
    """Return the posterior mode [G - 1, len(counts)] of each key's log factor, by bisection.

    Args:
        log_ratios: [G - 1, M], of each residual to its offset. It exceeds the log factor if the
            target is beyond the calibrated quantile.
        weights: [G - 1, M].
        key: [M], an index into `counts`.
        counts: The numbers of independent errors.
        prior_std: Of the log factor, whose prior mean is 0.
        is_pooled: Whether all quantiles share one factor.
    """
    order = np.argsort(key, kind="stable")
    log_ratios, weights = log_ratios.take(order, 1), weights.take(order, 1)
    present, starts, sizes = np.unique(key[order], return_index=True, return_counts=True)
    expected = _TAILS[:, None] * np.add.reduceat(weights, starts, 1)
    # For logistic errors, |logit| converts excess exceedances to the log likelihood's gradient.
    gain = np.abs(_LOGITS)[:, None] * counts[present] / sizes
    estimate, increment = np.zeros(expected.shape, np.float32), min(MAX_LOG_FACTOR, 6 * prior_std)
    for _ in range(BISECTION_STEPS):
        exceeded = np.add.reduceat(weights * (log_ratios > estimate.repeat(sizes, 1)), starts, 1)
        gradient = gain * (exceeded - expected)
        gradient = gradient.mean(0, keepdims=True) if is_pooled else gradient
        increment /= 2
        estimate += increment * np.sign(gradient - estimate / prior_std**2)
    result = np.zeros((len(estimate), len(counts)), np.float32)
    result[:, present] = estimate
    return result
