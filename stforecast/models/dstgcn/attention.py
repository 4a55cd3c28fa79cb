"""The attention that transforms the encoder's P past steps into the decoder's Q future steps."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from stforecast.models.dstgcn.blocks import Embedding
from stforecast.models.linear_maps import apply_linear

if TYPE_CHECKING:
    from stforecast.models.dstgcn.settings import DSTGCNSettings


class TransformAttention(nn.Module):
    """Multi-head attention over time for each node. Queries and keys come from the embeddings."""

    def __init__(self, settings: "DSTGCNSettings", horizon: int) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.bias = None
        if settings.recency_bias:  # [H, Q, P], initially linear in the age, with a slope per head
            slopes = torch.logspace(1, -2, self.heads, base=2)
            age = torch.arange(settings.history).flip(0).expand(horizon, -1)
            self.bias = nn.Parameter(-slopes[:, None, None] * age)

    def forward(self, x: Tensor, past: Embedding, future: Embedding) -> Tensor:
        """Map the encoder's output `x` [P, N, B, D] to the decoder's input [Q, N, B, D]."""
        # A key's node term is the same for every past step, so it cancels in the softmax. That
        # leaves a time score and a node score, and exp(time + node) = exp(time) exp(node).
        key = self._split_heads(self.key(past.time))
        key = key / key.shape[-1] ** 0.5
        time_scores = torch.einsum(
            "qbhd,pbhd->bhqp", self._split_heads(self.query(future.time)), key
        )
        node_scores = torch.einsum(
            "nhd,pbhd->bhnp", self._split_heads(self.query(future.node)), key
        )
        if self.bias is not None:
            time_scores = time_scores + self.bias
        time_weights = _exponentiate_scores(time_scores).to(x.dtype)
        node_weights = _exponentiate_scores(node_scores).mT.contiguous()  # [B, H, P, N]

        value = self._split_heads(apply_linear(x, self.value.weight))
        value = value.permute(2, 3, 0, 1, 4)  # [B, H, P, N, D / H]
        y = time_weights @ _scale_nodes(value.flatten(3), node_weights)
        y = _scale_nodes(y, (time_weights @ node_weights).reciprocal())
        return y.unflatten(3, value.shape[3:]).permute(2, 3, 0, 1, 4).flatten(3)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1))


def _scale_nodes(x: Tensor, factors: Tensor) -> Tensor:
    """Multiply the F features of each node in `x` [..., N x F] by its factor [..., N]."""
    by_node = x.unflatten(-1, (factors.shape[-1], -1))
    if x.is_cpu:  # where an outer product is faster than broadcasting
        return x * (factors[..., None] @ x.new_ones(1, by_node.shape[-1])).flatten(-2)
    return (by_node * factors.to(x.dtype)[..., None]).flatten(-2)


def _exponentiate_scores(scores: Tensor) -> Tensor:
    # The clamp keeps the softmax's denominator, and its square, within the range of float32.
    # Clamped scores make the result depend on the maximum, so that must not be detached.
    return (scores - scores.amax(-1, keepdim=True)).clamp(min=-40).exp()
