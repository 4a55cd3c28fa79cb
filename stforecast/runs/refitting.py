"""The weights that a run serves after the end of its data."""

import logging
import math

from stforecast.data.panel import Panel
from stforecast.data.splits import count_targets, select_origins
from stforecast.errors import DivergedError
from stforecast.evaluation.evaluator import Evaluator, sample_origins
from stforecast.models.base import Forecaster
from stforecast.runs.run import Run
from stforecast.training.checkpoint import TrainingState
from stforecast.training.refit import refit_model

logger = logging.getLogger(__name__)

MAX_ERROR_RATIO = 1.25  # of the refitted weights to the held-out ones, on data that only they saw
MAX_PROBE_TARGETS = 2**19


def refit_served_model(
    run: Run, held_out: Evaluator, panel: Panel, new_steps: range, state: TrainingState
) -> Forecaster | None:
    """Train a copy of the model further, or return None if that diverges. All workers call this.

    Args:
        run: Its `training.refit` is positive.
        held_out: Runs the selected weights on `panel`.
        panel: The readings, without faulty ones.
        new_steps: From the end of the training span to the end of the steps to train on.
        state: After the last epoch.
    """
    settings, task = run.config.training, held_out.model.task
    panel = panel.slice_before_step(new_steps.stop)
    counts = count_targets(panel, task.horizon, task.targets)
    origins = select_origins(range(new_steps.stop), task.horizon, counts)
    probe = sample_origins(select_origins(new_steps, task.horizon, counts), task, MAX_PROBE_TARGETS)
    epochs = state.history[: state.best_epoch.epoch]
    selected_steps = sum(math.ceil(epoch.samples / settings.batch_size) for epoch in epochs)
    try:
        model = refit_model(held_out, panel, settings, origins, selected_steps)
        refitted = Evaluator(model, panel, held_out.runtime, settings.precision)
        before, after = (
            x.compute_errors(probe).compute_metrics()[settings.metric] for x in (held_out, refitted)
        )
        if after <= MAX_ERROR_RATIO * before:
            return model
        cause = f"Its {settings.metric.upper()} rose from {before:.5g} to {after:.5g}."
    except DivergedError as error:
        cause = str(error)
    if held_out.runtime.is_rank_zero:
        logger.warning(
            f"{run.label}: training.refit diverged, so the held-out weights are served. {cause}"
        )
    return None
