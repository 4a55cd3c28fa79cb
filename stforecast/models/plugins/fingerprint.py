"""A model's forecasts of fixed inputs, which show whether an edit has changed its function."""

import copy

import numpy as np
import torch
from torch import Tensor

from stforecast.data.panel import Panel, fill_gaps
from stforecast.data.snapshot import PanelMetadata
from stforecast.models.base import Forecaster

ORIGIN_COUNT = 7  # on different weekdays, at different times
MAX_VALUE_COUNT = 2**14
MISSING_FRACTION = 0.1
TOLERANCE = 1e-3  # in standard deviations of the readings; far above the rounding of float32


@torch.no_grad()
def compute_fingerprint(model: Forecaster, metadata: PanelMetadata) -> Tensor:
    """Return a sample of the model's forecasts of random readings, on a CPU, as z-scores.

    Bundles store the result, so the inputs must never change.
    """
    model, task, lags = copy.deepcopy(model).cpu().eval(), model.task, model.lags
    first_origin = lags.recent + max(lags.spans, default=0) + lags.max_days * task.slots_per_day
    stride = task.slots_per_day + task.slots_per_day // ORIGIN_COUNT
    origins = first_origin + stride * np.arange(ORIGIN_COUNT)
    step_count, mean, std = origins[-1] + 1, model.scaler.mean.numpy(), model.scaler.std.numpy()
    random = np.random.RandomState(0)  # unlike Generator, it has a frozen stream
    values = np.empty((step_count, task.locations, task.channels), np.float32)
    for row in values:
        row[:] = mean + std * random.uniform(-2, 3, row.shape)
        row[random.random_sample(row.shape) < MISSING_FRACTION] = np.nan
    fill_gaps(values, observed := ~np.isnan(values))
    weather = random.random_sample((step_count, task.weather)).astype(np.float32)
    names = metadata.locations, metadata.channels, metadata.weather
    panel = Panel(values, observed, weather, metadata.timeline, *names)
    model.effects = None  # they are not the plug-in's code, and the panel has no covariates
    loader, forecasts = model.create_loader(panel), []
    for origin in origins:
        covariates = random.random_sample((1, task.horizon, task.locations, task.covariates))
        batch = loader.load_inputs(origin[None])
        batch = batch._replace(future_covariates=torch.from_numpy(covariates).float())
        forecast = model.forward(batch).movedim(3, -1)
        forecasts.append(forecast / model.scaler.std[model.targets])
    flat = torch.cat(forecasts).flatten().float()
    return flat[random.randint(len(flat), size=min(len(flat), MAX_VALUE_COUNT))]


def matches_fingerprint(model: Forecaster, metadata: PanelMetadata, expected: Tensor) -> bool:
    """Return whether `compute_fingerprint` gives `expected`, except for rounding."""
    actual = compute_fingerprint(model, metadata)
    return actual.shape == expected.shape and torch.allclose(
        actual, expected, rtol=0, atol=TOLERANCE, equal_nan=True
    )
