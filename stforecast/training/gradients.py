"""The masked loss and its gradient, equal for any number of workers and micro-batches."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stforecast.data.batches import BatchLoader, Origins
from stforecast.models.base import Forecaster
from stforecast.models.quantiles import MEDIAN_INDEX, QUANTILE_LEVELS, compute_pinball_loss
from stforecast.runtime.process import Runtime
from stforecast.training.settings import TrainingSettings


class GradientAccumulator:
    """Every worker passes the same global batch, and processes its own shard of it."""

    def __init__(
        self, model: Forecaster, loader: BatchLoader, settings: TrainingSettings, runtime: Runtime
    ) -> None:
        self._model, self._loader, self._settings, self._runtime = model, loader, settings, runtime
        self._replica: Any = runtime.wrap_ddp(model)
        self._levels = torch.tensor(QUANTILE_LEVELS, device=runtime.device)
        self._compiled: dict[int, Any] = {}  # by micro-batch size

    def add_batch(self, origins: Origins, target_count: Tensor | None = None) -> Tensor:
        """Add the gradient of one batch's masked loss, in z-scores, to the parameters.

        Args:
            origins: Time step indices of the global batch, shape [B].
            target_count: Their number of observed targets. Required for origins on a GPU.

        Returns:
            This worker's sum of absolute or squared errors, in original units.
        """
        model, runtime = self._model.train(), self._runtime
        cpu_size = None if model.single_micro_batch else model.cpu_micro_batch_size
        micro_batches = runtime.split_micro_batches(origins, cpu_size)
        has_samples = bool(micro_batches)  # a worker without any joins the all-reduce with weight 0
        if target_count is None:
            count = self._loader.sampler.count_targets(np.asarray(origins))
            target_count = torch.full((), count, device=runtime.device)
        for micro_batch in micro_batches:
            self._loader.prefetch_samples(micro_batch)
        # DDP averages over workers, while the loss is a sum over the whole batch's targets.
        weight = has_samples * runtime.workers / target_count
        error_sum = torch.zeros((), dtype=torch.float64, device=runtime.device)
        for number, micro_batch in enumerate(micro_batches or [origins[:1]], 1):
            defers_sync = runtime.workers > 1 and number < len(micro_batches)
            with self._replica.no_sync() if defers_sync else nullcontext():
                error_sum += self.add_micro_batch(self._loader.move_to_device(micro_batch), weight)
        return error_sum * has_samples

    def add_micro_batch(self, origins: Tensor, weight: Tensor) -> Tensor:
        """Run one forward and backward pass, without synchronising the device."""
        compute_loss = self._get_loss_function(len(origins))
        power = 2 if self._settings.loss == "mse" else 1
        std = self._model.scaler.std[self._model.targets]
        with self._runtime.autocast(self._settings.precision):
            loss, error_sum = compute_loss(
                self._replica, self._loader, origins, weight, std, self._levels, power
            )
        loss.backward()
        return error_sum

    def _get_loss_function(self, size: int) -> Callable[..., tuple[Tensor, Tensor]]:
        """Only the first micro-batch size is compiled: a rarer one would not repay the time."""
        if self._settings.should_compile(self._runtime.compiles_auto) and not self._compiled:
            self._compiled[size] = self._runtime.compile_function(_compute_loss)
        return self._compiled.get(size, _compute_loss)


def _compute_loss(
    network: nn.Module,
    loader: BatchLoader,
    origins: Tensor,
    weight: Tensor,
    std: Tensor,
    levels: Tensor,
    power: int,
) -> tuple[Tensor, Tensor]:
    """Return the loss at `origins` [B], and the sum of the point forecast's errors.

    The loss is in units of `std` [K], times `weight`. A model with quantiles adds the mean pinball
    loss at `levels` [G].
    """
    forecast = network(loader.load_inputs(origins, sampled=True))
    target, observed = loader.load_targets(origins, sampled=True)
    if forecast.ndim == target.ndim:
        errors = (forecast - target).abs() ** power * observed
        return (errors * std**-power).sum() * weight, errors.detach().sum()
    point = forecast[..., MEDIAN_INDEX]
    errors = (point - target).abs() ** power * observed
    if power == 2:  # the point forecast is the mean, which the pinball loss must not move
        forecast = forecast + (point.detach() - point)[..., None]
    pinball = compute_pinball_loss(forecast, target, levels).mean(-1) * observed
    return (errors * std**-power + pinball / std).sum() * weight, errors.detach().sum()
