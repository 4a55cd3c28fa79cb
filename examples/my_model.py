"""A plug-in: an MLP over each location's recent readings. See docs/plugins.md."""

from torch import nn


class MyModel(nn.Module):
    def __init__(self, task, width: int = 32):
        super().__init__()
        self.targets = list(task.targets)
        self.hidden = nn.Linear(task.history, width)
        self.head = nn.Linear(width, task.horizon)

    def forward(self, x):  # [batch, history, locations, channels]
        x = x[..., self.targets].movedim(1, -1)
        change = self.head(self.hidden(x).relu())
        return (x[..., -1:] + change).movedim(-1, 1)  # [batch, horizon, locations, targets]
