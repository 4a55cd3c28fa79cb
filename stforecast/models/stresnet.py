"""ST-ResNet (Zhang, Zheng and Qi, AAAI 2017): a residual network each for closeness, period and
trend, fused cell by cell, with external factors added. docs/models.md lists the deviations."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from stforecast.data.batches import Batch, Lags, Task
from stforecast.data.panel import Panel
from stforecast.models.base import Forecaster, ModelSettings
from stforecast.models.factors import ExternalFactors
from stforecast.storage.array_cache import ArrayCache

EXTERNAL_OFFSET = 0.5  # keeps the external factors' last ReLU active, so they can also subtract


class STResNetSettings(ModelSettings):
    kind: Literal["stresnet"] = "stresnet"
    closeness: int = Field(3, ge=0, le=1000)  # latest steps
    period: int = Field(1, ge=0, le=1000)  # days
    trend: int = Field(1, ge=0, le=1000)  # weeks
    units: int = Field(4, ge=0, le=1000)
    width: PositiveInt = 64

    # The paper's variants.
    batch_norm: bool = True
    convolutions: Literal[1, 2] = 2  # in each unit
    external: bool = True
    fusion: bool = True

    needs_grid: ClassVar[bool] = True
    training_defaults: ClassVar[dict[str, Any]] = {
        "loss": "mse",
        "batch_size": 32,
        "epochs": 10,
        "learning_rate": 0.001,
        "weight_decay": 0.05,
    }

    @model_validator(mode="after")
    def _validate_branches(self) -> Self:
        if not (self.closeness or self.period or self.trend):
            raise ValueError("closeness, period and trend are all 0; keep at least one")
        return self

    def build_model(self, task: Task) -> Forecaster:
        return STResNet(self, task)


class STResNet(Forecaster):
    low: Tensor  # [C] the training minimum, which corresponds to tanh = -1
    span: Tensor  # [C] the training maximum minus `low`
    usual: Tensor  # [N, C] each cell's training mean

    def __init__(self, settings: STResNetSettings, task: Task) -> None:
        days = (*range(1, settings.period + 1), *range(7, 7 * settings.trend + 1, 7))
        super().__init__(task, Lags(recent=max(settings.closeness, 1), days=days))
        assert task.grid
        self.settings, self.grid = settings, task.grid
        self.cpu_micro_batch_size = max(16, 2**19 // (task.locations * settings.width))
        self.single_micro_batch = settings.batch_norm  # it needs the whole batch's statistics
        self.low = nn.Buffer(torch.zeros(task.channels))
        self.span = nn.Buffer(torch.ones(task.channels))
        self.usual = nn.Buffer(torch.zeros(task.locations, task.channels))

        horizon, output_size = task.horizon, task.locations * len(task.targets)
        lengths = (settings.closeness, settings.period * horizon, settings.trend * horizon)
        self.lengths = [length for length in lengths if length]  # frames per branch
        self.branches = nn.ModuleList(
            ResidualBranch(settings, length * task.channels, horizon * len(task.targets))
            for length in self.lengths
        )
        self.fusion = None
        if settings.fusion:
            self.fusion = nn.Parameter(torch.ones(len(self.lengths), output_size))
        self.factors = ExternalFactors(task) if settings.external else None
        if self.factors:
            output_layer = nn.Linear(10, output_size)
            nn.init.zeros_(output_layer.weight)
            nn.init.constant_(output_layer.bias, EXTERNAL_OFFSET)
            self.external = nn.Sequential(nn.Linear(self.factors.size, 10), nn.ReLU(), output_layer)

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        super().fit_buffers(training, cache)
        values, observed = training.values, training.observed
        mean = self.scaler.mean.numpy()
        low = np.minimum(values.min((0, 1), initial=np.inf, where=observed), mean)
        high = np.maximum(values.max((0, 1), initial=-np.inf, where=observed), mean)
        cell_mean, _ = training.compute_moments()
        self.low.copy_(torch.from_numpy(low))
        self.span.copy_(torch.from_numpy(np.where(high > low, high - low, 1)))
        self.usual.copy_(torch.from_numpy(np.where(np.isnan(cell_mean), mean, cell_mean)))
        if self.factors:
            self.factors.fit_buffers(training)

    def forward(self, batch: Batch) -> Tensor:
        frames = self._build_frames(batch).split(self.lengths, dim=1)
        images = map(self._apply_branch, self.branches, frames)
        y = torch.stack([_to_steps(image, self.task.horizon) for image in images], dim=2)
        with torch.autocast(y.device.type, enabled=False):
            y = (y if self.fusion is None else y * self.fusion).sum(2)  # [B, Q, N x K]
            if self.factors:
                y = y + self.external(self.factors(batch)).relu() - EXTERNAL_OFFSET
        low, span = self.low[self.targets], self.span[self.targets]
        mean_fraction = ((self.usual[:, self.targets] - low) / span).clamp(1e-5, 1 - 1e-5)
        y = y.unflatten(2, mean_fraction.shape) + torch.atanh(2 * mean_fraction - 1)
        return low + span * (y.tanh() + 1) / 2

    def _apply_branch(self, branch: nn.Module, frames: Tensor) -> Tensor:
        """Apply `branch` to [B, L x C, rows, columns] in channels-last layout, which is faster."""
        images = frames.transpose(1, 2).reshape(len(frames), *self.grid, -1).contiguous()
        return branch(images.permute(0, 3, 1, 2))

    def _build_frames(self, batch: Batch) -> Tensor:
        """Return [B, L, N, C] log ratios to each cell's mean, which removes the cell's scale.

        A missing frame of an earlier day is replaced by the latest one.
        """
        recent = self.lags.recent
        values = torch.where(batch.values.isnan(), self.usual, batch.values)
        latest = values[:, recent - 1 : recent]
        earlier = torch.where(batch.observed[:, recent:], values[:, recent:], latest)
        values = torch.cat([values[:, : self.settings.closeness], earlier], dim=1)
        floor = 0.1 * self.scaler.std  # avoids amplifying the noise of nearly empty cells
        ratio = ((values - self.low).clamp(min=0) + floor) / (self.usual - self.low + floor)
        return 1.5 * ratio.log()


class ResidualBranch(nn.Module):
    def __init__(self, settings: STResNetSettings, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(in_channels, settings.width, 3, padding=1)
        self.units = nn.ModuleList(_build_residual_unit(settings) for _ in range(settings.units))
        self.last = nn.Conv2d(settings.width, out_channels, 3, padding=1)
        for parameter in self.last.parameters():  # the initial forecast is each cell's mean
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for unit in self.units:
            x = x + unit(x)
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 has only 2 to 3 digits
            return self.last(x.to(self.last.weight.dtype))


def _build_residual_unit(settings: STResNetSettings) -> nn.Sequential:
    width, layers = settings.width, nn.Sequential()
    for _ in range(settings.convolutions):
        if settings.batch_norm:
            layers.append(nn.BatchNorm2d(width))
        layers.append(nn.ReLU(inplace=settings.batch_norm))
        layers.append(nn.Conv2d(width, width, 3, padding=1))
    return layers


def _to_steps(image: Tensor, horizon: int) -> Tensor:
    """Reshape [B, Q x K, rows, columns] to [B, Q, N x K]."""
    return image.flatten(2).unflatten(1, (horizon, -1)).mT.flatten(2)
