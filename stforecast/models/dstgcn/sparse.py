"""Sparse-dense matrix products that are differentiable in both operands."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SparsityPattern(nn.Module):
    """The indices of a square matrix's E entries. Row 0 of each buffer is CSR, and row 1 is CSC."""

    starts: Tensor  # [2, N] the offset of each row's (CSR) or column's (CSC) first entry
    others: Tensor  # [2, E] each entry's column (CSR) or row (CSC)
    order: Tensor  # [2, E] each entry's index in the weights

    def __init__(self, node_count: int, entry_count: int) -> None:
        super().__init__()
        self.starts, self.others, self.order = (
            nn.Buffer(torch.zeros(2, size, dtype=torch.long))
            for size in (node_count, entry_count, entry_count)
        )

    def set_entries(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """Set the buffers from the coordinates `rows` [E] and `columns` [E] of the weights."""
        for axis, (major, minor) in enumerate([(rows, columns), (columns, rows)]):
            order = np.lexsort((minor, major))
            starts = major[order].searchsorted(np.arange(self.starts.shape[1]))
            self.starts[axis], self.others[axis], self.order[axis] = map(
                torch.from_numpy, (starts, minor[order], order)
            )

    def multiply_dense(self, weights: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
        """Multiply the matrices with `weights` [T, E], or their transposes, by `x` [T, N, F]."""
        axis, step = int(transpose), torch.arange(len(x), device=x.device)[:, None]
        product = F.embedding_bag(
            (self.others[axis] + step * x.shape[1]).flatten(),
            x.flatten(0, 1).to(weights.dtype),
            (self.starts[axis] + step * weights.shape[1]).flatten(),
            mode="sum",
            per_sample_weights=weights.index_select(1, self.order[axis]).flatten(),
        )
        return product.view(x.shape).to(x.dtype)


class SparseMatrices(NamedTuple):
    """Matrices [T, N, N] with a common sparsity pattern."""

    pattern: SparsityPattern
    weights: Tensor  # [T, E]

    def __matmul__(self, x: Tensor) -> Tensor:
        product = self.pattern.multiply_dense(self.weights, x.detach())
        return _AttachInputGradient.apply(product, x, self.pattern, self.weights.detach())


class _AttachInputGradient(torch.autograd.Function):
    """Computes the gradient of `x` with the stored transpose.

    The backward pass of `embedding_bag` would sort the entries on every call.
    """

    @staticmethod
    def forward(
        context: Any, product: Tensor, x: Tensor, pattern: SparsityPattern, weights: Tensor
    ) -> Tensor:
        context.pattern = pattern
        context.save_for_backward(weights)
        return product

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (weights,) = gradients, context.saved_tensors
        input_gradient = context.pattern.multiply_dense(weights, gradient, transpose=True)
        return gradient, input_gradient, None, None
