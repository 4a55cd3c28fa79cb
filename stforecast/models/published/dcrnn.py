"""DCRNN (Li et al., ICLR 2018): an encoder and a decoder of GRUs whose matrix products are
diffusion convolutions over the road graph."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from stforecast.data.batches import Batch, Lags, Task
from stforecast.models.published.base import (
    TRAINING_DEFAULTS,
    PublishedSettings,
    RoadGraphNetwork,
    append_step_features,
)
from stforecast.models.published.graphs import build_identity, build_random_walks, propagate
from stforecast.models.published.layers import Linear, cast_to_autocast_dtype, update_gru_state

# A layer's state [N, B, D] and its diffusion [N, B, (1 + S) x D]. The next step's gates and the
# next layer's input both read the diffusion, so it is computed once.
State = tuple[Tensor, Tensor]


class DCRNNSettings(PublishedSettings):
    kind: Literal["dcrnn"] = "dcrnn"
    history: PositiveInt = 12
    width: PositiveInt = 64
    layers: PositiveInt = 2
    hops: PositiveInt = 2

    model_version: ClassVar[int] = 2
    needs_graph: ClassVar[bool] = True
    training_defaults: ClassVar[dict[str, Any]] = TRAINING_DEFAULTS | {"epochs": 25}

    def build_model(self, task: Task) -> "DCRNN":
        return DCRNN(self, task)


class DCRNN(RoadGraphNetwork):
    def __init__(self, settings: DCRNNSettings, task: Task) -> None:
        width, operator_count = settings.width, 2 * settings.hops
        super().__init__(task, Lags(settings.history), width, operator_count)
        self.settings = settings
        self.encoder, self.decoder = (
            nn.ModuleList(
                DiffusionGRUCell(size, width, 1 + operator_count)
                for size in [input_size] + [width] * (settings.layers - 1)
            )
            for input_size in (task.channels + 1, len(task.targets))
        )
        self.head = nn.Linear(width, len(task.targets), bias=False)

    def build_operators(self, adjacency: Tensor) -> Tensor:
        """Return Chebyshev polynomials of both random walks, as the authors' code computes them.

        There, the second walk starts from the first walk's penultimate term, not from the input.
        """
        terms = [start := build_identity(adjacency)]
        for walk in build_random_walks(adjacency):
            terms.append(walk @ start)
            for _ in range(self.settings.hops - 1):
                terms.append(2 * walk @ terms[-1] - start)
                start = terms[-2]
        return torch.stack(terms[1:])

    def forecast_z_scores(self, x: Tensor, batch: Batch) -> Tensor:
        operators = cast_to_autocast_dtype(self.operators)
        x = append_step_features(x, self.get_time_of_day(batch)).transpose(0, 1)
        x = propagate(cast_to_autocast_dtype(x), operators)
        zeros = x.new_zeros(*x.shape[:2], self.settings.width)
        states = [(zeros, zeros.repeat(1, 1, 1 + len(operators)))] * self.settings.layers
        for step_input in x.unbind(2):
            states = _update_states(self.encoder, step_input, states, operators)
        outputs = [x.new_zeros(*x.shape[:2], len(self.targets))]
        for _ in range(self.task.horizon):
            step_input = propagate(outputs[-1], operators)
            states = _update_states(self.decoder, step_input, states, operators)
            outputs.append(self.head(states[-1][0]))
        return torch.stack(outputs[1:], 2).transpose(0, 1)


class DiffusionGRUCell(nn.Module):
    def __init__(self, input_size: int, width: int, term_count: int) -> None:
        super().__init__()
        self.input = Linear(term_count * input_size, 3 * width)
        self.gates = Linear(term_count * width, 2 * width, bias=False)
        self.candidate = Linear(term_count * width, width, bias=False)
        nn.init.ones_(self.input.bias[: 2 * width])
        nn.init.zeros_(self.input.bias[2 * width :])

    def forward(self, diffused_input: Tensor, state: State, operators: Tensor) -> State:
        hidden = update_gru_state(
            state[0],
            self.input(diffused_input),
            self.gates(state[1]),
            lambda reset: self.candidate(propagate(reset, operators)),
        )
        return hidden, propagate(hidden, operators)


def _update_states(
    cells: nn.ModuleList, diffused_input: Tensor, states: list[State], operators: Tensor
) -> list[State]:
    updated = []
    for cell, state in zip(cells, states, strict=True):
        updated.append(cell(diffused_input, state, operators))
        diffused_input = updated[-1][1]
    return updated
