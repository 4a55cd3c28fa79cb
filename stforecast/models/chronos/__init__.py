"""Chronos-2 (Ansari et al., 2025) and Chronos-Bolt: pretrained, and used without training.

The optional library is imported only when a checkpoint is loaded.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from stforecast.data.batches import Batch, Lags, Task
from stforecast.data.panel import Panel
from stforecast.data.splits import SplitSettings
from stforecast.models.base import Forecaster, ModelSettings
from stforecast.models.chronos.checkpoint import (
    Checkpoint,
    find_checkpoint,
    read_stored_files,
    store_files,
)
from stforecast.storage.array_cache import ArrayCache, Arrays

if TYPE_CHECKING:
    from stforecast.models.chronos.network import PretrainedNetwork

MAX_JOINT_SERIES = 100  # in one call of the network, as in the Chronos-2 paper's evaluation
HASH_BYTES = 32

_networks: dict[str, "PretrainedNetwork"] = {}  # the one that was loaded last, by its hash
_network_lock = threading.Lock()


class ChronosSettings(ModelSettings):
    kind: Literal["chronos"] = "chronos"
    checkpoint: str = Field("amazon/chronos-2", min_length=1)  # a directory, or a name on the hub
    revision: str | None = None  # on the hub: a commit, a tag or a branch
    history: PositiveInt = 2048
    cross_learning: bool = True

    is_deterministic: ClassVar[bool] = True
    is_pretrained: ClassVar[bool] = True

    @cached_property
    def source(self) -> Checkpoint:
        """It is pickled with these settings, so a worker needs only the copy in the output."""
        _import_network_type()  # without the library, a download would be in vain
        return find_checkpoint(self.checkpoint, self.revision)

    def dump_non_defaults(self) -> dict[str, Any]:
        """Identify the checkpoint by its content, and not by its location."""
        values = super().dump_non_defaults()
        values = {k: v for k, v in values.items() if k not in ("checkpoint", "revision")}
        return values | {"checkpoint_hash": self.source.hash}

    def validate_panel(self, panel: Panel) -> None:
        _load_network(self.source.hash, self.source.read_files)

    def adapt_split(self, split: SplitSettings, panel: Panel, horizon: int) -> SplitSettings:
        """Lengthen a default span that could not hold one sample."""
        step_count, changes = len(panel.find_observed_steps()), dict[str, timedelta]()
        for name, size in split:
            if name not in split.model_fields_set and size * step_count < horizon:
                changes[name] = horizon * panel.timeline.interval
        return split.model_copy(update=changes)

    def warm_cache(self, panel: Panel, cache: ArrayCache) -> None:
        store_files(self.source, cache)

    def build_model(self, task: Task) -> Forecaster:
        return Chronos(self, task)


class Chronos(Forecaster):
    """Forecasts each target series from its own readings, and with cross-learning from others'.

    Its state has only the hash of the weights, which the output stores once for all runs.
    """

    checkpoint_hash: Tensor
    network: "PretrainedNetwork"
    has_quantiles = True
    uses_global_generator = True  # the library's DataLoader draws a seed

    def __init__(self, settings: ChronosSettings, task: Task) -> None:
        super().__init__(task, Lags(recent=settings.history))
        self._settings, self.cpu_micro_batch_size = settings, 1
        self.checkpoint_hash = nn.Buffer(torch.zeros(HASH_BYTES, dtype=torch.uint8))

    @property
    def uses_covariates(self) -> bool:
        return True

    def count_parameters(self) -> int:
        return self.network.parameter_count

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        super().fit_buffers(training, cache)
        self._settings.warm_cache(training, cache)
        self.checkpoint_hash.copy_(torch.tensor([*bytes.fromhex(self._settings.source.hash)]))
        self.load_shared_state(cache)

    def load_shared_state(self, cache: ArrayCache) -> None:
        hash_ = bytes(self.checkpoint_hash.tolist()).hex()
        self.network = _load_network(hash_, lambda: read_stored_files(hash_, cache))

    def forward(self, batch: Batch) -> Tensor:
        readings = batch.values.where(batch.observed, torch.nan)[..., self.targets]
        contexts = readings.flatten(2).transpose(1, 2)  # [B, N * K, L]
        group_count = -(-contexts.shape[1] // MAX_JOINT_SERIES)
        forecasts = [
            torch.cat([self._predict_group(group) for group in context.tensor_split(group_count)])
            for context in contexts
        ]
        return torch.stack(forecasts).transpose(1, 2).unflatten(2, readings.shape[2:])

    def _predict_group(self, context: Tensor) -> Tensor:
        """Skip the steps before the first reading, so that a short history costs less."""
        first_step = int(context.isfinite().any(0).byte().argmax())
        return self.network.predict_quantiles(
            context[:, first_step:], self.task.horizon, self._settings.cross_learning
        )


def _import_network_type() -> type["PretrainedNetwork"]:
    from stforecast.models.chronos.network import PretrainedNetwork

    return PretrainedNetwork


def _load_network(checkpoint_hash: str, read_files: Callable[[], Arrays]) -> "PretrainedNetwork":
    with _network_lock:
        if checkpoint_hash not in _networks:
            _networks.clear()
            _networks[checkpoint_hash] = _import_network_type()(read_files())
        return _networks[checkpoint_hash]
