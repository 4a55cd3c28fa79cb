"""The mixer's settings."""

from datetime import timedelta
from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from stforecast.data.batches import Task
from stforecast.data.timeline import DAY
from stforecast.models.base import Forecaster, ModelSettings
from stforecast.models.mixer.long_range import LongRangeMixer
from stforecast.models.mixer.network import Mixer
from stforecast.settings import Duration


class MixerSettings(ModelSettings):
    kind: Literal["mixer"] = "mixer"
    history: PositiveInt = 12
    days: int = Field(14, ge=0, le=400)  # each of the latest days
    weeks: int = Field(5, ge=0, le=60)  # the same weekday in each of the latest weeks
    averages: bool = True  # use training averages as the earlier days if days and weeks are both 0
    heads: PositiveInt = 2
    width: int = Field(64, ge=4)
    layers: PositiveInt = 3
    neighbours: PositiveInt = 8
    hubs: PositiveInt = 8

    dropout: float = Field(0.1, ge=0, lt=1)  # of whole blocks (stochastic depth)
    day_dropout: float = Field(0.25, ge=0, lt=1)
    noise: NonNegativeFloat = 0.1  # the standard deviation of uniform noise on the input features

    decoder_after: Duration | None = timedelta(hours=2)  # a longer horizon has the decoder
    decoder_width: PositiveInt = 32
    sampled_steps: PositiveInt = 8  # of the horizon, in each training sample of the decoder
    level_shifts: float = Field(0.3, ge=0, le=1)  # the probability of a simulated one

    model_version: ClassVar[int] = 2
    stored_defaults: ClassVar[dict[str, Any]] = {"decoder_after": None}
    training_defaults: ClassVar[dict[str, Any]] = {
        "epochs": 5,
        "batch_size": 16,
        "optimiser": "muon",
        "learning_rate": 0.003,
        "weight_decay": 0.1,
        "clip": None,
        "refit": 0.25,
        "compile": "auto",
    }

    def build_model(self, task: Task) -> Forecaster:
        if self._has_decoder(task.horizon * DAY / task.slots_per_day):
            return LongRangeMixer(self, task)
        return Mixer(self, task, task.horizon)

    def get_useful_history(self, horizon: timedelta) -> timedelta:
        """Two years give the decoder a year of samples that have the previous year."""
        return timedelta(weeks=104 if self._has_decoder(horizon) else 0)

    def _has_decoder(self, horizon: timedelta) -> bool:
        is_long = self.decoder_after is not None and horizon > self.decoder_after
        return is_long and bool(self.days or self.weeks)
