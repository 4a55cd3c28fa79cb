"""Dense graph operators. Row i of an operator holds the weights with which node i reads."""

import torch
from torch import Tensor


def normalise_rows(matrix: Tensor) -> Tensor:
    return matrix / matrix.sum(-1, keepdim=True)


def build_identity(matrix: Tensor) -> Tensor:
    """Return the identity with the size, dtype and device of `matrix` [..., N, N]."""
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def build_random_walks(adjacency: Tensor) -> Tensor:
    """Return the operators [2, N, N] of a random walk's step along the edges, and against them."""
    return normalise_rows(torch.stack([adjacency, adjacency.T])).mT


def build_hop_operators(operators: Tensor, hop_count: int, retention: float = 0) -> Tensor:
    """Unroll h' = retention x + A h from h = x, for each A in `operators` [S, N, N].

    Returns:
        [S, hop_count, N, N]: the matrix that maps x to each hop.
    """
    identity = build_identity(operators)
    hops = [operators + retention * identity]
    for _ in range(hop_count - 1):
        hops.append(operators @ hops[-1] + retention * identity)
    return torch.stack(hops, 1)


def propagate(x: Tensor, *operator_groups: Tensor) -> Tensor:
    """Return `x` [N, ..., D] beside its product with each of S operators, [N, ..., (1 + S) x D].

    A group [S', N, N] takes one matrix product. Fixed operators belong in a group of their own, so
    that no gradient is computed for them.
    """
    terms = [x]
    for operators in operator_groups:
        terms += (operators.flatten(0, 1) @ x.flatten(1)).view(-1, *x.shape).unbind()
    return torch.cat(terms, -1)
