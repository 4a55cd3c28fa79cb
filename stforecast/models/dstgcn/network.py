"""DSTGCN's network: embeddings, encoder, attention, decoder and output head."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stforecast.data.batches import Batch, Lags, Task
from stforecast.data.node_vectors import load_node_vectors
from stforecast.data.panel import Panel
from stforecast.models.base import Forecaster
from stforecast.models.dstgcn.attention import TransformAttention
from stforecast.models.dstgcn.blocks import ACTIVATIONS, BlockStack, Embedding
from stforecast.models.dstgcn.dynamic_graphs import DenseGraphs, SparseGraphs, compute_similarities
from stforecast.models.layers import MLP
from stforecast.storage.array_cache import ArrayCache

if TYPE_CHECKING:
    from stforecast.models.dstgcn.settings import DSTGCNSettings


class DSTGCN(Forecaster):
    vectors: Tensor  # [N, dimensions] node2vec vectors, S in the equations

    def __init__(self, settings: "DSTGCNSettings", task: Task) -> None:
        super().__init__(task, Lags(recent=settings.history))
        self.settings = settings
        node_count, width = task.locations, settings.width
        is_sparse = settings.is_sparse(node_count)
        # Each micro-batch recomputes the dynamic graph, which is expensive in the dense form.
        self.cpu_micro_batch_size = max(
            1 if is_sparse else 16, 2**21 // (settings.history * node_count * width)
        )
        self.vectors = nn.Buffer(torch.zeros(node_count, settings.node2vec.dimensions))
        self.graphs = (
            SparseGraphs(node_count, task.edges, settings.nearest)
            if is_sparse
            else DenseGraphs(node_count)
        )

        def build_mlp(input_size: int, output_size: int) -> MLP:
            return MLP(input_size, width, output_size, ACTIVATIONS[settings.activation])

        self.time_embedding = build_mlp(7 + task.slots_per_day, width)
        self.node_embedding = build_mlp(settings.node2vec.dimensions, width)
        self.lift = nn.Linear(2 * task.channels + 1, width, bias=False)  # the input projection
        self.encoder = BlockStack(settings, self.graphs)
        self.attention = TransformAttention(settings, task.horizon)
        self.decoder = BlockStack(settings, self.graphs)
        self.head = build_mlp(width, len(task.targets))

    def get_output_head(self) -> nn.Module:
        return self.head

    def fit_buffers(self, training: Panel, cache: ArrayCache) -> None:
        super().fit_buffers(training, cache)
        assert training.graph
        vectors = torch.tensor(load_node_vectors(cache, training.graph, self.settings.node2vec))
        self.vectors.copy_(vectors / vectors.square().mean().sqrt())
        measure, temperature = self.settings.similarity, self.settings.temperature
        self.graphs.fit_buffers(
            training.graph,
            lambda rows: compute_similarities(self.vectors, measure, rows) / temperature,
        )

    def forward(self, batch: Batch) -> Tensor:
        values = self.scaler(batch.values)
        # The constant channel propagates the input projection's bias over the graph.
        inputs = torch.cat([values, batch.observed, torch.ones_like(values[..., :1])], -1)
        calendar = [F.one_hot(batch.weekday.T, 7), F.one_hot(batch.slot.T, self.task.slots_per_day)]
        time = self.time_embedding(torch.cat(calendar, -1).to(values.dtype))
        node = self.node_embedding(self.vectors)
        past = Embedding(time[: self.settings.history], node)
        future = Embedding(time[self.settings.history :], node)

        x = inputs.permute(1, 2, 0, 3).contiguous()
        x = self.encoder(x, past, self.graphs, self.lift.weight)
        x = self.attention(x, past, future)
        x = self.decoder(x, future, self.graphs)
        forecast = self.head(x).permute(2, 0, 1, 3).to(values.dtype)
        if self.settings.predict_change:
            forecast = forecast + values[:, -1:, :, self.targets]
        return self.scaler.inverse_transform(forecast, self.targets)
