"""The `training` section of a config."""

import math
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from stforecast.settings import Settings

# Part of every run id. Increment it when the same settings and data give a different result for
# all models: a change to fault detection, batches, scaling, the loss, an optimiser, scoring, or
# a default below.
TRAINING_VERSION = 3


class TrainingSettings(Settings):
    loss: Literal["mae", "mse"] = "mae"  # also selects the best epoch, on validation data
    epochs: PositiveInt = 20
    max_steps: PositiveInt | None = None  # optimiser steps in the whole run
    epoch_size: PositiveInt | None = None  # the most samples in an epoch, drawn at random
    # Further optimiser steps on all data, for the model that is served: a fraction of those
    # up to the best epoch.
    refit: float = Field(0.0, ge=0, le=10)
    patience: PositiveInt = 10  # epochs without a better validation score
    batch_size: PositiveInt = 64  # over all workers
    optimiser: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 0.001
    schedule: Literal["one_cycle", "constant"] = "one_cycle"
    weight_decay: NonNegativeFloat = 0.0
    clip: PositiveFloat | None = 5.0  # the gradient's largest norm
    seed: int = Field(0, ge=0, lt=2**32)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool | Literal["auto"] = False  # auto: on a GPU, if the job is long enough to repay it
    cuda_graphs: bool = True  # capture whole steps, on a single GPU that holds the readings

    def dump_non_defaults(self) -> dict[str, Any]:
        """Omit `compile: auto`. Like the device, on which it depends, it is not part of run ids."""
        settings = super().dump_non_defaults()
        return {
            key: value for key, value in settings.items() if (key, value) != ("compile", "auto")
        }

    @property
    def metric(self) -> str:
        """The metric that selects the best epoch and decides the nightly gate."""
        return "rmse" if self.loss == "mse" else "mae"

    def should_compile(self, auto_value: bool) -> bool:
        return auto_value if self.compile == "auto" else self.compile

    def with_epoch_size(self, default: int | None) -> Self:
        """Apply a model's default `epoch_size`, which may depend on its task."""
        return self.model_copy(update={"epoch_size": self.epoch_size or default})

    def count_steps_per_epoch(self, sample_count: int) -> int:
        return math.ceil(min(sample_count, self.epoch_size or sample_count) / self.batch_size)

    def count_max_steps(self, sample_count: int) -> int:
        steps = self.epochs * self.count_steps_per_epoch(sample_count)
        return min(steps, self.max_steps or steps)

    def count_max_epochs(self, sample_count: int) -> int:
        return math.ceil(
            self.count_max_steps(sample_count) / self.count_steps_per_epoch(sample_count)
        )
