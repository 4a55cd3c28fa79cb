"""Alerts for readings that leave their calibrated range. In shapes, K counts target channels.

An alert opens when a series has been on one side of the model's interval for a while, and is also
outside its usual range. It closes when the series returns to that range, or most of the way to it.
The model alone could not close it, because its later forecasts follow the unusual readings.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from stforecast.data.panel import Panel
from stforecast.data.rolling_means import sum_on_demand
from stforecast.evaluation.calibrated_model import CalibratedModel
from stforecast.evaluation.evaluator import Evaluator
from stforecast.evaluation.levels import get_interval_quantiles, interpolate_quantiles
from stforecast.faults.rules import Flag
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.forecast import Forecast
from stforecast.forecasting.history import find_untrained
from stforecast.forecasting.predict import CPU, DetailedForecast

MODEL_LEVEL, USUAL_LEVEL = 99, 80  # percent
MAX_BATCH_SERIES = 2048
MAX_CATCH_UP = timedelta(hours=1)  # of unseen readings, as after a restart


class AlertRule(NamedTuple):
    """benchmarks/unusual_traffic.py selects the defaults on validation data."""

    duration: timedelta = timedelta(minutes=30)  # of consecutive readings outside the interval
    margin: float = 1  # multiplies the distance from the forecast to the interval's bound

    def count_steps(self, bundle: Bundle) -> int:
        return int(np.clip(self.duration // bundle.panel.interval, 1, bundle.task.horizon))


class ExpectedRange(NamedTuple):
    """A forecast and its interval, each [Q, N, K]."""

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def from_forecast(cls, forecast: Forecast, level: int, step_count: int) -> Self:
        knots = torch.from_numpy(forecast.quantiles[:, :step_count])
        lower, upper = interpolate_quantiles(knots, get_interval_quantiles(level)).numpy()
        return cls(forecast.value[:step_count].copy(), lower, upper)

    def compute_sides(self, readings: np.ndarray, margin: float = 1) -> np.ndarray:
        """Return -1 below and 1 above the interval for the first steps' `readings`, or else 0."""
        value, lower, upper = (array[: len(readings)] for array in self)
        errors = readings - value
        is_above = (errors > margin * (upper - value)) & (errors > 0)
        is_below = (errors < margin * (lower - value)) & (errors < 0)
        return is_above.astype(np.int8) - is_below


class StepEvidence(NamedTuple):
    """All that decides the alerts of one step. The ranges are from the origin before `readings`."""

    readings: np.ndarray  # [steps, N, K] up to that step; NaN if missing or excluded
    is_excluded: np.ndarray  # [steps, N, K], by a sensor fault or an announced event
    forecast: ExpectedRange
    usual: ExpectedRange
    start_seconds: int  # of the first of `readings`


@dataclass(frozen=True)
class Episodes:
    """The open alert of each series. All arrays are [N, K]."""

    sides: np.ndarray  # 0 without an alert
    start_seconds: np.ndarray
    observed: np.ndarray  # the reading that opened it
    expected: np.ndarray  # the forecast of that reading

    @classmethod
    def create_empty(cls, bundle: Bundle) -> Self:
        shape = bundle.task.locations, len(bundle.task.targets)
        return cls(np.zeros(shape, np.int8), np.zeros(shape, np.int64), *np.zeros((2, *shape)))

    def advance(self, evidence: StepEvidence, margin: float) -> "Episodes":
        readings = evidence.readings
        usual_sides = evidence.usual.compute_sides(readings)[-1]
        is_outside = (evidence.forecast.compute_sides(readings, margin) == usual_sides).all(0)
        forecast, usual = (x.value[len(readings) - 1] for x in (evidence.forecast, evidence.usual))
        deviation = np.abs(readings[-1] - usual)
        is_open = (usual_sides == self.sides) & (deviation >= np.abs(readings[-1] - self.observed))
        is_open |= np.isnan(readings[-1])
        sides = self.sides * (is_open & ~evidence.is_excluded[-1])
        is_recovery = deviation < np.abs(forecast - usual)
        is_new = is_outside & ~is_recovery & (sides == 0) & (usual_sides != 0)
        return Episodes(
            np.where(is_new, usual_sides, sides),
            np.where(is_new, evidence.start_seconds, self.start_seconds),
            np.where(is_new, readings[-1], self.observed),
            np.where(is_new, forecast, self.expected),
        )


RangePair = tuple[ExpectedRange, ExpectedRange]  # the model's and the usual one


class ServedRanges:
    """The ranges of the latest served forecasts, so that the models run once for each origin."""

    def __init__(self) -> None:
        self._bundle: Bundle | None = None
        # By the origin's time in seconds: the readings up to it, and the ranges after it.
        self._entries: dict[int, tuple[np.ndarray, RangePair]] = {}

    def add_forecast(self, bundle: Bundle, forecast: DetailedForecast, window: int) -> None:
        panel = forecast.inputs
        first_time, time = panel.timeline.get_seconds(len(panel) - 1 - np.array([window, 0]))
        entries = self._entries if bundle is self._bundle else {}
        self._bundle = bundle
        self._entries = {key: entry for key, entry in entries.items() if first_time <= key < time}
        self._entries[time] = (
            _read_recent(bundle, panel, len(panel) - 1),
            (
                ExpectedRange.from_forecast(forecast.model_output, MODEL_LEVEL, window),
                ExpectedRange.from_forecast(forecast.fallback_output, USUAL_LEVEL, window),
            ),
        )

    def find_ranges(self, panel: Panel, origins: np.ndarray) -> dict[int, RangePair]:
        """Return the ranges by origin, except where its recent readings have changed since."""
        return {
            origin: entry[1]
            for origin, time in zip(origins, panel.timeline.get_seconds(origins), strict=True)
            if self._bundle
            and (entry := self._entries.get(time))
            and np.array_equal(entry[0], _read_recent(self._bundle, panel, origin), equal_nan=True)
        }


class UnusualTrafficTracker:
    """Keeps the episodes between forecasts, so that each step is evaluated about once."""

    def __init__(self, rule: AlertRule = AlertRule()) -> None:  # noqa: B008 (immutable)
        self._rule, self._series_key = rule, tuple[object, ...]()
        # After the last two steps, by their start. The last step's readings may yet be completed.
        self._history: dict[int, Episodes] = {}
        self._last_readings, self._served_ranges = np.zeros(0), ServedRanges()

    def update_alerts(self, bundle: Bundle, forecast: DetailedForecast) -> pa.Table:
        """Evaluate the new steps of the inputs of `forecast`, which is from `bundle`.

        Returns:
            The open alerts, with the columns location, channel, start, observed and expected.
        """
        panel, window = forecast.inputs, self._rule.count_steps(bundle)
        self._served_ranges.add_forecast(bundle, forecast, window)
        series_key = panel.locations, panel.channels, bundle.task.targets, panel.timeline.interval
        if series_key != self._series_key:
            self._series_key, self._history = series_key, {}
        step_count = max(MAX_CATCH_UP // panel.timeline.interval, 2 * window)
        steps = np.arange(max(window, len(panel) - step_count), len(panel))
        seconds = panel.timeline.get_seconds(steps).tolist()
        history = {time: x for time, x in self._history.items() if seconds and time < seconds[-1]}
        if history and max(history) == max(self._history) and max(history) in seconds:
            readings = panel.values[steps[seconds.index(max(history))]]
            if not np.array_equal(readings, self._last_readings, equal_nan=True):
                del history[max(history)]
        last_time = max(history, default=None)
        episodes = Episodes.create_empty(bundle) if last_time is None else history[last_time]
        if last_time is not None:
            steps = steps[np.array(seconds) > last_time]
        times = panel.timeline.get_seconds(steps).tolist()
        flags, ranges = (
            forecast.faults.flags,
            self._served_ranges.find_ranges(panel, steps - window),
        )
        with sum_on_demand():
            evidence_by_step = iter_evidence(bundle, panel, flags, steps, window, ranges)
            for time, evidence in zip(times, evidence_by_step, strict=True):
                history[time] = episodes = episodes.advance(evidence, self._rule.margin)
        self._history = dict(sorted(history.items())[-2:])
        self._last_readings = panel.values[-1].copy()
        locations, targets = np.nonzero(episodes.sides)
        columns = {
            "location": pa.array(panel.locations).take(locations),
            "channel": pa.array(panel.channels).take(np.array(bundle.task.targets)[targets]),
            "start": pa.array(
                1000 * episodes.start_seconds[locations, targets], pa.timestamp("ms", "UTC")
            ),
            "observed": episodes.observed[locations, targets],
            "expected": episodes.expected[locations, targets],
        }
        return pa.table(columns)


def iter_evidence(
    bundle: Bundle,
    panel: Panel,
    flags: np.ndarray,
    steps: np.ndarray,
    window: int,
    known_ranges: Mapping[int, RangePair],
) -> Iterator[StepEvidence]:
    """Yield the evidence of each of `steps`, from the `window` readings that end with it.

    `panel` is aligned to `bundle`, and lacks the withheld readings. `flags` end at its last step.
    The models run for each origin that is not in `known_ranges`.
    """
    targets, is_untrained = bundle.task.targets, find_untrained(bundle)
    origins = steps - window
    new_origins = origins[~np.isin(origins, list(known_ranges))]
    forecasts = (
        forecast
        for model, model_origins in bundle.split_origins(panel.timeline, new_origins)
        for forecast in _iter_ranges(model, panel, model_origins, MODEL_LEVEL)
    )
    usual_ranges = _iter_ranges(bundle.fallback, panel, new_origins, USUAL_LEVEL)
    for origin in origins:
        forecast, usual = known_ranges.get(origin) or (next(forecasts), next(usual_ranges))
        rows = np.arange(origin + 1, origin + 1 + window)
        is_excluded = flags[rows - len(panel)][..., targets] >= Flag.NEW_LEVEL
        is_excluded |= panel.find_announced(rows)[..., None] | is_untrained
        is_usable = panel.observed[rows][..., targets] & ~is_excluded
        readings = np.where(is_usable, panel.values[rows][..., targets], np.nan)
        (start_seconds,) = panel.timeline.get_seconds(rows[:1])
        yield StepEvidence(readings, is_excluded, forecast, usual, start_seconds)


def _read_recent(bundle: Bundle, panel: Panel, origin: int) -> np.ndarray:
    """Return a copy of the model's recent steps up to `origin`, with NaN for a missing reading."""
    steps = slice(max(0, origin + 1 - bundle.primary.model.lags.recent), origin + 1)
    return np.where(panel.observed[steps], panel.values[steps], np.nan)


def _iter_ranges(
    calibrated: CalibratedModel, panel: Panel, origins: np.ndarray, level: int
) -> Iterator[ExpectedRange]:
    evaluator = Evaluator(calibrated.model.eval(), panel, CPU)
    batch_size = max(1, MAX_BATCH_SERIES // len(panel.locations))
    for start in range(0, len(origins), batch_size):
        prediction = evaluator.compute_prediction(origins[start : start + batch_size])
        evaluator.clear_cache()
        value, offsets = prediction.value, calibrated.compute_offsets(prediction)
        lower, upper = value + interpolate_quantiles(offsets, get_interval_quantiles(level))
        yield from map(ExpectedRange, value.numpy(), lower.numpy(), upper.numpy())
