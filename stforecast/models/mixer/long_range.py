"""The mixer for long horizons: the encoder forecasts the first steps, and a decoder all of them."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from stforecast.data.batches import Batch, Task
from stforecast.data.panel import Panel
from stforecast.data.references import MAX_YEAR_HORIZON_DAYS, ReferenceLags
from stforecast.models.mixer.decoder import Decoder, Encoding
from stforecast.models.mixer.network import Mixer
from stforecast.storage.array_cache import ArrayCache

if TYPE_CHECKING:
    from stforecast.models.mixer.settings import MixerSettings

DIRECT_HOURS, MIN_DIRECT_STEPS, MAX_DIRECT_STEPS = 6, 12, 72  # that the encoder forecasts
MIN_YEAR_TRAINING_DAYS = 378  # to read the previous year
MAX_INFERENCE_TARGETS = 2**16  # in a CPU's micro-batch, unless one sample has more


class LongRangeMixer(Mixer):
    reads_year: Tensor  # [] bool

    has_quantiles = True
    can_capture = False  # captured steps have not been compared with eager ones on a GPU
    epoch_size = 3072  # more steps memorise the training period

    def __init__(self, settings: "MixerSettings", task: Task) -> None:
        window = max(MIN_DIRECT_STEPS, DIRECT_HOURS * task.slots_per_day // 24)
        super().__init__(settings, task, min(task.horizon, window, MAX_DIRECT_STEPS))
        self.decoder = Decoder(task, settings.width, settings.decoder_width, settings.level_shifts)
        self.reads_year = nn.Buffer(torch.tensor(False))
        self._training_micro_batch_size = self.cpu_micro_batch_size
        self._update_lags()
        self.register_load_state_dict_post_hook(_update_loaded_lags)

    def get_output_head(self) -> nn.Module:
        return nn.ModuleList([self.head, self.decoder.head, self.decoder.time_head])

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        super().fit_buffers(training, cache)
        steps, day = training.find_observed_steps(), self.task.slots_per_day
        has_year = steps[-1] - steps[0] >= MIN_YEAR_TRAINING_DAYS * day
        self.reads_year.fill_(bool(has_year and self.task.horizon <= MAX_YEAR_HORIZON_DAYS * day))
        self._update_lags()

    def train(self, mode: bool = True) -> "LongRangeMixer":
        """Also set the size of a micro-batch, since inference has all steps and training few."""
        target_count = self.task.horizon * self.task.locations * len(self.task.targets)
        limit = self._training_micro_batch_size
        self.cpu_micro_batch_size = (
            limit if mode else max(1, min(limit, MAX_INFERENCE_TARGETS // target_count))
        )
        return super().train(mode)

    def forward(self, batch: Batch) -> Tensor:
        state, latest, direct = self.encode_origin(batch)
        usual, scale = self.usual[:, self.targets], self.scale[:, self.targets]
        size = (scale / self.scaler.std[self.targets]).log() / 2 + 0.5
        encoding = Encoding(state, direct, latest, usual, scale, size, self.factors.gain[0])
        with torch.autocast(scale.device.type, enabled=False):  # it is bound by memory
            quantiles = self.decoder(batch, encoding)
        # Inside the loss, the floor lets a quantile of a sparse count be exactly 0.
        return quantiles.clamp(min=self.scaler.floor[self.targets, None])

    def _update_lags(self) -> None:
        references = ReferenceLags(year=bool(self.reads_year))
        self.lags = replace(
            self.lags, references=references, sampled_steps=self.settings.sampled_steps
        )


def _update_loaded_lags(model: LongRangeMixer, _: object) -> None:
    model._update_lags()
