"""A model's forecasts and errors on a panel, equal for any number of workers."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stforecast.data.batches import Batch, TargetBatch, Task
from stforecast.data.panel import Panel
from stforecast.errors import DivergedError
from stforecast.evaluation.levels import interpolate_quantiles
from stforecast.evaluation.metrics import SCORED_QUANTILES, ErrorSums
from stforecast.models.base import Forecaster
from stforecast.models.quantiles import MEDIAN_INDEX
from stforecast.runtime.process import Runtime
from stforecast.runtime.threads import adapt_thread_count

MAX_CACHED_VALUES = 2**24
MAX_QUANTILE_TARGETS = 2**23
MIN_SAMPLED_ORIGINS = 64
DIVERGENCE_REMEDY = (
    "training diverged. Lower training.learning_rate, and look for extreme readings in the data."
)


class Prediction(NamedTuple):
    """A model's output for one micro-batch, in original units."""

    origins: np.ndarray  # [B]
    inputs: Batch  # of the readings, it may have only the recent steps
    value: Tensor  # [B, Q, N, K], the point forecast as it is served
    quantiles: Tensor | None  # [B, Q, N, K, len(QUANTILE_LEVELS)], if the model has them


class Evaluator:
    """Runs one model on one panel. All workers call each method with the same `origins`.

    An origin is the index of the last time step that a forecast may read.

    Args:
        model: It is moved to the runtime's device.
        panel: The inputs and targets.
        runtime: This worker's device and rank.
        precision: auto, float32 or bfloat16.
    """

    def __init__(
        self, model: Forecaster, panel: Panel, runtime: Runtime, precision: str = "float32"
    ) -> None:
        self.model, self.runtime, self._precision = model.to(runtime.device), runtime, precision
        self.loader = model.create_loader(panel, runtime.device)
        self._cache: dict[bytes, Tensor] = {}  # the model's outputs, by their origins
        self._cached_count = 0

    def compute_errors(
        self,
        origins: np.ndarray,
        compute_offsets: Callable[[Prediction], Tensor] | None = None,
        location_mask: Tensor | None = None,
        by_origin: bool = False,
    ) -> ErrorSums:
        """Sum the errors over all workers.

        Args:
            origins: Shape [B].
            compute_offsets: Returns the offsets [G, b, Q, N, K] from a forecast to its quantiles at
                KNOTS. Beyond MAX_QUANTILE_TARGETS, coverage and CRPS use a sample of `origins`.
            location_mask: [N] or [N, K], true for the locations to score. By default, all.
            by_origin: Whether to fill `ErrorSums.by_origin`.

        Raises:
            DivergedError: A scored forecast is not finite.
        """
        task, runtime = self.model.task, self.runtime
        errors = ErrorSums.create_empty(
            task.horizon, task.locations, len(task.targets), runtime.device
        )
        step_count = origins.max(initial=0) + 1 if by_origin else 0
        origin_sums = errors.sums.new_zeros(3, step_count, len(task.targets))
        sample = sample_origins(origins, task, MAX_QUANTILE_TARGETS) if compute_offsets else origins
        for subset in (sample, origins[~np.isin(origins, sample)]):
            for prediction, (target, observed) in self.iter_predictions(subset):
                if location_mask is not None:
                    observed = observed & location_mask.to(runtime.device).reshape(
                        task.locations, -1
                    )
                offsets = None
                if compute_offsets and subset is sample:
                    offsets = interpolate_quantiles(compute_offsets(prediction), SCORED_QUANTILES)
                sums = ErrorSums.from_forecasts(prediction.value, target, observed, offsets)
                errors += sums if subset is sample else sums.drop_crps()
                if by_origin:
                    origin_sums[:, prediction.origins] = sums.by_origin
        errors = ErrorSums(*map(runtime.all_reduce, (errors.sums, errors.by_location)))
        require_finite(errors.sums, "The forecasts are")
        return replace(errors, by_origin=runtime.all_reduce(origin_sums)) if by_origin else errors

    def map_forecasts(
        self,
        origins: np.ndarray,
        shape: tuple[int, ...],
        function: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """Like `map_predictions`, for a `function` of the point forecasts and the targets."""
        return self.map_predictions(origins, shape, lambda x, target: function(x.value, target))

    def map_predictions(
        self,
        origins: np.ndarray,
        shape: tuple[int, ...],
        function: Callable[[Prediction, Tensor], Tensor],
    ) -> Tensor:
        """Apply `function` to each micro-batch, and gather the results from all workers.

        Args:
            origins: Shape [B].
            shape: Of the result for one origin.
            function: Takes a prediction and its targets [b, Q, N, K]; an unobserved target is NaN.

        Returns:
            [B, *shape], on the CPU.
        """
        runtime = self.runtime
        results = torch.zeros(len(origins), *shape, device=runtime.device)
        shard, start = results[runtime.rank :: runtime.workers], 0
        for prediction, (target, observed) in self.iter_predictions(origins):
            stop = start + len(target)
            shard[start:stop] = function(prediction, target.where(observed, torch.nan))
            start = stop
        return runtime.all_reduce(results).cpu()

    def iter_forecasts(self, origins: np.ndarray) -> Iterator[tuple[Tensor, TargetBatch]]:
        """Yield the forecasts [b, Q, N, K] and targets of this worker's micro-batches."""
        return ((x.value, targets) for x, targets in self.iter_predictions(origins))

    def iter_predictions(self, origins: np.ndarray) -> Iterator[tuple[Prediction, TargetBatch]]:
        """Yield the predictions and targets of this worker's micro-batches."""
        self.model.eval()
        for shard in self.runtime.split_micro_batches(origins, self.model.cpu_micro_batch_size):
            adapt_thread_count()
            yield self.compute_prediction(shard), self.loader.load_targets(shard)

    @torch.no_grad()
    def compute_prediction(self, origins: np.ndarray) -> Prediction:
        """Run the model, which must be in eval mode, on one micro-batch. It needs no targets.

        Outputs are cached, because a run validates, calibrates and scores on the same origins.
        """
        model = self.model
        if (output := self._cache.get(origins.tobytes())) is not None:
            batch = self.loader.load_recent_inputs(origins)
        else:
            batch = self.loader.load_inputs(origins)
            lock = self.runtime.lock_global_state if model.uses_global_generator else nullcontext
            with lock(), self.runtime.autocast(self._precision):
                output = model(batch) if model.has_quantiles else model.predict(batch)
            if model.is_trainable and self._cached_count + output.numel() <= MAX_CACHED_VALUES:
                self._cache[origins.tobytes()] = output
                self._cached_count += output.numel()
        if not model.has_quantiles:
            return Prediction(origins, batch, output, None)
        median = output[..., MEDIAN_INDEX].maximum(model.scaler.floor[model.targets])
        return Prediction(origins, batch, median, output)

    def clear_cache(self) -> None:
        """Call this whenever the model's weights change."""
        self._cache, self._cached_count = {}, 0


def sample_origins(origins: np.ndarray, task: Task, max_targets: int) -> np.ndarray:
    """Return a seeded, stratified sample of about `max_targets` targets, or all `origins`."""
    size = max_targets // (task.horizon * task.locations * len(task.targets))
    if len(origins) <= (size := max(size, MIN_SAMPLED_ORIGINS)):
        return origins
    bounds = np.arange(size + 1) * len(origins) // size
    return origins[np.random.default_rng(0).integers(bounds[:-1], bounds[1:])]


def sample_night_origins(origins: np.ndarray, task: Task) -> np.ndarray:
    """Bound a night's scoring, whose spans grow with the horizon and so have Q² targets."""
    series_count = task.locations * len(task.targets)
    return sample_origins(origins, task, max(2**21, 12 * len(origins) * series_count))


def require_finite(tensor: Tensor, subject: str) -> None:
    """Raise DivergedError, with a message that starts with `subject`, for NaN or infinity."""
    if not tensor.isfinite().all():
        raise DivergedError(f"{subject} not finite: {DIVERGENCE_REMEDY}")
