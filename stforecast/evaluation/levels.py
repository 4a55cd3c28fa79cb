"""The coverage levels of intervals, and the levels of the quantiles that a user may request."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Real

import torch
from torch import Tensor

from stforecast.errors import UserError
from stforecast.models.quantiles import resample_quantiles

LEVELS = (50, 80, 90, 95, 99)  # percent
DEFAULT_LEVEL = 90
MIN_QUANTILE, MAX_QUANTILE = 0.005, 0.995
CRPS_QUANTILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_LOWER_KNOTS = (MIN_QUANTILE, 0.025, 0.05, 0.1, 0.2, 0.25, 0.3, 0.4)
# The quantiles that are calibrated: the bounds of LEVELS, and CRPS_QUANTILES. G counts them.
KNOTS = (*_LOWER_KNOTS, 0.5, *(round(1 - knot, 3) for knot in reversed(_LOWER_KNOTS)))
MEDIAN_KNOT = len(_LOWER_KNOTS)
KNOT_LOGITS = torch.tensor(KNOTS).logit()


def get_interval_quantiles(level: int = DEFAULT_LEVEL) -> tuple[float, float]:
    """Return the quantiles that bound the interval, or raise UserError unless it is in LEVELS."""
    if level not in LEVELS:
        raise UserError(f"level: choose from {', '.join(map(str, LEVELS))}, not {level}.")
    return (100 - level) / 200, (100 + level) / 200


def validate_quantiles(quantiles: Iterable[float]) -> tuple[float, ...]:
    """Return the distinct `quantiles` in ascending order, or raise UserError for an invalid one."""
    is_collection = isinstance(quantiles, Iterable) and not isinstance(quantiles, str)
    values: list[object] = [*quantiles] if is_collection else [quantiles]
    valid = set()
    for value in values:
        if not (isinstance(value, Real) and MIN_QUANTILE <= float(value) <= MAX_QUANTILE):
            raise UserError(
                f"quantiles: list numbers from {MIN_QUANTILE} to {MAX_QUANTILE}, such as 0.1, 0.5 "
                f"and 0.9, not {value!r}."
            )
        valid.add(round(float(value), 6))
    return tuple(sorted(valid))


def format_quantile_column(quantile: float) -> str:
    """Return the column name: q10 for 0.1, q5 for 0.05 and q97.5 for 0.975."""
    return f"q{(100 * Decimal(str(quantile))).normalize():f}"


def interpolate_quantiles(values: Tensor, quantiles: Sequence[float]) -> Tensor:
    """Return `values` [len(KNOTS), ...] at `quantiles`, [len(quantiles), ...]."""
    return resample_quantiles(values, KNOTS, quantiles)
