"""An estimate of the time to score a pretrained model, which may be hours on a CPU."""

import logging
import time

import numpy as np

from stforecast.evaluation.evaluator import Evaluator

logger = logging.getLogger(__name__)

LONG_SCORING_SECONDS = 1800
REMEDY = (
    " To shorten it, use a GPU, a shorter model.history or `split`, a Chronos-Bolt checkpoint, "
    "or `stforecast backtest`."
)


def log_scoring_cost(label: str, evaluator: Evaluator, origins: np.ndarray) -> None:
    """Time the forecast from the last of `origins`, which the model caches, and extrapolate."""
    task, start_time = evaluator.model.task, time.perf_counter()
    evaluator.compute_prediction(origins[-1:])
    seconds = (time.perf_counter() - start_time) * len(origins) / evaluator.runtime.workers
    duration = f"{seconds / 3600:.1f} h" if seconds > 3600 else f"{max(1, seconds / 60):.0f} min"
    logger.info(
        f"{label}: forecasting {task.locations * len(task.targets):,} series from "
        f"{len(origins):,} origins, which may take {duration}."
        + REMEDY
        * (seconds > LONG_SCORING_SECONDS)
    )
