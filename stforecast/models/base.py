"""The model contract: settings that build a module from a Batch to a forecast.

`stforecast.data` has the legend of the axes in shapes.
"""

from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from stforecast.data.batches import Batch, BatchLoader, Lags, Task
from stforecast.data.effects import EffectModel, separate_effects
from stforecast.data.panel import Panel
from stforecast.data.scaler import Scaler
from stforecast.data.splits import SplitSettings
from stforecast.errors import UserError
from stforecast.models.effects import CovariateEffects, apply_effects
from stforecast.models.quantiles import MEDIAN_INDEX
from stforecast.settings import Settings
from stforecast.storage.array_cache import ArrayCache

GRID_REQUIRED_MESSAGE = "needs a grid, as DeepST's HDF5 files hold; for sensors use mixer or dstgcn"


class Forecaster(nn.Module, ABC):
    """A model whose state dict holds all of its state: weights, scaler, graphs and averages.

    Bundles and checkpoints store the names of parameters and buffers, and the order of parameters.

    Args:
        task: The dimensions of the problem.
        lags: The time steps that each Batch must contain.

    Attributes:
        targets: Indices of the target channels, [K].
        location_axes: The location axis of each per-location parameter, by its attribute name.
            A warm start matches that axis by location id.
        single_micro_batch: Whether training must not split a batch, as BatchNorm requires.
        cpu_micro_batch_size: Samples in one forward pass on a CPU.
        has_quantiles: Whether `forward` returns ordered quantiles [B, Q, N, K, G] at
            `quantiles.QUANTILE_LEVELS`. The middle one is the point forecast.
        uses_global_generator: Whether `forward` draws from torch's generator even in eval mode.
        can_capture: Whether `training.cuda_graphs` applies.
        epoch_size: The default of `training.epoch_size`, which may depend on the task.
        effects: The effects of the covariates, if the task has any. `forward` forecasts usual
            traffic from inputs without them, and calling the model applies them to its output.
    """

    targets: Tensor
    location_axes: ClassVar[dict[str, int]] = {}
    single_micro_batch = False
    has_quantiles = False
    uses_global_generator = False
    can_capture = True
    epoch_size: int | None = None

    def __init__(self, task: Task, lags: Lags) -> None:
        super().__init__()
        self.task, self.lags = task, lags
        self.scaler = Scaler(task.channels)
        self.targets = nn.Buffer(torch.tensor(task.targets), persistent=False)
        self.cpu_micro_batch_size = max(1, 2**19 // (task.horizon * task.locations * task.channels))
        self.effects = CovariateEffects(task) if task.covariates else None
        if self.effects is not None:
            self.register_forward_hook(apply_effects)

    @property
    def is_trainable(self) -> bool:
        return next(self.parameters(), None) is not None

    @property
    def uses_covariates(self) -> bool:
        """False for the naive baselines. A fitted model without parameters overrides this."""
        return self.is_trainable

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        """Set the state that gradient descent does not learn. An override must call this first.

        Args:
            training: The training span only.
            cache: For arrays that are expensive to compute and that runs share.
        """
        self.scaler.fit_buffers(training)
        self.fit_effects(training)

    def fit_effects(self, training: Panel) -> None:
        """Fit the covariates' effects on the steps of `training`. Only later loaders have them."""
        if self.effects is not None and self.uses_covariates:
            self.effects.fit_buffers(training, self.scaler.floor < 0)

    def remove_effects(self, panel: Panel) -> Panel:
        """Return the readings as `forward` receives them, for statistics in `fit_buffers`."""
        model = self._build_effect_model()
        if not (model and model.terms):
            return panel
        return separate_effects(panel, 0, model)[1]

    def _build_effect_model(self) -> EffectModel | None:
        if self.effects is None or not self.uses_covariates:
            return None
        return self.effects.build_effect_model()

    def copy_parent_buffers(self, parent: Self, indices: Tensor, parent_indices: Tensor) -> None:
        """In a warm start, copy the buffers on which the parent's weights depend.

        Args:
            parent: The model whose weights were just copied.
            indices: This model's indices of the locations that both models have.
            parent_indices: The parent's indices of the same locations.
        """

    def load_shared_state(self, cache: ArrayCache) -> None:
        """After a bundle's state dict is loaded, read what `fit_buffers` left in `cache`."""

    def create_loader(self, panel: Panel, device: torch.device | str = "cpu") -> BatchLoader:
        """Return the loader of this model's inputs and targets, on `device`."""
        return BatchLoader(panel, self.task, self.lags, device, self._build_effect_model())

    def get_output_head(self) -> nn.Module | None:
        """Return the module that produces the forecast, which Muon leaves to AdamW."""
        return None

    def get_muon_parameters(self) -> list[Tensor]:
        """Return the matrices that Muon updates: linear weights outside the output head."""
        head = self.get_output_head()
        excluded = set(head.modules()) if head else set()
        layers = (layer for layer in self.modules() if layer not in excluded)
        return [layer.weight for layer in layers if isinstance(layer, nn.Linear)]

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return the forecast [B, Q, N, K] in original units, without synchronising the device."""

    def predict(self, batch: Batch) -> Tensor:
        """Return the forecast [B, Q, N, K] as it is scored and served: counts are clamped at 0."""
        forecast = self(batch)[..., MEDIAN_INDEX] if self.has_quantiles else self(batch)
        return forecast.maximum(self.scaler.floor[self.targets])


class ModelSettings(Settings, ABC):
    """The `model` section of a config. A subclass gives `kind` its name as the default.

    Attributes:
        model_version: Part of run ids and bundles. Increment it when the same settings and data
            give a different result, which includes a changed default.
        training_defaults: This model's defaults for keys of `training`.
        stored_defaults: For a setting that bundles may predate, the value that they were trained
            with. Required only where it differs from the default.
        needs_graph: Whether the data must have a graph.
        needs_grid: Whether the data must be a grid.
        needs_history: The duration of data required before a span that is scored.
        is_deterministic: Whether the result is independent of `training.seed`. A study then runs
            the model once for all of its seeds.
        is_pretrained: Whether scoring, and not training, is the cost of a run. The run then logs
            an estimate of that cost, and a backtest calibrates on fewer origins.
        plugin_hash: A hash of a plug-in's source, which the registry sets. None if built in.
    """

    kind: str

    model_version: ClassVar[int] = 1
    training_defaults: ClassVar[dict[str, Any]] = {}
    stored_defaults: ClassVar[dict[str, Any]] = {}
    needs_graph: ClassVar[bool] = False
    needs_grid: ClassVar[bool] = False
    needs_history: ClassVar[timedelta] = timedelta(0)
    is_deterministic: ClassVar[bool] = False
    is_pretrained: ClassVar[bool] = False
    plugin_hash: ClassVar[str | None] = None

    @abstractmethod
    def build_model(self, task: Task) -> Forecaster:
        """Return a new model for `task`, initialised from torch's global random state."""

    def validate_panel(self, panel: Panel) -> None:
        """Raise UserError if this model cannot forecast `panel`. Called before any run starts."""
        if self.needs_graph and not panel.graph:
            raise UserError(f"{self.kind} needs a road graph. Set data.graph or data.locations.")
        if self.needs_grid and not panel.grid:
            raise UserError(f"model.kind: {self.kind} {GRID_REQUIRED_MESSAGE}.")

    def adapt_split(self, split: SplitSettings, panel: Panel, horizon: int) -> SplitSettings:
        """Return the split to use. A model that does not train may need less data than `split`."""
        return split

    def has_enough_history(self, panel: Panel, step_count: int) -> bool:
        """Return whether `step_count` steps of `panel` cover `needs_history`."""
        return step_count * panel.timeline.interval >= self.needs_history

    def get_useful_history(self, horizon: timedelta) -> timedelta:
        """Return how much data a night should train on, if more than its default helps."""
        return timedelta(0)

    def warm_cache(self, panel: Panel, cache: ArrayCache) -> None:
        """Compute what `fit_buffers` reads from `cache`, once, before the runs start."""
