"""Graph WaveNet (Wu et al., IJCAI 2019): dilated convolutions over time, alternating with diffusion
over the road graph and a learned graph."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from stforecast.data.batches import Batch, Lags, Task
from stforecast.models.layers import MLP
from stforecast.models.published.base import (
    TRAINING_DEFAULTS,
    RoadGraphNetwork,
    WaveNetSettings,
    append_step_features,
)
from stforecast.models.published.graphs import build_hop_operators, build_random_walks, propagate
from stforecast.models.published.layers import (
    BatchNorm,
    Dropout,
    GatedConvolution,
    Linear,
    apply_linear_sum,
    cast_to_autocast_dtype,
    pad_steps,
)


class GraphWaveNetSettings(WaveNetSettings):
    kind: Literal["gwnet"] = "gwnet"
    embedding_width: PositiveInt = 10

    model_version: ClassVar[int] = 2
    needs_graph: ClassVar[bool] = True
    training_defaults: ClassVar[dict[str, Any]] = TRAINING_DEFAULTS | {"epochs": 40}

    def build_model(self, task: Task) -> "GraphWaveNet":
        return GraphWaveNet(self, task)


class GraphWaveNet(RoadGraphNetwork):
    location_axes: ClassVar[dict[str, int]] = {"source": 0, "target": 0}
    single_micro_batch = True

    def __init__(self, settings: GraphWaveNetSettings, task: Task) -> None:
        width, dilations = settings.width, settings.dilations
        super().__init__(task, Lags(settings.history), width, 2 * settings.hops)
        self.settings = settings
        self.source, self.target = (
            nn.Parameter(torch.randn(task.locations, settings.embedding_width)) for _ in range(2)
        )
        self.input = Linear(task.channels + 1, width)
        self.temporal = nn.ModuleList(GatedConvolution(width, dilation) for dilation in dilations)
        self.skips = nn.ModuleList(Linear(width, 8 * width) for _ in dilations)
        # The last layer reaches the output only through its skip connection.
        self.spatial = nn.ModuleList(
            Linear((1 + 3 * settings.hops) * width, width) for _ in dilations[1:]
        )
        self.norms = nn.ModuleList(BatchNorm(width) for _ in dilations[1:])
        self.dropout = Dropout(settings.dropout)
        self.head = MLP(8 * width, 16 * width, self.output_size, nn.ReLU())

    def build_operators(self, adjacency: Tensor) -> Tensor:
        return build_hop_operators(build_random_walks(adjacency), self.settings.hops).flatten(0, 1)

    def forecast_z_scores(self, x: Tensor, batch: Batch) -> Tensor:
        learned = (self.source @ self.target.T).relu().softmax(1).T
        learned_hops = build_hop_operators(learned[None], self.settings.hops)[0]
        operators = [cast_to_autocast_dtype(group) for group in (self.operators, learned_hops)]
        x = append_step_features(x, self.get_time_of_day(batch)).transpose(0, 1)
        x = self.input(pad_steps(x, self.settings.receptive_field))  # [N, B, T, D]
        last_steps = []  # the output reads no other step of a skip connection
        for index, temporal in enumerate(self.temporal):
            hidden = temporal(x)
            last_steps.append(hidden[:, :, -1])
            if index < len(self.spatial):
                hidden = self.dropout(self.spatial[index](propagate(hidden, *operators)))
                x = self.norms[index](hidden + x[:, :, -hidden.shape[2] :])
        return self.head(apply_linear_sum(self.skips, last_steps).relu()).transpose(0, 1)
