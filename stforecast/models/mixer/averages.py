"""Training averages, which replace the earlier days if the mixer reads none."""

import numpy as np
import torch
from torch import Tensor, nn

from stforecast.data.batches import Task
from stforecast.data.panel import Panel

PERIOD_DAYS = 14


class PeriodicAverages(nn.Module):
    """The mean of the training readings at each step of a period of PERIOD_DAYS days."""

    averages: Tensor  # [PERIOD_DAYS x slots, N, K]; NaN where training had no reading

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.slots, self.horizon, self.targets = task.slots_per_day, task.horizon, task.targets
        shape = (PERIOD_DAYS * self.slots, task.locations, len(task.targets))
        self.averages = nn.Buffer(torch.zeros(shape))

    def fit_buffers(self, training: Panel) -> None:
        steps = np.arange(len(training))
        _, slot = training.timeline.get_calendar(steps)
        phase = training.timeline.get_epoch_days(steps) % PERIOD_DAYS * self.slots + slot
        sums, counts = training.sum_by_group(phase, len(self.averages), self.targets)
        self.averages.copy_(torch.from_numpy(sums) / torch.from_numpy(counts))

    def forward(self, day: Tensor, slot: Tensor, offsets: Tensor) -> Tensor:
        """Return the averages [B, PERIOD_DAYS, len(offsets), N, K] of 0, 1, ... days earlier.

        Args:
            day: [B], the origin's date in days since 1970-01-01.
            slot: [B], the origin's slot.
            offsets: Steps relative to the origin.
        """
        ages = torch.arange(PERIOD_DAYS, device=day.device)
        origin_phases = (day[:, None] - ages) * self.slots + slot[:, None]
        values = self.averages[(origin_phases[..., None] + offsets) % len(self.averages)]
        if self.training:  # mask the averages that include the sample's own targets
            horizon_index = (offsets - ages[:, None] * self.slots - 1) % len(self.averages)
            leaks_target = (horizon_index < self.horizon) | (ages == 0)[:, None]
            values.masked_fill_(leaks_target[..., None, None], torch.nan)
        return values
