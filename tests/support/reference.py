"""Unoptimised reference implementations of the equations in docs/models.md.

The tests compare their results with the optimised models', and benchmarks/ compares their speed.
"""

import torch
import torch.nn.functional as F

from stforecast.models.dstgcn import DSTGCN
from stforecast.models.stid import STID, sample_dropout_mask
from stforecast.models.stresnet import STResNet


class ReferenceDSTGCN(DSTGCN):
    """Computes one step at a time. It inherits DSTGCN's parameters, but none of its arithmetic."""

    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.cpu_micro_batch_size = 64  # the patent's batch size, in one micro-batch

    def forward(self, batch):
        history = self.settings.history
        values = (batch.values - self.scaler.mean) / self.scaler.std
        values = values.nan_to_num(0)
        inputs = torch.cat([values, batch.observed.to(values.dtype)], -1)
        x = F.linear(inputs, self.lift.weight[:, :-1], self.lift.weight[:, -1])  # [B, P, N, D]

        weekday, slot = F.one_hot(batch.weekday, 7), F.one_hot(batch.slot, self.task.slots_per_day)
        time = self.apply_mlp(self.time_embedding, torch.cat([weekday, slot], -1).to(values.dtype))
        u = time[:, :, None] + self.apply_mlp(self.node_embedding, self.vectors)  # [B, P + Q, N, D]

        x = self.apply_stack(self.encoder, x, u[:, :history])
        x = self.apply_attention(x, u[:, :history], u[:, history:])
        x = self.apply_stack(self.decoder, x, u[:, history:])

        targets = list(self.task.targets)
        forecast = self.apply_mlp(self.head, x)
        if self.settings.predict_change:
            forecast = forecast + values[:, -1:, :, targets]
        return forecast * self.scaler.std[targets] + self.scaler.mean[targets]

    def apply_mlp(self, mlp, x):
        return mlp.output(getattr(F, self.settings.activation)(mlp.hidden(x)))

    def to_dense(self, weights):
        """Return a matrix [N, N] from the dense or the sparse form's weights."""
        if weights.ndim == 2:
            return weights
        pattern, node_count = self.graphs.pattern, self.task.locations
        rows = torch.bucketize(torch.arange(len(weights)), pattern.starts[0], right=True) - 1
        entries = (rows, pattern.others[0]), weights[pattern.order[0]]
        return weights.new_zeros(node_count, node_count).index_put(*entries, accumulate=True)

    def compute_gate_logits(self, gate, d, m):
        if hasattr(gate, "pull"):
            return self.to_dense(gate.w_dynamic) * d + self.to_dense(gate.pull)
        return gate.w_dynamic @ d + gate.w_similarity @ m

    def apply_stack(self, stack, x, u):
        settings, graphs = self.settings, self.graphs
        a, m = self.to_dense(graphs.distance), self.to_dense(graphs.similarity)
        activation = getattr(F, settings.activation)
        for layer in stack.layers:
            d, ht, outputs = a, torch.zeros_like(x[:, 0]), []
            for x_t, u_t in zip(x.unbind(1), u.unbind(1), strict=True):
                if settings.spatial:
                    if settings.dynamic_graph:
                        z = torch.sigmoid(self.compute_gate_logits(stack.gate, d, m))
                        d = z * m + (1 - z) * d
                    xu_t = torch.cat([x_t, u_t], -1)
                    self_term = layer.spatial_self(xu_t) if settings.self_term else 0
                    hs = activation(layer.spatial(d @ xu_t) + self_term)
                if settings.temporal:
                    self_term = layer.temporal_self(x_t) if settings.self_term else 0
                    ht = apply_gru_cell(
                        layer.gru, activation(layer.temporal(a @ x_t) + self_term), ht
                    )

                if not settings.spatial:
                    outputs.append(ht)
                elif not settings.temporal:
                    outputs.append(hs)
                elif not settings.gated_fusion:
                    outputs.append(hs + ht)
                else:
                    g = torch.sigmoid(layer.gate(torch.cat([hs, ht], -1)))
                    outputs.append(g * hs + (1 - g) * ht)
            x = torch.stack(outputs, 1)
        return x

    def apply_attention(self, x, past, future):
        def split_heads(y):  # [B, T, N, D] -> [B, N, H, T, D / H]
            return y.unflatten(-1, (self.settings.heads, -1)).permute(0, 2, 3, 1, 4)

        attention = self.attention
        q, k, v = attention.query(future), attention.key(past), attention.value(x)
        q, k, v = split_heads(q), split_heads(k), split_heads(v)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if self.settings.recency_bias:
            scores = scores + attention.bias
        return (scores.softmax(-1) @ v).permute(0, 3, 1, 2, 4).flatten(3)


def apply_gru_cell(gru, x, h):
    x_reset, x_update, x_new = gru.input(x).chunk(3, -1)
    h_reset, h_update, h_new = gru.state(h).chunk(3, -1)
    reset, update = torch.sigmoid(x_reset + h_reset), torch.sigmoid(x_update + h_update)
    return update * h + (1 - update) * torch.tanh(x_new + reset * h_new)


class ReferenceSTID(STID):
    def forward(self, batch):
        x = self.readings(self.scaler(batch.values).transpose(1, 2).flatten(2))
        origin_lag, rate = self.lags.recent - 1, self.dropout * self.training
        slot, weekday = (
            self.slot[batch.slot[:, origin_lag]],
            self.weekday[batch.weekday[:, origin_lag]],
        )
        x = torch.cat(torch.broadcast_tensors(x, self.node, slot[:, None], weekday[:, None]), -1)
        for hidden, output in zip(self.hidden, self.output, strict=True):
            mask = sample_dropout_mask(x, rate) if rate else 1
            x = x + output(hidden(x).relu() * mask / (1 - rate))
        forecast = self.head(x).unflatten(2, (self.task.horizon, -1)).transpose(1, 2)
        return self.scaler.inverse_transform(forecast, self.targets)


class ReferenceSTResNet(STResNet):
    """The conventional implementation, in channels-first memory layout."""

    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.cpu_micro_batch_size = 64  # the tutorial's batch size, in one micro-batch

    def _apply_branch(self, branch, frames):
        x = branch.first(frames.mT.reshape(len(frames), -1, *self.grid).contiguous())
        for unit in branch.units:
            x = x + unit(x)
        return branch.last(x)
