"""The forecast from one origin, as arrays and as rows. In shapes, G is the number of KNOTS."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from stforecast.data.panel import Panel
from stforecast.evaluation.levels import interpolate_quantiles


class Forecast(NamedTuple):
    """Of S series, which are locations or groups."""

    value: np.ndarray  # [Q, S, K]
    quantiles: np.ndarray  # [G, Q, S, K], NaN without an interval
    source: np.ndarray  # [Q, S, K]

    def replace_where(self, mask: np.ndarray, other: "Forecast") -> "Forecast":
        if not mask.any():
            return self
        return Forecast(*(np.where(mask, *pair) for pair in zip(other, self, strict=True)))


class ForecastPart(NamedTuple):
    forecast: Forecast
    ids: Sequence[str]  # [S]
    mask: np.ndarray  # [S, K], true where the forecast is used


def select_horizon(rows: pa.Table, horizon: int, is_explicit: bool) -> pa.Table:
    """Return the first `horizon` steps if the config sets it explicitly, and else all rows."""
    return rows.filter(pc.less_equal(rows["step"], horizon)) if is_explicit else rows


def build_rows(
    part: ForecastPart,
    panel: Panel,
    targets: tuple[int, ...],
    quantile_columns: Mapping[str, float],
    in_sample: bool,
) -> pa.Table:
    """Return a row for each step of each series and channel in `part.mask`.

    Args:
        part: The forecast.
        panel: Its last step is the origin.
        targets: The indices of the K channels.
        quantile_columns: The quantile of each column: `lower`, `upper` and then any others.
        in_sample: The value of that column.
    """
    forecast, horizon = part.forecast, len(part.forecast.value)
    series, channel, step = np.nonzero(part.mask[..., None].repeat(horizon, axis=2))
    step_indices = len(panel) - 1 + np.arange(horizon + 1)  # the origin, then the targets
    timestamps = pa.array(panel.timeline.get_timestamps(step_indices).as_unit("ms"))

    cells = np.ravel_multi_index((step, series, channel), forecast.value.shape)

    def select_numbers(array: np.ndarray) -> pa.Array:
        numbers = array.take(cells).astype(np.float64)
        is_unknown = np.isnan(numbers)
        return pa.array(numbers, mask=is_unknown if is_unknown.any() else None)

    knots = torch.from_numpy(forecast.quantiles)
    quantiles = interpolate_quantiles(knots, list(quantile_columns.values())).numpy()
    numbers = dict(zip(quantile_columns, map(select_numbers, quantiles), strict=True))
    columns = {
        "origin": timestamps.take(np.zeros_like(step)),
        "time": timestamps.take(step + 1),
        "step": step + 1,
        "location": pa.array(part.ids, pa.string()).take(series),
        "channel": pa.array(panel.channels).take(np.array(targets)[channel]),
        "value": select_numbers(forecast.value),
        "lower": numbers.pop("lower"),
        "upper": numbers.pop("upper"),
        "source": pa.array(forecast.source[step, series, channel], pa.string()),
        "in_sample": pa.repeat(in_sample, len(step)),
    }
    return pa.table(columns | numbers)
