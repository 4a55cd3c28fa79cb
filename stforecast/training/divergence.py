"""Detection of diverged runs, and of runs without a usable epoch."""

import numpy as np
import torch
from torch import Tensor

from stforecast.errors import DivergedError
from stforecast.evaluation.evaluator import DIVERGENCE_REMEDY, Evaluator
from stforecast.training.checkpoint import TrainingState

MAX_ERROR_RATIO = 1.5  # of a validation error to that of earlier weights
POOR_ERROR_RATIO = 0.9  # of a validation error to last_value's, above which a run is diagnosed
PROBE_ORIGINS = 16  # whose forecasts must differ
MIN_SPREAD = 1e-5  # between them, in z-scores; less is rounding


def describe_error_growth(state: TrainingState) -> str | None:
    """Return a message if the last epoch's validation error is far above the best one's."""
    best, last = state.get_score(state.best_epoch), state.get_score(state.history[-1])
    if last <= MAX_ERROR_RATIO * best:
        return None
    return (
        f"Validation {state.metric.upper()} rose from {best:.5g} to {last:.5g} by epoch "
        f"{len(state.history)}: {DIVERGENCE_REMEDY}"
    )


def diagnose_poor_result(
    state: TrainingState,
    trained: Evaluator,
    initial: Evaluator,
    naive: Evaluator,
    origins: np.ndarray,
) -> str | None:
    """For a run that barely beats the last value, return a message if its error once exploded.

    Every worker must call this.

    Args:
        state: After the last epoch.
        trained: With the best epoch's weights.
        initial: With the weights before training.
        naive: The last value.
        origins: Of the validation span.

    Raises:
        DivergedError: The best epoch is far worse than no training, or ignores its input.
    """
    # A model that starts at the last value can lose that lead in a few steps without diverging.
    reference = max(
        initial.compute_errors(origins).compute_metrics()[state.metric],
        _score_training_mean(naive, origins, state.metric),
    )
    best, worst = state.get_score(state.best_epoch), max(map(state.get_score, state.history))
    summary = f"Validation {state.metric.upper()} is at most {reference:.5g} without training"
    if best > MAX_ERROR_RATIO * reference:
        raise DivergedError(
            f"No epoch is usable. {summary}, and at best {best:.5g} with it: {DIVERGENCE_REMEDY}"
        )
    if _is_collapsed(trained, naive, origins[:: max(1, len(origins) // PROBE_ORIGINS)]):
        raise DivergedError(
            "No epoch is usable. The forecasts are constant, or the latest reading plus a "
            f"constant: {DIVERGENCE_REMEDY}"
        )
    if worst > MAX_ERROR_RATIO * reference:
        return f"{summary}, rose to {worst:.5g}, and did not recover: {DIVERGENCE_REMEDY}"
    return None


def _score_training_mean(evaluator: Evaluator, origins: np.ndarray, metric: str) -> float:
    """Return the `metric`, mae or rmse, of always forecasting each channel's training mean."""
    mean, power = evaluator.model.scaler.mean[evaluator.model.targets], 2 if metric == "rmse" else 1

    def sum_errors(_: Tensor, target: Tensor) -> Tensor:
        errors = (target - mean).abs().flatten(1) ** power
        return torch.stack([errors.nansum(1), (~errors.isnan()).sum(1)], 1)

    total, count = evaluator.map_forecasts(origins, (2,), sum_errors).double().sum(0).tolist()
    return (total / count) ** (1 / power)


def _is_collapsed(trained: Evaluator, naive: Evaluator, origins: np.ndarray) -> bool:
    """Whether no forecast, or no forecast's change from the last value, differs between origins."""
    model, task = trained.model, trained.model.task
    shape = (task.horizon, task.locations, len(task.targets))
    forecasts, last_values = (
        evaluator.map_forecasts(origins, shape, lambda forecast, _: forecast)
        for evaluator in (trained, naive)
    )
    if (last_values == last_values[0]).all():  # then a constant is the right forecast
        return False
    floor, std = (x[model.targets].cpu() for x in (model.scaler.floor, model.scaler.std))
    unclamped = (forecasts > floor).all(0)
    spreads = [(x.amax(0) - x.amin(0)) / std for x in (forecasts, forecasts - last_values)]
    return any(x.numel() and x.max() < MIN_SPREAD for x in (spreads[0], spreads[1][unclamped]))
