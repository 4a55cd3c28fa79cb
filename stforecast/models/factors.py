"""External factors, for the mixer and ST-ResNet: calendar features and the latest weather."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stforecast.data.batches import Batch, Task
from stforecast.data.panel import Panel


class ExternalFactors(nn.Module):
    """Encodes the weekday (7), working day, holiday, and weather scaled by its training range.

    Unknown weather is imputed with the training mean. The holiday flag is 0 if training had no
    holiday, and so is a weather column that was constant, because no weight was learned for them.
    """

    mean: Tensor  # [1 + W] of the holiday flag, and of the weather
    gain: Tensor  # [1 + W] the reciprocal of the training range, or 0

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.horizon, self.size = task.horizon, 9 + task.weather
        self.mean = nn.Buffer(torch.zeros(1 + task.weather))
        self.gain = nn.Buffer(torch.zeros(1 + task.weather))

    def fit_buffers(self, training: Panel) -> None:
        steps = training.find_observed_steps()
        self.gain[0] = float(training.timeline.is_holiday(steps).any())
        for index, column in enumerate(torch.from_numpy(training.weather[steps]).T, 1):
            valid = column[~column.isnan()]
            if len(valid) and valid.max() > valid.min():
                self.mean[index], self.gain[index] = valid.mean(), 1 / (valid.max() - valid.min())

    def forward(self, batch: Batch) -> Tensor:
        """Return the features of each target step, [B, Q, size]."""
        weekday, holiday = batch.weekday[:, -self.horizon :], batch.holiday[:, -self.horizon :]
        is_working_day = (weekday < 5) & ~holiday
        weather = batch.weather[:, None].expand(-1, self.horizon, -1)
        scaled = (torch.cat([holiday[..., None], weather], -1) - self.mean) * self.gain
        return torch.cat(
            [F.one_hot(weekday, 7), is_working_day[..., None], scaled.nan_to_num()], -1
        )
