"""The rows of the `locations` and `examples` tables, which reports plot."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from stforecast.data.panel import Panel
from stforecast.evaluation.calibrated_model import CalibratedModel
from stforecast.evaluation.evaluator import Evaluator, Prediction
from stforecast.evaluation.levels import (
    DEFAULT_LEVEL,
    get_interval_quantiles,
    interpolate_quantiles,
)
from stforecast.evaluation.metrics import ErrorSums
from stforecast.storage.tables import Row

EXAMPLE_QUANTILES = (0.5, 0.1, 0.9)  # of the MAE, among the busier half of the locations
MIN_EXAMPLE_STEPS = 72  # if a day has fewer


def iter_location_rows(errors: ErrorSums, panel: Panel, targets: tuple[int, ...]) -> Iterator[Row]:
    counts, totals = errors.by_location[:2].cpu().numpy()
    for n, k in np.argwhere(counts).tolist():
        row = {"location": panel.locations[n], "channel": panel.channels[targets[k]]}
        if panel.grid:
            row["grid_row"], row["grid_column"] = divmod(n, panel.grid[1])
        if panel.coordinates is not None:
            row["latitude"], row["longitude"] = map(_replace_nan, panel.coordinates[n])
        yield row | {"mae": totals[n, k] / counts[n, k], "count": int(counts[n, k])}


def build_example_rows(
    evaluator: Evaluator,
    calibrated: CalibratedModel,
    errors: ErrorSums,
    panel: Panel,
    origins: np.ndarray,
    is_trained: np.ndarray,
) -> list[Row]:
    """Forecast the last day of `origins` a whole horizon ahead. Every worker must call this."""
    model, (counts, totals) = evaluator.model, errors.by_location[:2].cpu().numpy()
    if (counts * is_trained).any():  # the model serves only these
        counts = counts * is_trained
    k = int((counts.sum(0) > 0).argmax())
    channel, step = model.task.targets[k], model.task.horizon
    origins = origins[-max(MIN_EXAMPLE_STEPS, model.task.slots_per_day) :]
    scored = np.flatnonzero(counts[:, k])
    traffic = np.nansum(panel.values[origins + step, :, channel], axis=0)[scored]
    busier = scored[traffic >= np.median(traffic)]
    ranked = busier[np.argsort(totals[busier, k] / counts[busier, k])]
    indices = list(dict.fromkeys(int(ranked[int(q * len(ranked))]) for q in EXAMPLE_QUANTILES))

    def select_examples(prediction: Prediction, target: Tensor) -> Tensor:
        offsets = calibrated.compute_offsets(prediction)[:, :, -1, indices, k]
        truth, value = (x[:, -1, indices, k] for x in (target, prediction.value))
        bounds = value + interpolate_quantiles(offsets, get_interval_quantiles())
        return torch.stack([truth, value, *bounds], 2)

    tensors = evaluator.map_predictions(origins, (len(indices), 4), select_examples).unbind(2)
    names = ("truth", "value", "lower", "upper")
    columns = {name: tensor.tolist() for name, tensor in zip(names, tensors, strict=True)}
    constants = {"channel": panel.channels[channel], "step": step, "level": DEFAULT_LEVEL}
    constants["timezone"] = panel.timeline.timezone
    times = list(panel.timeline.get_timestamps(origins + step).to_pydatetime())
    return [
        constants
        | {"location": panel.locations[n], "time": time}
        | {name: _replace_nan(column[t][i]) for name, column in columns.items()}
        for i, n in enumerate(indices)
        for t, time in enumerate(times)
    ]


def _replace_nan(number: float) -> float | None:
    return None if np.isnan(number) else float(number)
