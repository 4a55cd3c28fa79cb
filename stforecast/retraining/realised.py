"""Published forecasts, scored against the readings that arrived later."""

import numpy as np
import pandas as pd
import torch

from stforecast.data.panel import Panel
from stforecast.evaluation.levels import CRPS_QUANTILES, format_quantile_column
from stforecast.evaluation.metrics import ErrorSums
from stforecast.forecasting.pointer import Pointer
from stforecast.storage import Store
from stforecast.storage.tables import Row, build_table, read_partition, write_table


def score_published(store: Store, pointer: Pointer, panel: Panel) -> None:
    """Update the `realised` table. A forecast is rescored when its readings have changed."""
    for key in pointer.forecast_keys:
        rows = _score_forecast(read_partition(store, "forecasts", key).to_pandas(), panel)
        table = build_table("realised", rows)
        if rows and not table.equals(read_partition(store, "realised", key)):
            write_table(store, "realised", key, table)


def _score_forecast(forecast: pd.DataFrame, panel: Panel) -> list[Row]:
    elapsed = forecast.time.dt.tz_localize(None) - panel.timeline.start
    step = (elapsed // panel.timeline.interval).to_numpy()
    location = pd.Index(panel.locations).get_indexer(forecast.location)
    channel = pd.Index(panel.channels).get_indexer(forecast.channel)
    in_panel = (step >= 0) & (step < len(panel)) & (location >= 0) & (channel >= 0)
    if not in_panel.any():
        return []
    forecast, indices = forecast[in_panel], (step[in_panel], location[in_panel], channel[in_panel])
    target, channel_names = pd.factorize(forecast.channel)

    def scatter_values(values: np.ndarray) -> torch.Tensor:
        """Return one value for each row of `forecast` as a tensor [1, Q, N, K]."""
        array = np.zeros(
            (1, forecast.step.max(), len(panel.locations), len(channel_names)), values.dtype
        )
        array[0, forecast.step - 1, indices[1], target] = values
        return torch.from_numpy(array)

    value = scatter_values(forecast["value"].to_numpy())
    deciles = [format_quantile_column(quantile) for quantile in CRPS_QUANTILES]
    quantiles = forecast.reindex(columns=["lower", "upper", *deciles]).astype(float)
    offsets = torch.stack([scatter_values(x) - value for x in quantiles.to_numpy().T])
    errors = ErrorSums.from_forecasts(
        value,
        scatter_values(panel.values[indices]),
        scatter_values(panel.observed[indices]),
        offsets,
    )
    if quantiles[deciles].isna().all(axis=None):  # an earlier release published it
        errors = errors.drop_crps()
    keys = forecast.iloc[0][["name", "run", "origin", "simulated"]].to_dict()
    return [keys | row for row in errors.iter_rows(list(channel_names))]
