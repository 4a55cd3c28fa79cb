"""The training loop, with early stopping, checkpoints and exact resume."""

import math
import time
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext

import numpy as np
import torch
from torch import Tensor

from stforecast.console import create_progress_bar
from stforecast.errors import DivergedError
from stforecast.evaluation.evaluator import Evaluator, require_finite, sample_origins
from stforecast.importing import import_without_gc
from stforecast.models.base import Forecaster
from stforecast.runtime.threads import adapt_thread_count
from stforecast.storage import Store
from stforecast.training.checkpoint import EpochRecord, TrainingState
from stforecast.training.cuda_graph import CudaGraphRunner
from stforecast.training.divergence import describe_error_growth
from stforecast.training.gradients import GradientAccumulator
from stforecast.training.muon import Muon
from stforecast.training.settings import TrainingSettings

WARM_UP_FRACTION = 0.1  # of a one-cycle schedule
MAX_VALIDATION_TARGETS = 2**20  # after each epoch, of a model that trains on sampled steps
LOSS_CHECK_INTERVAL = 25  # optimiser steps, on a CPU; on a GPU each check would synchronise


class Trainer:
    """Trains the evaluator's model, resuming from a checkpoint if there is one.

    Args:
        evaluator: Provides the model, its batches and the runtime, and scores each epoch.
        settings: The `training` section.
        training_origins: Time step indices of the training samples.
        validation_origins: Those of the samples that select the best epoch.
        store: Where the checkpoint is, or None to keep none.
        checkpoint_key: Its key, which rank 0 writes after each epoch.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        settings: TrainingSettings,
        training_origins: np.ndarray,
        validation_origins: np.ndarray,
        store: Store | None = None,
        checkpoint_key: str = "",
    ) -> None:
        model, runtime = evaluator.model, evaluator.runtime
        settings = settings.with_epoch_size(model.epoch_size)
        training_origins = evaluator.loader.sampler.list_samples(training_origins)
        if evaluator.loader.sampler.size < model.task.horizon:  # or validation would dominate
            validation_origins = sample_origins(
                validation_origins, model.task, MAX_VALIDATION_TARGETS
            )
        self._evaluator, self._settings, self._runtime = evaluator, settings, runtime
        self._training_origins, self._validation_origins = training_origins, validation_origins
        self._store, self._checkpoint_key = store, checkpoint_key
        self._steps_per_epoch = settings.count_steps_per_epoch(len(training_origins))
        self._max_steps = settings.count_max_steps(len(training_origins))
        self.max_epochs = settings.count_max_epochs(len(training_origins))
        self.gradients = GradientAccumulator(model, evaluator.loader, settings, runtime)
        self.state = TrainingState(model, build_optimiser(model, settings), settings.metric)
        self._error_sum = torch.zeros((), dtype=torch.float64, device=runtime.device)
        self._non_finite_error: str | None = None
        if runtime.workers > 1:
            # DDP reorders its buckets after the first backward pass. Running that pass here makes
            # a resumed run round exactly as an uninterrupted one does.
            self.gradients.add_batch(training_origins[:1])
            self.state.optimiser.zero_grad()
        if store and (content := store.read(checkpoint_key)) is not None:
            self.state.load_checkpoint(content, store.get_url(checkpoint_key))

    def run_epochs(self) -> Generator[EpochRecord, None, None]:
        """Yield each new epoch once it is stored, and leave the model with its best weights.

        Raises:
            DivergedError: The first epoch's loss or forecasts are not finite.
        """
        state, runtime = self.state, self._runtime
        with self._open_graph_runner() as runner:
            while not self._should_stop():
                try:
                    state.add_epoch(self._run_epoch(len(state.history) + 1, runner))
                except DivergedError as error:
                    if not state.history:
                        raise
                    self._non_finite_error = str(error)
                    break
                if self._store and runtime.is_rank_zero:
                    self._store.write(self._checkpoint_key, state.serialise_checkpoint())
                yield state.history[-1]
        if self._non_finite_error or state.best_epoch is not state.history[-1]:
            state.model.load_state_dict(state.best_weights)
            self._evaluator.clear_cache()

    def describe_divergence(self) -> str | None:
        """After the last epoch, return how training diverged, if it did."""
        return self._non_finite_error or describe_error_growth(self.state)

    def _open_graph_runner(self) -> AbstractContextManager[CudaGraphRunner | None]:
        is_on_gpu = self._evaluator.loader.data_device.type == "cuda"
        is_enabled = self._settings.cuda_graphs and self._evaluator.model.can_capture
        if is_enabled and is_on_gpu and self._runtime.workers == 1:
            return closing(CudaGraphRunner(self._train_step, self._runtime))
        return nullcontext()

    def _should_stop(self) -> bool:
        epoch_count = len(self.state.history)
        epochs_since_best = epoch_count - self.state.best_epoch.epoch if epoch_count else 0
        return epoch_count >= self.max_epochs or epochs_since_best >= self._settings.patience

    def _run_epoch(self, epoch: int, runner: CudaGraphRunner | None) -> EpochRecord:
        evaluator, settings, runtime = self._evaluator, self._settings, self._runtime
        start_time, first_step = time.perf_counter(), (epoch - 1) * self._steps_per_epoch
        random = np.random.default_rng([settings.seed, epoch])
        origins = random.permutation(self._training_origins)[: settings.epoch_size]
        origins = origins[: (self._max_steps - first_step) * settings.batch_size]
        runtime.seed_generators(int(random.integers(2**32)) + runtime.rank)
        evaluator.loader.sampler.draw_steps(random)
        steps, subject = self._list_steps(origins, first_step), f"The loss in epoch {epoch} is"

        evaluator.clear_cache()
        self._error_sum.zero_()
        with create_progress_bar() as bar:
            tracked_steps = bar.track(steps, description=f"Epoch {epoch}/{self.max_epochs}")
            if runner:
                runner.run_steps(tracked_steps)
            else:
                for number, inputs in enumerate(tracked_steps, 1):
                    adapt_thread_count()
                    with runtime.lock_global_state():
                        self._train_step(*inputs)
                    if self._error_sum.is_cpu and number % LOSS_CHECK_INTERVAL == 0:
                        require_finite(runtime.all_reduce(self._error_sum), subject)
        require_finite(error_sum := runtime.all_reduce(self._error_sum), subject)
        loss = error_sum.item() / evaluator.loader.sampler.count_targets(origins)
        seconds = time.perf_counter() - start_time
        metrics = evaluator.compute_errors(self._validation_origins).compute_metrics()
        return EpochRecord(epoch, loss, metrics["mae"], metrics["rmse"], len(origins), seconds)

    def _list_steps(self, origins: np.ndarray, first_step: int) -> list[tuple[Tensor, ...]]:
        """Return the arguments of `_train_step` for one epoch, copied to the device together."""
        loader, settings, size = self._evaluator.loader, self._settings, self._settings.batch_size
        counts = [
            loader.sampler.count_targets(origins[n : n + size])
            for n in range(0, len(origins), size)
        ]
        steps = range(first_step, first_step + len(counts))
        rates = [compute_learning_rate(settings, step, self._max_steps) for step in steps]
        scalars = torch.tensor([counts, rates], dtype=torch.float32, device=self._runtime.device)
        batches = torch.as_tensor(origins, device=loader.data_device).split(size)
        return list(zip(batches, *scalars, strict=True))

    def _train_step(self, origins: Tensor, target_count: Tensor, learning_rate: Tensor) -> None:
        """Gather, forward, backward, clip and update, without synchronising the device."""
        optimiser = self.state.optimiser
        self._error_sum += self.gradients.add_batch(origins, target_count)
        if self._settings.clip:
            torch.nn.utils.clip_grad_norm_(self.state.model.parameters(), self._settings.clip)
        capturing = learning_rate.is_cuda and torch.cuda.is_current_stream_capturing()
        optimiser.param_groups[0].update(lr=learning_rate, capturable=capturing)
        optimiser.step()
        optimiser.zero_grad()


def build_optimiser(model: Forecaster, settings: TrainingSettings) -> torch.optim.Optimizer:
    import_without_gc("torch._dynamo")  # which torch.optim would import more slowly
    if settings.optimiser == "muon":
        return Muon(model.parameters(), model.get_muon_parameters(), settings.weight_decay)
    return torch.optim.AdamW(model.parameters(), weight_decay=settings.weight_decay, fused=True)


def compute_learning_rate(settings: TrainingSettings, step: int, step_count: int) -> float:
    """Return the constant rate, or one cycle: a linear warm-up, then cosine decay to zero."""
    if settings.schedule == "constant":
        return settings.learning_rate
    progress = (step + 0.5) / step_count
    angle = math.pi * max(0, progress - WARM_UP_FRACTION) / (1 - WARM_UP_FRACTION)
    return settings.learning_rate * min(progress / WARM_UP_FRACTION, (1 + math.cos(angle)) / 2)
