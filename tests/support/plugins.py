"""Plug-ins in a temporary working directory, and modules as researchers write them."""

import sys
import textwrap

import pytest

from stforecast.models.plugins import loading
from stforecast.models.registry import refresh_plugins
from tests.support import REPOSITORY

EXAMPLE = (REPOSITORY / "examples" / "my_model.py").read_text()
KIND = "my_model:MyModel"
TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn

class MyModel(nn.Module):
    def __init__(self, task{parameters}):
        super().__init__()
        self.task, self.linear = task, nn.Linear(task.history, task.horizon)
        {constructor}

    def forward(self, x{inputs}):
        {before}
        y = self.linear(x[..., list(self.task.targets)].movedim(1, -1)).movedim(-1, 1)
        return {result}
"""
IRREGULAR_MODEL = """\
import torch
from torch import nn

class MyModel(nn.Module):
    def __init__(self, task, width=6, dropout=0):
        super().__init__()
        self.shape, self.graph = (task.horizon, task.locations, len(task.targets)), None
        self.lazy, self.norm = nn.LazyLinear(width), nn.BatchNorm1d(width, momentum=None)
        self.plain_norm = nn.BatchNorm1d(task.history, affine=False)
        self.first, self.tied = nn.Linear(width, width), nn.Linear(width, width)
        self.tied.weight, self.alias = self.first.weight, self.first
        self.unused, self.rare = nn.Linear(2, 2), nn.Linear(width, width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.transposed = nn.Parameter(torch.randn(width, width).T / width)
        self.days, self.dropout = nn.Embedding(7, width, sparse=True), nn.Dropout(dropout)
        self.head = nn.utils.parametrizations.weight_norm(
            nn.Linear(width, task.horizon * task.locations * len(task.targets))
        )

    def forward(self, x, mask, day_of_week, adjacency):
        if self.graph is None:
            self.graph = adjacency.div_(adjacency.sum(1, keepdim=True))
        x *= mask
        mask.zero_()
        x = self.plain_norm((self.graph @ x).flatten(2))
        hidden = self.norm(self.lazy(x.flatten(1))) + self.days(day_of_week[:, -1])
        hidden = self.frozen(self.tied(self.dropout(self.alias(hidden).tanh()))) @ self.transposed
        if (is_sunday := day_of_week[:, -1:] == 6).any():
            hidden = hidden + is_sunday * self.rare(hidden)
        return self.head(hidden).view(-1, *self.shape)
"""


def format_model(parameters="", constructor="", inputs="", before="", result="y"):
    """Return the source of a linear model with these additions."""
    return TEMPLATE.format_map(locals())


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Return a function that writes a file under the working directory. Undo its import."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(loading, "_latest_types", {})
    top_names = set()

    def write(source, name="my_model.py"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        top_names.update(name.removesuffix(".py").split("/"))
        return path

    yield write
    refresh_plugins()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in top_names and str(tmp_path) in repr(module):
            del sys.modules[name]
