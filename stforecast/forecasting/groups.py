"""The forecast of each group, from the forecasts that its members are served."""

from collections.abc import Sequence

import numpy as np
import torch

from stforecast.evaluation.calibrated_model import GroupCalibration
from stforecast.evaluation.groups import GroupAggregator
from stforecast.forecasting.forecast import Forecast, ForecastPart
from stforecast.models.base import Forecaster

GROUP_SOURCES = ("group", "group_with_fallbacks")


def predict_groups(
    calibrated: GroupCalibration, model: Forecaster, parts: Sequence[ForecastPart], slot: np.ndarray
) -> ForecastPart:
    """Aggregate the members' forecasts. A group without any has no forecast.

    Args:
        calibrated: The groups, and the factors of their offsets.
        model: Has the task and the floor.
        parts: The forecasts of locations. At most one mask selects each location and channel.
        slot: [Q], the targets' indices within the day.
    """
    groups = calibrated.groups
    aggregator = GroupAggregator(groups, [id_ for part in parts for id_ in part.ids])
    members = Forecast(
        *(np.concatenate(x, -2) for x in zip(*(p.forecast for p in parts), strict=True))
    )
    mask = torch.from_numpy(np.concatenate([part.mask for part in parts]))
    values, quantiles = torch.from_numpy(members.value), torch.from_numpy(members.quantiles)
    value = aggregator.aggregate_values(values, mask)
    offsets = aggregator.aggregate_offsets(quantiles - values, mask)
    calibrated.calibration.scale_offsets(offsets[:, None], torch.from_numpy(slot)[None], model.task)
    quantiles = (value + offsets).maximum(model.scaler.floor[model.targets])
    has_fallback = aggregator.sum_members(torch.from_numpy(members.source != "model") & mask) > 0
    source = np.array(GROUP_SOURCES)[has_fallback.long().numpy()]
    forecast = Forecast(value.numpy(), quantiles.numpy(), source)
    return ForecastPart(
        forecast, [group.name for group in groups], (aggregator.sum_members(mask) > 0).numpy()
    )
