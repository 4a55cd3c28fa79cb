"""AGCRN (Bai et al., NeurIPS 2020): a GRU whose graph, and whose weights at each node, are
generated from node embeddings."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from stforecast.data.batches import Batch, Lags, Task
from stforecast.models.published.base import TRAINING_DEFAULTS, PublishedNetwork, PublishedSettings
from stforecast.models.published.graphs import propagate
from stforecast.models.published.layers import Linear, cast_to_autocast_dtype, update_gru_state


class AGCRNSettings(PublishedSettings):
    kind: Literal["agcrn"] = "agcrn"
    history: PositiveInt = 12
    width: PositiveInt = 64
    layers: PositiveInt = 2
    embedding_width: PositiveInt = 2  # the authors' value for PeMSD8; for PeMSD4 it is 10

    training_defaults: ClassVar[dict[str, Any]] = TRAINING_DEFAULTS | {"epochs": 40}

    def build_model(self, task: Task) -> "AGCRN":
        return AGCRN(self, task)


class AGCRN(PublishedNetwork):
    location_axes: ClassVar[dict[str, int]] = {"nodes": 0}

    def __init__(self, settings: AGCRNSettings, task: Task) -> None:
        super().__init__(task, Lags(settings.history), settings.width)
        self.cpu_micro_batch_size *= 4  # a node's own weights serve only one row of each sample
        nodes = torch.randn(task.locations, settings.embedding_width)
        self.nodes = nn.Parameter(nodes / settings.embedding_width**0.5)
        input_sizes = [task.channels] + [settings.width] * (settings.layers - 1)
        self.layers = nn.ModuleList(AdaptiveGRU(settings, size) for size in input_sizes)
        self.head = Linear(settings.width, self.output_size)

    def forecast_z_scores(self, x: Tensor, batch: Batch) -> Tensor:
        graph = cast_to_autocast_dtype((self.nodes @ self.nodes.T).relu().softmax(1))
        x = cast_to_autocast_dtype(x.transpose(0, 1))
        for layer in self.layers:
            x = layer(x, self.nodes, graph)
        return self.head(x[:, :, -1]).transpose(0, 1)


class AdaptiveGRU(nn.Module):
    """Each linear layer is a pool of matrices, which a node's embedding combines into its own."""

    def __init__(self, settings: AGCRNSettings, input_size: int) -> None:
        super().__init__()
        self.width, pool_size = settings.width, settings.embedding_width
        self.input = nn.Linear(pool_size * 2 * input_size, 3 * self.width, bias=False)
        self.gates = nn.Linear(pool_size * 2 * self.width, 2 * self.width, bias=False)
        self.candidate = nn.Linear(pool_size * 2 * self.width, self.width, bias=False)
        self.bias = nn.Parameter(torch.zeros(pool_size, 3 * self.width))

    def forward(self, x: Tensor, nodes: Tensor, graph: Tensor) -> Tensor:
        """Return the states [N, B, T, D] for the inputs `x` [N, B, T, F]."""
        w_input, w_gates, w_candidate = (
            (nodes @ pool.weight.T.reshape(nodes.shape[1], -1)).unflatten(1, (-1, len(pool.weight)))
            for pool in (self.input, self.gates, self.candidate)
        )

        def convolve(rows: Tensor, weight: Tensor) -> Tensor:
            return propagate(rows, graph[None]) @ weight

        input_terms = convolve(x.flatten(1, 2), w_input) + (nodes @ self.bias)[:, None]
        state, states = x.new_zeros(*x.shape[:2], self.width), []
        for input_term in input_terms.unflatten(1, x.shape[1:3]).unbind(2):
            gate_term = convolve(state, w_gates)
            state = update_gru_state(
                state, input_term, gate_term, lambda reset: convolve(reset, w_candidate)
            )
            states.append(state)
        return torch.stack(states, 2)
