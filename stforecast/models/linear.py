"""The patent's two linear baselines. scikit-learn fits them, and they are stored as tensors."""

import warnings
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from stforecast.data.batches import Batch, BatchLoader, Lags, Task
from stforecast.data.panel import Panel
from stforecast.data.splits import count_targets
from stforecast.errors import UserError
from stforecast.models.base import Forecaster, ModelSettings
from stforecast.storage.array_cache import ArrayCache

MAX_VAR_INPUTS = 16_384  # memory is quadratic in the number of inputs
MAX_VAR_ELEMENTS = 2**27  # of the design matrix; only the latest rows that fit are used
SVR_SAMPLE_COUNT = 30_000


class VARSettings(ModelSettings):
    kind: Literal["var"] = "var"
    history: PositiveInt = 12
    ridge: PositiveFloat = 0.01  # the L2 penalty, relative to the mean squared error in z-scores

    is_deterministic: ClassVar[bool] = True

    def validate_panel(self, panel: Panel) -> None:
        if (input_count := self.history * panel.values[0].size) > MAX_VAR_INPUTS:
            raise UserError(
                f"model.history: a VAR of this data has {input_count:,} inputs (steps x locations "
                f"x channels), and the limit is {MAX_VAR_INPUTS:,}. Lower it, or use another model."
            )

    def build_model(self, task: Task) -> Forecaster:
        return VAR(self, task)


class _LinearModel(Forecaster):
    @property
    def uses_covariates(self) -> bool:
        return True


class VAR(_LinearModel):
    """A vector autoregression over all locations and channels, applied recursively."""

    weight: Tensor  # [N x C, P x N x C]
    bias: Tensor  # [N x C]

    def __init__(self, settings: VARSettings, task: Task) -> None:
        super().__init__(task, Lags(recent=settings.history))
        self.settings, series_count = settings, task.locations * task.channels
        self.weight = nn.Buffer(torch.zeros(series_count, settings.history * series_count))
        self.bias = nn.Buffer(torch.zeros(series_count))

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        from sklearn.linear_model import Ridge

        super().fit_buffers(training, cache)
        training = self.remove_effects(training)
        steps = np.flatnonzero(training.observed[1:].any(axis=(1, 2)))
        origins = steps[-(MAX_VAR_ELEMENTS // self.weight.shape[1]) :]
        loader = BatchLoader(training, self.task, self.lags)
        inputs = self.scaler(loader.load_inputs(origins).values)
        outputs = self.scaler(torch.from_numpy(training.values[origins + 1]))
        ridge = Ridge(self.settings.ridge * len(origins)).fit(inputs.flatten(1), outputs.flatten(1))
        self.weight.copy_(torch.tensor(ridge.coef_))
        self.bias.copy_(torch.tensor(ridge.intercept_))

    def forward(self, batch: Batch) -> Tensor:
        steps = list(self.scaler(batch.values).flatten(2).unbind(1))
        with torch.autocast(self.bias.device.type, enabled=False):
            for _ in range(self.task.horizon):
                steps.append(torch.cat(steps[-self.lags.recent :], 1) @ self.weight.T + self.bias)
        forecast = torch.stack(steps[self.lags.recent :], 1).unflatten(2, batch.values.shape[2:])
        return self.scaler.inverse_transform(forecast[..., self.targets], self.targets)


class SVRSettings(ModelSettings):
    kind: Literal["svr"] = "svr"
    history: PositiveInt = 12
    cost: PositiveFloat = 0.1  # scikit-learn's C
    epsilon: NonNegativeFloat = 0.01  # in z-scores

    def build_model(self, task: Task) -> Forecaster:
        return SVR(self, task)


class SVR(_LinearModel):
    """A linear support vector regression for each step and target, on a location's own readings.

    All locations share it.
    """

    weight: Tensor  # [Q, K, P x C]
    bias: Tensor  # [Q, 1, K]

    def __init__(self, settings: SVRSettings, task: Task) -> None:
        super().__init__(task, Lags(recent=settings.history))
        self.settings = settings
        target_count, input_count = len(task.targets), settings.history * task.channels
        self.weight = nn.Buffer(torch.zeros(task.horizon, target_count, input_count))
        self.bias = nn.Buffer(torch.zeros(task.horizon, 1, target_count))

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.svm import LinearSVR

        super().fit_buffers(training, cache)
        inputs, outputs, observed = self._sample_training_data(self.remove_effects(training))
        for step, target in np.ndindex(*self.weight.shape[:2]):
            if (mask := observed[:, step, target]).any():
                svr = LinearSVR(
                    C=self.settings.cost, epsilon=self.settings.epsilon, tol=0.01, random_state=0
                )
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    svr.fit(inputs[mask], outputs[mask, step, target])
                self.weight[step, target] = torch.tensor(svr.coef_)
                self.bias[step, 0, target] = svr.intercept_[0]

    def forward(self, batch: Batch) -> Tensor:
        with torch.autocast(self.bias.device.type, enabled=False):
            inputs = self._build_features(batch)
            forecast = torch.einsum("bni,qki->bqnk", inputs, self.weight) + self.bias
        return self.scaler.inverse_transform(forecast, self.targets)

    def _build_features(self, batch: Batch) -> Tensor:
        return self.scaler(batch.values).transpose(1, 2).flatten(2)

    def _sample_training_data(self, training: Panel) -> list[Tensor]:
        """Return inputs, targets and the targets' mask for random (origin, location) pairs."""
        task, loader = self.task, BatchLoader(training, self.task, self.lags)
        target_counts = count_targets(training, task.horizon, task.targets)
        origins = np.flatnonzero(target_counts[: len(training) - task.horizon])
        max_origins = max(2000, SVR_SAMPLE_COUNT // task.locations)
        origins = origins[torch.randperm(len(origins))[:max_origins].numpy()]
        mean, std, samples = self.scaler.mean[self.targets], self.scaler.std[self.targets], []
        for chunk in np.array_split(origins, -(-len(origins) // self.cpu_micro_batch_size)):
            uniform = torch.rand(len(chunk), task.locations)
            is_sampled = uniform * len(origins) * task.locations < SVR_SAMPLE_COUNT
            values, observed = (x.transpose(1, 2)[is_sampled] for x in loader.load_targets(chunk))
            inputs = self._build_features(loader.load_inputs(chunk))[is_sampled]
            samples.append((inputs, (values - mean) / std, observed))
        return [torch.cat(column) for column in zip(*samples, strict=True)]
