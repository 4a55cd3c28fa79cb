"""The forecast after the latest step for every location, with its interval and its source."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from stforecast.data.panel import Panel, take_file_backed
from stforecast.data.rolling_means import sum_on_demand
from stforecast.evaluation.baselines import FALLBACK_SETTINGS
from stforecast.evaluation.calibrated_model import CalibratedModel, calibrate_model
from stforecast.evaluation.evaluator import Evaluator
from stforecast.evaluation.levels import (
    MEDIAN_KNOT,
    format_quantile_column,
    get_interval_quantiles,
    validate_quantiles,
)
from stforecast.faults.detection import FaultDetector, Faults, detect_faults
from stforecast.faults.profile import SensorProfile
from stforecast.faults.rules import Flag
from stforecast.faults.settings import FaultSettings
from stforecast.faults.withholding import withhold_readings
from stforecast.forecasting.alignment import align_to_bundle
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.covariates import find_unknown_covariates
from stforecast.forecasting.forecast import Forecast, ForecastPart, build_rows
from stforecast.forecasting.groups import predict_groups
from stforecast.forecasting.history import (
    detect_with_averages,
    find_changed_levels,
    find_first_recent_steps,
    find_untrained,
    get_profile,
    insert_averages,
)
from stforecast.ingest import IngestedData
from stforecast.ingest.names import format_names, match_ids
from stforecast.models.naive import RecentDays
from stforecast.runtime.process import Runtime

logger = logging.getLogger(__name__)

# Without a reading for this long, or for the model's history if longer, the fallback is used.
REPORTING_TIMEOUT = timedelta(hours=3)
CPU = Runtime(torch.device("cpu"))


class DetailedForecast(NamedTuple):
    """The panels are at the model's locations. They end at the origin, but may start apart."""

    rows: pa.Table
    faults: Faults
    inputs: Panel  # as the model has read them
    model_output: Forecast  # before any series is replaced
    fallback_output: Forecast


def predict_horizon(
    bundle: Bundle,
    data: IngestedData,
    level: int,
    settings: FaultSettings,
    quantiles: Iterable[float] = (),
) -> pa.Table:
    """Return a row for each location or group, channel and step, in the data's time zone.

    The columns end with `in_sample` and one for each of `quantiles`, such as `q10` for 0.1.

    Raises:
        UserError: The data does not match the model, or a whole channel is wrong.
    """
    return predict_with_faults(bundle, data, level, settings, quantiles).rows


def predict_with_faults(
    bundle: Bundle,
    data: IngestedData,
    level: int,
    settings: FaultSettings,
    quantiles: Iterable[float],
    detector: FaultDetector | None = None,
) -> DetailedForecast:
    """Return the rows of `predict_horizon`, and their inputs. `detector` only saves time."""
    columns = dict(zip(("lower", "upper"), get_interval_quantiles(level), strict=True))
    columns |= {format_quantile_column(q): q for q in validate_quantiles(quantiles)}
    raw, new_panel = align_to_bundle(data, bundle, bundle.task.horizon)
    targets, profile = bundle.task.targets, get_profile(bundle, raw)
    faults = detect_with_averages(bundle, raw, profile, settings, detector)
    flags = faults.flags[-len(raw) :]
    _log_faults(raw, flags)
    clean, latest_flags = withhold_readings(raw, flags), flags[-1][:, targets]
    first_steps = find_first_recent_steps(clean, targets)
    panel, is_filled = insert_averages(bundle, clean, profile, first_steps, settings)

    served = bundle.get_served_model(raw)
    lags, floor = served.model.lags, served.model.scaler.floor[list(targets)].numpy()
    reach = max(lags.recent, *lags.spans, lags.max_days * bundle.task.slots_per_day)
    if lags.references and lags.references.year and len(raw) < 365 * bundle.task.slots_per_day:
        logger.warning(
            "The input is shorter than a year, so the forecast lacks the previous year's holidays "
            f"and seasons. Run {bundle.run_id} reads the last {lags.max_days} days"
        )
    forecast = model_output = _run_model(served, panel, "model")
    fallback = _run_model(bundle.fallback, panel, FALLBACK_SETTINGS.kind)
    if (reads_averages := is_filled & (len(raw) - first_steps < reach)).any():
        forecast = forecast.replace_where(
            reads_averages, _widen_intervals(forecast, fallback, floor)
        )
    assumed = forecast._replace(source=np.array("model_without_covariates"))
    forecast = forecast.replace_where(find_unknown_covariates(raw, bundle)[..., None], assumed)
    recent_count = max(lags.recent, REPORTING_TIMEOUT // panel.timeline.interval, 1)
    recent_steps = np.arange(len(raw))[-recent_count:]
    is_silent = ~(clean.observed[recent_steps] | raw.find_announced(recent_steps)[..., None]).any(0)
    is_broken = np.isin(latest_flags, (Flag.LEVEL_SHIFT, Flag.STUCK))
    forecast = forecast.replace_where(is_silent[:, targets] | is_broken, fallback)
    horizon_steps = len(raw) + np.arange(bundle.task.horizon)
    unknown = Forecast(forecast.value, *map(np.array, (np.nan, "never_observed")))
    forecast = forecast.replace_where(
        profile.find_unobserved(raw, horizon_steps)[..., targets], unknown
    )

    # The model knows neither a location without training readings, nor one at a new level.
    is_new = find_untrained(bundle) | (latest_flags == Flag.NEW_LEVEL)
    if settings.enabled:
        is_new |= find_changed_levels(bundle, clean, profile)
    is_present = match_ids(panel.locations, data.panel.locations) >= 0
    if data.provenance.fills_zeros:
        is_present = ~np.isin(panel.locations, data.provenance.retired_ids)
    parts = [ForecastPart(forecast, panel.locations, is_present[:, None] & ~is_new)]
    changed = is_new.any(1)
    requests = [(_select_new_levels(raw, flags, changed), is_new[changed])] if changed.any() else []
    if new_panel.locations:
        new_faults = detect_faults(new_panel, SensorProfile.from_panel(new_panel), settings)
        requests.insert(0, (new_faults.withhold(), np.True_))
    for subset, requested in requests:
        if (mask := subset.observed.any(axis=0)[:, targets] & requested).any():
            parts.append(ForecastPart(_run_recent_days(bundle, subset), subset.locations, mask))
    if served.groups:
        # A member that is absent from the input still has traffic, so its fallback is included.
        is_counted = ~np.isin(panel.locations, data.provenance.retired_ids)[:, None] & ~is_new
        members = [parts[0]._replace(mask=is_counted), *parts[1:]]
        _, slot = raw.timeline.get_calendar(horizon_steps)
        parts.append(predict_groups(served.groups, served.model, members, slot))
    in_sample = bundle.is_in_sample(raw.timeline, len(raw) - 1)
    tables = (build_rows(part, raw, targets, columns, in_sample) for part in parts)
    return DetailedForecast(pa.concat_tables(tables), faults, panel, model_output, fallback)


def _log_faults(panel: Panel, flags: np.ndarray) -> None:
    for flag in (flag for flag in Flag if flag >= Flag.SPIKE):
        if ids := list(compress(panel.locations, (flags[-1] == flag).any(1))):
            kind = flag.name.lower()
            logger.warning(f"The latest reading is withheld ({kind}) at {format_names(ids)}")


def _widen_intervals(forecast: Forecast, fallback: Forecast, floor: np.ndarray) -> Forecast:
    """The model's residuals assume real history, so also cover those of the averages alone."""
    other = np.maximum(fallback.quantiles - fallback.value + forecast.value, floor)
    lower, upper = np.fmin(forecast.quantiles, other), np.fmax(forecast.quantiles, other)
    quantiles = np.concatenate([lower[:MEDIAN_KNOT], upper[MEDIAN_KNOT:]])
    return Forecast(forecast.value, quantiles, np.array("model_with_averages"))


def _select_new_levels(raw: Panel, flags: np.ndarray, mask: np.ndarray) -> Panel:
    """Select locations. One at an accepted new level has exactly its readings at that level."""
    flags = take_file_backed(flags, np.flatnonzero(mask), axis=1)
    for location, channel in np.argwhere(flags[-1] == Flag.NEW_LEVEL):
        series = flags[:, location, channel]
        is_in_episode = np.logical_and.accumulate(series[::-1] >= Flag.NEW_LEVEL)[::-1]
        series[:] = np.where(is_in_episode & (series != Flag.INVALID), Flag.NONE, Flag.INVALID)
    return withhold_readings(raw.select_locations(mask), flags)


def _run_model(calibrated: CalibratedModel, panel: Panel, source: str) -> Forecast:
    model = calibrated.model.eval()
    with sum_on_demand():
        evaluator = Evaluator(model, panel, CPU)
    prediction = evaluator.compute_prediction(np.array([len(panel) - 1]))
    (value,), offsets = prediction.value, calibrated.compute_offsets(prediction)[:, 0]
    quantiles = (value + offsets).maximum(model.scaler.floor[model.targets])
    return Forecast(value.numpy(), quantiles.numpy(), np.full(value.shape, source))


def _run_recent_days(bundle: Bundle, panel: Panel) -> Forecast:
    """Forecast from each location's own recent days, calibrated on the last day."""
    task = replace(bundle.task, locations=len(panel.locations), grid=None)
    model = RecentDays(task)
    model.scaler.load_state_dict(bundle.primary.model.scaler.state_dict())
    model.scaler.mean.fill_(torch.nan)  # before its first reading, a location has no forecast
    evaluator = Evaluator(model, panel, CPU)
    origins = np.arange(len(panel) - task.horizon)[-max(task.slots_per_day, 100) :]
    (masks,) = model.get_day_masks(evaluator.loader.load_inputs(np.array([len(panel) - 1]))).numpy()
    source = np.select([masks[0], masks.any(0)], ["last_week", "last_day"], "last_value")
    return _run_model(calibrate_model(evaluator, origins), panel, "")._replace(source=source)
