"""Ordered quantiles around the forecast of a model that has none, fitted after that model."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from stforecast.data.batches import Task
from stforecast.data.panel import Panel
from stforecast.data.statistics import compute_moments
from stforecast.evaluation.evaluator import Evaluator, Prediction
from stforecast.evaluation.target_sampling import sample_targets
from stforecast.models.base import Forecaster
from stforecast.models.quantiles import (
    GAP_COUNT,
    QUANTILE_LEVELS,
    compute_pinball_loss,
    create_gap_matrix,
)
from stforecast.runtime.threads import adapt_thread_count

FEATURE_COUNT, WIDTH = 22, 32
RECENT_STEPS = 12  # at most; the head reads only what its model reads
MAX_FEATURE_Z = 5  # which limits extrapolation
MIN_RELATIVE_STD = 0.01  # of a location, relative to its channel
CHUNK_TARGETS = 2**15  # keeps the activations in the CPU's cache

BATCH_SIZE, EPOCHS, MAX_STEPS = 1024, 8, 600
LEARNING_RATE, WEIGHT_DECAY = 0.02, 0.1


class QuantileHead(nn.Module):
    """An MLP that all locations, steps and channels share. It never changes the point forecast.

    Attributes:
        mean: [N, K], of each location's training readings.
        std: [N, K], of the same readings.
    """

    mean: Tensor
    std: Tensor
    feature_mean: Tensor
    feature_std: Tensor
    gap_matrix: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(task.locations, len(task.targets)))
        self.std = nn.Buffer(torch.ones_like(self.mean))
        self.feature_mean = nn.Buffer(torch.zeros(FEATURE_COUNT, 1))
        self.feature_std = nn.Buffer(torch.ones(FEATURE_COUNT, 1))
        self.gap_matrix = nn.Buffer(create_gap_matrix().T.contiguous(), persistent=False)
        generator = torch.Generator().manual_seed(0)  # concurrent runs share the global one
        self.weights = nn.ParameterList(
            [torch.randn(WIDTH, n, generator=generator) / n**0.5 for n in (FEATURE_COUNT, WIDTH)]
        ).append(torch.zeros(GAP_COUNT + 1, WIDTH))
        self.biases = nn.ParameterList(torch.zeros(len(weight), 1) for weight in self.weights)

    def forward(self, features: Tensor) -> Tensor:
        """Return the offsets [len(QUANTILE_LEVELS), M] of `features` [FEATURE_COUNT, M]."""
        return self.apply_layers(self.normalise_features(features))

    def normalise_features(self, features: Tensor) -> Tensor:
        z_scores = (features - self.feature_mean).div_(self.feature_std)
        return z_scores.clamp_(-MAX_FEATURE_Z, MAX_FEATURE_Z)

    def apply_layers(self, x: Tensor) -> Tensor:
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.addmm(bias, weight, x.relu_() if layer else x)
        return self.gap_matrix @ (x[:1] + x[1:]).clamp(-12, 4).exp()

    @torch.no_grad()
    def compute_offsets(self, model: Forecaster, prediction: Prediction) -> Tensor:
        """Return the offsets [len(QUANTILE_LEVELS), B, Q, N, K] from the point forecast."""
        value = prediction.value
        offsets = value.new_empty(len(QUANTILE_LEVELS), *value.shape)
        features = [x.expand_as(value) for x in self.compute_features(model, prediction)]
        step_count = (
            max(1, CHUNK_TARGETS // value[:, 0].numel()) if value.is_cpu else value.shape[1]
        )
        for start in range(0, value.shape[1], step_count):
            steps = slice(start, start + step_count)
            chunk = torch.stack([x[:, steps] for x in features])
            offsets[:, :, steps] = self(chunk.flatten(1)).unflatten(1, chunk.shape[1:])
        return offsets.mul_(self.compute_unit(prediction))

    def compute_unit(self, prediction: Prediction) -> Tensor:
        """Return the unit of the MLP's output. It follows a closure or an event, as noise does."""
        effects = prediction.inputs.effects
        return self.std if effects is None else self.std * effects.factor.sqrt()

    def compute_features(self, model: Forecaster, prediction: Prediction) -> list[Tensor]:
        """Return FEATURE_COUNT tensors that broadcast to [B, Q, N, K]."""
        task, batch, value = model.task, prediction.inputs, prediction.value
        forecast = (value - self.mean) / self.std
        recent, observed = forecast[:, :1], torch.ones_like(forecast[:, :1])
        if stop := model.lags.recent:
            steps = slice(max(0, stop - RECENT_STEPS), stop)
            recent = (
                (batch.values[:, steps, :, model.targets] - self.mean) / self.std
            ).nan_to_num()
            observed = batch.observed[:, steps, :, model.targets].float()
        latest, recent_mean = recent[:, -1:], recent.mean(1, keepdim=True)
        changes = recent.diff(dim=1, prepend=recent[:, :1]).abs()
        differences = [
            forecast - latest,
            forecast.diff(dim=1, prepend=latest),
            (forecast - latest).abs(),
            latest - recent_mean,
            (recent - recent_mean).abs().mean(1, keepdim=True),
            changes.mean(1, keepdim=True),
            changes[:, -1:],
        ]
        channel_std = model.scaler.std[model.targets]
        location = [(self.std / channel_std).log(), _compress(self.mean / self.std)]
        levels = [
            forecast,
            latest,
            _compress(10 * value / self.std),
            _compress(value / channel_std),
        ]

        step = torch.arange(1, task.horizon + 1, device=value.device)[:, None, None]
        slot, weekday, holiday = (
            x[:, -task.horizon :, None, None] for x in (batch.slot, batch.weekday, batch.holiday)
        )
        angle = slot * (2 * math.pi / task.slots_per_day)
        clock = [wave(k * angle) for k in (1, 2) for wave in (torch.sin, torch.cos)]
        return [
            *(_compress(10 * x) for x in differences),
            *location,
            *levels,
            *clock,
            (weekday >= 5).float(),
            holiday.float(),
            step.log(),
            observed.mean(1, keepdim=True),
            model.targets.float(),
        ]


def _compress(x: Tensor) -> Tensor:
    return x.abs().log1p().copysign(x)


def fit_quantile_head(evaluator: Evaluator, training: Panel, origins: np.ndarray) -> QuantileHead:
    """Fit a head to the errors at the training `origins`. Every worker must call this."""
    model, head = evaluator.model, QuantileHead(evaluator.model.task)
    targets, device = list(model.task.targets), evaluator.runtime.device
    mean, std = (torch.from_numpy(x[:, targets]) for x in compute_moments(training))
    head.mean.copy_(mean.nan_to_num())
    head.std.copy_(std.fmax(MIN_RELATIVE_STD * model.scaler.std[targets].cpu()))
    head.to(device)

    def compute_columns(prediction: Prediction, target: Tensor) -> list[Tensor]:
        residual, is_at_floor = target - prediction.value, target <= model.scaler.floor[targets]
        return [
            residual / head.compute_unit(prediction),
            is_at_floor.float(),
            *head.compute_features(model, prediction),
        ]

    sample = sample_targets(
        evaluator, origins, compute_columns, FEATURE_COUNT + 2, ~std.isnan().numpy()
    )
    if len(sample.columns):
        head.cpu()
        with evaluator.runtime.lock_global_state():  # concurrent fits would oversubscribe the CPU
            _minimise_pinball_loss(head, torch.from_numpy(sample.columns))
    return head.to(device).requires_grad_(False)


@torch.enable_grad()
def _minimise_pinball_loss(head: QuantileHead, rows: Tensor) -> None:
    """Train on `rows` [M, 2 + FEATURE_COUNT]: the residual, whether it is censored, features."""
    head.feature_mean.copy_(rows[:, 2:].mean(0)[:, None])
    head.feature_std.copy_(rows[:, 2:].std(0, correction=0).clamp(min=0.2)[:, None])
    scale = rows[:, 0].abs().mean().clamp(min=1e-4)
    head.biases[-1].data[0] = (scale / (2 * math.log(2))).log()  # of a logistic distribution
    step_count = min(MAX_STEPS, math.ceil(EPOCHS * len(rows) / BATCH_SIZE))
    optimiser = torch.optim.AdamW(head.weights, weight_decay=WEIGHT_DECAY, fused=True)
    optimiser.add_param_group({"params": head.biases, "weight_decay": 0.0})
    generator, levels = torch.Generator().manual_seed(0), torch.tensor(QUANTILE_LEVELS)
    # Quantiles are clamped at the floor, so one below a target at the floor has no loss.
    floors = rows[:, :1].where(rows[:, 1:2] > 0, -torch.inf)
    rows = torch.cat([rows[:, :1], floors, head.normalise_features(rows[:, 2:].T).T], 1)
    batches = torch.randint(len(rows), (step_count, BATCH_SIZE), generator=generator)
    for step, indices in enumerate(batches):
        adapt_thread_count()
        for group in optimiser.param_groups:
            group["lr"] = LEARNING_RATE * min((step + 1) / 20, 1 - step / step_count)
        batch = rows.index_select(0, indices).T
        residual, floor = batch[:2].contiguous()
        offsets = head.apply_layers(batch[2:]).maximum(floor).T
        (compute_pinball_loss(offsets, residual, levels).mean() / scale).backward()
        optimiser.step()
        head.zero_grad()
