"""ST-MetaNet (Pan et al., KDD 2019): an encoder and a decoder of a GRU, a graph attention and a
second GRU. The weights of the last two are generated from the attributes of nodes and edges."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from stforecast.data.batches import Batch, Lags, Task
from stforecast.data.panel import Panel
from stforecast.models.published.base import (
    TRAINING_DEFAULTS,
    PublishedNetwork,
    PublishedSettings,
    append_step_features,
)
from stforecast.models.published.layers import Linear, cast_to_autocast_dtype, update_gru_state
from stforecast.storage.array_cache import ArrayCache

CALENDAR_SIZE = 8  # the time of day, and the one-hot weekday
META_WIDTHS = (16, 2)  # the hidden layers of each weight generator
NEGATIVE_SLOPE = 0.25

States = tuple[Tensor, Tensor]  # of the plain GRU and of the meta GRU, each [N, B, D]


class STMetaNetSettings(PublishedSettings):
    kind: Literal["stmetanet"] = "stmetanet"
    history: PositiveInt = 12
    width: PositiveInt = 32
    neighbours: PositiveInt = 8  # in each direction, besides the node itself

    needs_graph: ClassVar[bool] = True
    training_defaults: ClassVar[dict[str, Any]] = TRAINING_DEFAULTS | {
        "epochs": 20,
        "optimiser": "adamw",
    }

    def build_model(self, task: Task) -> "STMetaNet":
        return STMetaNet(self, task)


class STMetaNet(PublishedNetwork):
    neighbours: Tensor  # [2, N, M] the sources of each node's heaviest edges, then their targets
    edge_weights: Tensor  # [2, N, M] 0 where a node has fewer than M edges
    coordinates: Tensor  # [N, 2] z-scores; 0 where unknown

    def __init__(self, settings: STMetaNetSettings, task: Task) -> None:
        width, edge_count = settings.width, min(1 + settings.neighbours, task.locations)
        super().__init__(task, Lags(settings.history), edge_count * width)
        self.cpu_micro_batch_size *= 8  # weights are generated anew for each micro-batch
        self.width = width
        self.neighbours = nn.Buffer(torch.zeros(2, task.locations, edge_count, dtype=torch.long))
        self.edge_weights = nn.Buffer(torch.zeros(2, task.locations, edge_count))
        self.coordinates = nn.Buffer(torch.zeros(task.locations, 2))
        self.node_mlp = nn.Sequential(
            nn.Linear(2 + 2 * edge_count, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.encoder = MetaRecurrence(task.channels + CALENDAR_SIZE, width, attention_gain=1)
        self.decoder = MetaRecurrence(len(task.targets) + CALENDAR_SIZE, width, attention_gain=0.5)
        self.head = nn.Linear(2 * width, len(task.targets))

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        super().fit_buffers(training, cache)
        assert training.graph
        adjacency, edge_count = (
            torch.from_numpy(training.graph.to_adjacency()),
            self.neighbours.shape[2],
        )
        edges = torch.stack([adjacency.T, adjacency]).sort(descending=True, stable=True)
        self.edge_weights.copy_(edges.values[..., :edge_count])
        self.neighbours.copy_(edges.indices[..., :edge_count])
        if training.coordinates is not None:
            coordinates = torch.tensor(training.coordinates)
            centred = coordinates - coordinates.nanmean(0)
            self.coordinates.copy_((centred / centred.square().nanmean(0).sqrt()).nan_to_num())

    def forecast_z_scores(self, x: Tensor, batch: Batch) -> Tensor:
        nodes = self.node_mlp(torch.cat([self.coordinates, *self.edge_weights], 1))
        encode = self.encoder.bind(nodes, self.neighbours, self.edge_weights)
        decode = self.decoder.bind(nodes, self.neighbours, self.edge_weights)
        calendar = torch.cat([self.get_time_of_day(batch), F.one_hot(batch.weekday, 7)], -1)
        x = cast_to_autocast_dtype(append_step_features(x, calendar).transpose(0, 1))
        zeros = x.new_zeros(*x.shape[:2], self.width)
        states = encode(x, (zeros, zeros))
        step_input, outputs = x.new_zeros(*x.shape[:2], len(self.targets) + CALENDAR_SIZE), []
        for step_calendar in calendar[:, self.lags.recent :].unbind(1):
            states = decode(step_input[:, :, None], states)
            outputs.append(self.head(torch.cat([states[1], nodes[:, None].expand_as(zeros)], -1)))
            step_input = torch.cat([outputs[-1], step_calendar.expand(len(x), -1, -1)], -1)
        return torch.stack(outputs, 2).transpose(0, 1)


class MetaRecurrence(nn.Module):
    """The encoder or the decoder. `attention_gain` multiplies the sum of both directions."""

    def __init__(self, input_size: int, width: int, attention_gain: float) -> None:
        super().__init__()
        self.attention_gain = attention_gain
        self.input, self.state = Linear(input_size, 3 * width), Linear(width, 3 * width)
        self.attention = nn.ModuleList(MetaAttention(width) for _ in range(2))
        self.reset, self.update = MetaLinear(width, 2 * width), MetaLinear(width, 2 * width)
        self.candidate_input, self.candidate_state = (MetaLinear(width, width) for _ in range(2))

    def bind(
        self, nodes: Tensor, neighbours: Tensor, edge_weights: Tensor
    ) -> Callable[[Tensor, States], States]:
        """Generate the weights once, and return the function that reads inputs [N, B, T, F]."""
        directions = zip(self.attention, neighbours, edge_weights, strict=True)
        attentions = [attention(nodes, *edges) for attention, *edges in directions]
        generators = (self.reset, self.update, self.candidate_input, self.candidate_state)
        weights, biases = zip(*(generator(nodes) for generator in generators), strict=True)
        w_gate_input, w_gates = torch.cat(weights[:2], 2).chunk(2, 1)
        w_input = torch.cat([w_gate_input, weights[2]], 2)
        bias = torch.cat([biases[0], biases[1], biases[2] + biases[3]], 2)

        def read_steps(x: Tensor, states: States) -> States:
            (state, meta_state), outputs = states, []
            for input_term in self.input(x).unbind(2):
                outputs.append(state := self._update_plain_state(input_term, state))
            rows = torch.cat(outputs, 1)  # [N, T x B, D]
            rows = self.attention_gain * torch.add(*(attention(rows) for attention in attentions))
            for input_term in bias.baddbmm(rows, w_input).split(x.shape[1], 1):
                meta_state = update_gru_state(
                    meta_state, input_term, meta_state @ w_gates, lambda reset: reset @ weights[3]
                )
            return state, meta_state

        return read_steps

    def _update_plain_state(self, input_term: Tensor, state: Tensor) -> Tensor:
        """Apply `nn.GRUCell`'s equations, whose reset gate follows the candidate's weights."""
        sizes = [2 * state.shape[-1], state.shape[-1]]
        gate_input, candidate_input = input_term.split(sizes, -1)
        gate_term, candidate_term = self.state(state).split(sizes, -1)
        reset, update = (gate_input + gate_term).sigmoid().chunk(2, -1)
        return (candidate_input + reset * candidate_term).tanh().lerp(state, update)


class MetaLinear(nn.Module):
    """Generates each node's weight [N, input_size, D] and its scalar bias, as [N, 1, D]."""

    def __init__(self, width: int, input_size: int) -> None:
        super().__init__()
        self.weight_mlp = _build_generator(width, input_size * width, input_size)
        self.bias_mlp = _build_generator(width, 1, input_size)

    def forward(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        weight = self.weight_mlp(nodes).unflatten(1, (-1, nodes.shape[1]))
        return weight, self.bias_mlp(nodes).expand_as(nodes)[:, None]


class MetaAttention(nn.Module):
    """Attention over one direction's edges, separately for each feature."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight_mlp = _build_generator(2 * width + 1, 2 * width * width, 2 * width)
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(
        self, nodes: Tensor, neighbours: Tensor, edge_weights: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """Generate each edge's weight, and return the function of node features [N, R, D]."""
        edges = torch.cat([_gather_pairs(nodes, neighbours), edge_weights[..., None]], -1)
        weight = self.weight_mlp(edges).unflatten(2, (-1, nodes.shape[1]))
        return partial(self._attend, neighbours, weight, edge_weights[..., None, None] == 0)

    def _attend(self, neighbours: Tensor, weight: Tensor, is_absent: Tensor, x: Tensor) -> Tensor:
        pairs = _gather_pairs(x, neighbours)
        scores = F.leaky_relu(pairs @ weight, NEGATIVE_SLOPE).masked_fill(is_absent, -torch.inf)
        messages = scores.softmax(1, dtype=x.dtype) * pairs[..., : x.shape[-1]]
        return (messages.sum(1).relu() * self.gate.sigmoid()).to(x.dtype)


def _gather_pairs(x: Tensor, neighbours: Tensor) -> Tensor:
    """Return each neighbour's features beside the node's own: [N, ..., D] to [N, M, ..., 2 x D]."""
    gathered = x.index_select(0, neighbours.flatten()).unflatten(0, neighbours.shape)
    return torch.cat([gathered, x[:, None].expand_as(gathered)], -1)


def _build_generator(input_size: int, output_size: int, fan_in: int) -> nn.Sequential:
    """Return an MLP whose initial outputs suit the weights of a layer with `fan_in` inputs."""
    first, second = META_WIDTHS
    output = nn.Linear(second, output_size)
    for parameter in output.parameters():
        nn.init.uniform_(parameter, -(fan_in**-0.5), fan_in**-0.5)
    hidden = [nn.Linear(input_size, first), nn.Sigmoid(), nn.Linear(first, second), nn.Sigmoid()]
    return nn.Sequential(*hidden, output)
