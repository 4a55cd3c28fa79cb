"""Further training on all data, which gives the model that is served."""

import copy
import math

import numpy as np

from stforecast.data.panel import Panel
from stforecast.evaluation.evaluator import Evaluator
from stforecast.models.base import Forecaster
from stforecast.training.settings import TrainingSettings
from stforecast.training.trainer import Trainer

RATE_FACTOR = 0.3  # of `training.learning_rate`


def refit_model(
    selected: Evaluator,
    panel: Panel,
    settings: TrainingSettings,
    origins: np.ndarray,
    selected_steps: int,
) -> Forecaster:
    """Return a copy of a trained model, trained further. Every worker must call this.

    Args:
        selected: Has the weights that validation data selected. They are not changed.
        panel: The readings that the served model may learn from, without faulty ones.
        settings: The `training` section, whose `refit` is positive.
        origins: Of all samples that the served model may learn from, in chronological order.
        selected_steps: The number of optimiser steps up to the selected epoch.

    Raises:
        DivergedError: The loss or the forecasts are not finite.
    """
    sample_count = math.ceil(settings.refit * selected_steps) * settings.batch_size
    # The Trainer repeats the origins of short data, whose newest days matter most.
    epoch_size = sample_count * selected.loader.sampler.repeats
    changes = {"epochs": 1, "epoch_size": epoch_size, "max_steps": None, "schedule": "one_cycle"}
    settings = settings.model_copy(
        update=changes | {"learning_rate": RATE_FACTOR * settings.learning_rate}
    )
    # The probability of a sample grows linearly with time, which favours the unseen data.
    fractions = np.sqrt(np.random.default_rng(settings.seed).random(sample_count))
    samples = origins[(fractions * len(origins)).astype(int)]
    model = copy.deepcopy(selected.model)
    evaluator = Evaluator(model, panel, selected.runtime, settings.precision)
    for _ in Trainer(evaluator, settings, samples, origins[-1:]).run_epochs():
        pass
    return model
