"""The road graph: weighted, directed edges between locations."""

from dataclasses import dataclass
from typing import Self

import numpy as np

WEIGHT_THRESHOLD = 0.1

EdgeLists = tuple[list[int], list[int], list[float]]  # sources, targets and weights


def apply_gaussian_kernel(distances: np.ndarray, sigma: float) -> np.ndarray:
    """Return the weights exp(-distances² / sigma²), with 0 for those below WEIGHT_THRESHOLD."""
    if not sigma:  # equal distances define an unweighted graph
        return np.ones(len(distances))
    weights = np.exp(-np.square(distances / sigma))
    return weights * (weights >= WEIGHT_THRESHOLD)


@dataclass(frozen=True, eq=False)
class Graph:
    """E distinct edges with positive weights. Every node also has an implicit self loop.

    Attributes:
        size: The number of nodes, N.
        sources: [E], the index of each edge's source node.
        targets: [E], the index of each edge's target node.
        weights: [E] float32.
    """

    size: int
    sources: np.ndarray
    targets: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_weights(
        cls, size: int, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> Self:
        """Return the graph of these edges, without self loops and non-positive weights."""
        order = np.lexsort((targets, sources))  # makes the result independent of the input order
        order = order[(weights[order] > 0) & (sources[order] != targets[order])]
        return cls(size, sources[order], targets[order], weights[order].astype(np.float32))

    @classmethod
    def from_distances(
        cls, size: int, sources: np.ndarray, targets: np.ndarray, distances: np.ndarray
    ) -> Self:
        """Weight these edges by the Gaussian kernel, with sigma = std(distances)."""
        sigma = distances.std() if np.ptp(distances) else 0
        return cls.from_weights(size, sources, targets, apply_gaussian_kernel(distances, sigma))

    def to_adjacency(self) -> np.ndarray:
        """Return the adjacency matrix [N, N], indexed by source and then by target."""
        matrix = np.eye(self.size, dtype=np.float32)
        matrix[self.sources, self.targets] = self.weights
        return matrix

    def find_isolated_nodes(self) -> np.ndarray:
        """Return the indices of the nodes that have no incoming or outgoing edge."""
        return np.setdiff1d(np.arange(self.size), np.union1d(self.sources, self.targets))

    def to_lists(self) -> EdgeLists:
        return self.sources.tolist(), self.targets.tolist(), self.weights.tolist()

    @classmethod
    def from_lists(cls, size: int, lists: EdgeLists) -> Self:
        sources, targets, weights = lists
        return cls(size, np.array(sources, int), np.array(targets, int), np.array(weights, "f4"))
