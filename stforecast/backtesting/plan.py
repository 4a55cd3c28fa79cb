"""The origins of a backtest's windows, and the runs that train their models."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stforecast.config import Config
from stforecast.data.panel import Panel
from stforecast.data.splits import SplitSettings, count_targets, find_test_span
from stforecast.errors import UserError
from stforecast.runs.run import PreparedData, Run
from stforecast.settings import compute_hash

MAX_DEFAULT_WINDOWS = 20  # unless `split.test` is set
MAX_EXTRA_VALIDATION_SHARE = 0.25  # of the samples that training and validation divide


class Fold(NamedTuple):
    """Consecutive windows that one model forecasts. The run's test span starts with the first."""

    run: Run
    origins: np.ndarray


@dataclass(frozen=True)
class BacktestPlan:
    config: Config
    folds: list[Fold]
    stride: int

    @property
    def origins(self) -> np.ndarray:
        return np.concatenate([fold.origins for fold in self.folds])

    @property
    def id(self) -> str:
        folds = [(fold.run.id, fold.origins.tolist()) for fold in self.folds]
        return compute_hash(self.config.name, folds)


def plan_backtest(config: Config, dataset: PreparedData) -> BacktestPlan:
    """Return the windows that have an observed target, grouped into folds.

    Raises:
        UserError: The data is too short for the windows, or does not suit the model.
    """
    panel, horizon, settings = dataset.panel, config.horizon, config.backtest
    observed_steps, stride = panel.find_observed_steps(), settings.stride or horizon
    stop = int(observed_steps[-1]) + 1
    window_count = settings.windows or _count_default_windows(config, panel, stride)
    first_origin = stop - 1 - horizon - (window_count - 1) * stride
    if (step_count := np.searchsorted(observed_steps, first_origin + 1)) <= 2 * horizon:
        raise UserError(
            f"Too little data: {window_count} window(s) with a horizon of {horizon} and a stride "
            f"of {stride} leave {step_count} of the {len(observed_steps)} steps with readings, and "
            f"training and validation need {2 * horizon + 1}. Give more data, or reduce "
            "backtest.windows, backtest.stride or `horizon`."
        )
    origins = first_origin + stride * np.arange(window_count)
    origins = origins[count_targets(panel, horizon, dataset.targets)[origins] > 0]
    if not len(origins):
        raise UserError(
            "No window has a reading of data.target. Set data.end to the last day that has one."
        )
    fold_size, folds = settings.refit_every or len(origins), []
    groups = np.split(origins, range(fold_size, len(origins), fold_size))
    for number, fold_origins in enumerate(groups, 1):
        split = _create_split(config, panel, observed_steps, int(fold_origins[0]) + 1)
        label = config.name + f", fold {number}/{len(groups)}" * (len(groups) > 1)
        fold_config = config.model_copy(update={"split": split})
        folds.append(Fold(dataset.create_run(fold_config, label, is_backtest=True), fold_origins))
    return BacktestPlan(config, folds, stride)


def _count_default_windows(config: Config, panel: Panel, stride: int) -> int:
    count = max(1, (len(find_test_span(panel, config.split)) - config.horizon) // stride + 1)
    return count if "test" in config.split.model_fields_set else min(count, MAX_DEFAULT_WINDOWS)


def _create_split(
    config: Config, panel: Panel, observed_steps: np.ndarray, test_start: int
) -> SplitSettings:
    """Return the split of a fold. Nothing from `test_start` on decides its validation span."""
    validation, horizon, interval = config.split.validation, config.horizon, panel.timeline.interval
    if isinstance(validation, float):
        earlier_steps = observed_steps[observed_steps < test_start]
        step_count = max(1, round(validation * len(earlier_steps)))
        if "validation" not in config.split.model_fields_set:
            spare_count = int(MAX_EXTRA_VALIDATION_SHARE * (len(earlier_steps) - 2 * horizon))
            step_count = max(step_count, horizon + min(horizon, spare_count))
        validation = (test_start - int(earlier_steps[-step_count])) * interval
    test = (int(observed_steps[-1]) + 1 - test_start) * interval
    return SplitSettings(validation=validation, test=test)
