"""Each target's base forecast, and the corrections to it that the decoder weighs."""

from typing import NamedTuple

import torch
from torch import Tensor

from stforecast.data.references import REST_DAY, References
from stforecast.data.weekly_medians import WEEK_COUNT, fill_unknown

CORRECTION_NAMES = (
    *("same_type_mean", "same_type_recent", "rest_day_mean"),
    *("robust_week_mean", "last_week", "week_mean", "adjacent_steps"),
    *("last_day_deviation", "same_type_deviation", "week_deviation", "latest"),
    *("weekday_year", "date_year", "network_weekday_year", "network_date_year"),
    *("unusual_weekday_year", "unusual_date_year"),
)
FEATURE_NAMES = (
    *("week_spread", "week_count", "slope", "log_level"),
    *("network_last_day", "network_same_type", "network_weekday_year", "network_date_year"),
    *("whole_weekday_year", "whole_date_year"),
)
RECENT_SPANS = (1, 3, 12)  # steps
SPAN_NAMES = ("1_step", "3_steps", "12_steps", "1_day", "3_days", "1_week", "3_weeks")
SPAN_COUNT = len(SPAN_NAMES)
RATIO_NAMES = tuple(f"{scope}_{span}" for scope in ("location", "network") for span in SPAN_NAMES)
# A day was unusual if the network deviated by more than the first, and fully so from the second.
UNUSUAL_DEVIATIONS = (0.08, 0.23)


class Corrections(NamedTuple):
    """Every value is finite, and 0 where its inputs are unknown.

    Attributes:
        base: [B, S, N, K], the five-week median, or else a mean of days, or the latest reading.
        unit: [B, S, N, K], a typical error at that level.
        level: [B, S, N, K], the base in that unit, which converts a ratio to a correction.
        values: [CORRECTION_NAMES, B, S, N, K], other estimates minus the base, in that unit.
        features: [FEATURE_NAMES, B, S, N, K], which describe how reliable they are.
        ratios: [3 x SPAN_COUNT, B, 1, N, K], relative deviations from the medians before the
            origin: RATIO_NAMES, and then the location's absolute deviations.
    """

    base: Tensor
    unit: Tensor
    level: Tensor
    values: Tensor
    features: Tensor
    ratios: Tensor


def compute_corrections(
    references: References, latest: Tensor, usual: Tensor, scale: Tensor
) -> Corrections:
    """Return the base and the corrections of each target.

    Args:
        references: Of the S target steps.
        latest: [B, 1, N, K], the latest readings.
        usual: [N, K], each location's training mean.
        scale: [N, K], half of its standard deviation.
    """
    target_type, day_types = references.day_types[0], references.day_types[1:]
    same_type = (day_types == target_type).to(latest.dtype)
    recency = 0.5 ** (same_type.cumsum(0) - same_type)
    weights = [same_type + 1e-4, same_type * recency, day_types == REST_DAY]
    day_means = _compute_weighted_means(references.days, torch.stack(weights))
    median, before, after = references.medians
    base = fill_unknown(median, fill_unknown(day_means[0], latest))
    offset = 0.1 * (usual.abs() + scale)  # keeps a ratio to a small reading bounded
    level = base.abs() + offset
    unit = 0.5 * scale * ((usual.abs() + offset) / level).rsqrt()

    weeks, is_known = _split_known(references.weeks - base)
    week_count = is_known.sum(0)
    spread = weeks.abs().sum(0) / (week_count + 1e-3)
    robust_weights = is_known / (weeks / (spread + 1e-3 * unit)).square_().add_(1)

    count = len(medians := references.day_medians)
    day_ratios = (references.days[:count] - medians).div_(medians.abs() + offset).clamp_(-1, 1)
    ages = torch.arange(count, device=base.device)[:, None, None]
    weights = [0.15**ages, (same_type[:count] + 0.1) * recency[:count], same_type[:count] + 1]
    day_ratios = _compute_weighted_means(day_ratios, torch.stack(torch.broadcast_tensors(*weights)))
    year_corrections, year_features = _compare_with_last_year(references, base, offset)
    values = [
        day_means - base,
        ((weeks * robust_weights).sum(0) / robust_weights.sum(0))[None],
        weeks[:1],
        weeks[:WEEK_COUNT].sum(0, True) / is_known[:WEEK_COUNT].sum(0),
        ((before + after) / 2 - base)[None],
        day_ratios * level,
        (latest - base)[None],
        year_corrections,
    ]
    features = [
        *(spread / unit, week_count / 10, (after - before) / (4 * unit), (level / unit).log() - 2),
        *(4 * _pool_locations(day_ratios[:2].nan_to_num(), level)).unbind(),
        *year_features.unbind(),
    ]
    return Corrections(
        base,
        unit,
        level / unit,
        torch.cat(values).div_(unit).nan_to_num_(),
        torch.stack(features).nan_to_num_(),
        _compute_origin_ratios(references, offset),
    )


def _compute_origin_ratios(references: References, offset: Tensor) -> Tensor:
    readings, medians = references.recent
    deviation = readings - medians
    terms = torch.stack([deviation, deviation.abs(), medians.abs() + offset + 0 * deviation])
    recent = [terms[:, -span:].nansum(1, True) for span in RECENT_SPANS]
    sums = torch.cat([*recent, references.sums], 1)[:, :, :, None]
    ratios, absolute = (sums[:2] / sums[2].clamp(min=offset)).clamp_(-1, 1)
    return torch.cat([ratios, _pool_locations(ratios, sums[2]), absolute])


def _compare_with_last_year(
    references: References, base: Tensor, offset: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the 6 corrections and the 4 features whose names end in `year`."""
    if not len(references.years):
        return base.new_zeros(6, *base.shape), base.new_zeros(4, *base.shape)
    medians = fill_unknown(*references.year_medians)
    level, earlier_level = base.abs() + offset, medians.abs() + offset
    ratios, is_known = _split_known(((references.years - medians) / earlier_level).clamp_(-1, 1))
    network = _pool_locations(ratios, earlier_level.nan_to_num() * is_known)
    # A holiday has its own profile on any weekday, so an unusual day offers its readings.
    whole_day, (low, high) = (
        references.year_deviations.nan_to_num().clamp(-1, 1),
        UNUSUAL_DEVIATIONS,
    )
    growth = (level / earlier_level[0]).clamp_(0.5, 2)
    unusual = (references.years * growth - base) * ((whole_day.abs() - low) / (high - low)).clamp(
        0, 1
    )
    features = torch.cat([3 * network, 4 * whole_day.expand_as(network)])
    return torch.cat([ratios * level, network * level, unusual]), features


def _pool_locations(ratios: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of `ratios` [..., N, K] over N, at every location."""
    return (
        ((ratios * weights).sum(-2, True) / weights.sum(-2, True)).nan_to_num_().expand_as(ratios)
    )


def _compute_weighted_means(values: Tensor, weights: Tensor) -> Tensor:
    """Return H means of the known `values` [R, B, S, N, K], with `weights` [H, R, B, S]."""
    weights = weights.permute(2, 3, 0, 1).to(values.dtype)
    sums, counts = (weights @ x.flatten(3).permute(1, 2, 0, 3) for x in _split_known(values))
    return (sums / counts).permute(2, 0, 1, 3).unflatten(3, values.shape[3:])


def _split_known(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` with 0 for NaN, and a float mask, which is faster than a boolean one."""
    return values.nan_to_num(), torch.eq(values, values, out=torch.empty_like(values))
