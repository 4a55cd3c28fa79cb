"""A distance graph over the shortest paths through the road network, between any two locations."""

import math

import numpy as np

from stforecast.data.graph import Graph, apply_gaussian_kernel
from stforecast.ingest.graphs.base import Edges

MAX_BLOCK_DISTANCES = 2**22  # held in memory at once
MAX_EDGE_PAIRS = 2**22  # locations x degree², to which node2vec's time and memory are proportional


def build_shortest_path_graph(edges: Edges, location_count: int) -> Graph:
    """Apply the Gaussian kernel to all directed shortest paths; sigma is their deviation.

    Each location keeps its nearest sqrt(MAX_EDGE_PAIRS / N): 157 of 170, or 22 of 8,600.

    Args:
        edges: Distinct edges with distances. Nodes from N up have no readings: paths pass
            through them, but do not start or end there.
        location_count: N, the number of locations.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    endpoints = np.array([edges.sources, edges.targets], np.int32)
    node_count = max(location_count, endpoints.max() + 1)
    adjacency = csr_array((edges.values, endpoints), shape=(node_count, node_count))
    degree = min(location_count, math.isqrt(MAX_EDGE_PAIRS // location_count))
    targets, distances = np.empty((location_count, degree), int), np.empty((location_count, degree))
    moments, block_size = np.zeros(3), max(1, MAX_BLOCK_DISTANCES // node_count)
    for rows in np.split(np.arange(location_count), range(block_size, location_count, block_size)):
        block = dijkstra(adjacency, indices=rows)[:, :location_count]
        block[np.arange(len(rows)), rows] = np.inf
        lengths = block[np.isfinite(block)]
        moments += len(lengths), lengths.sum(), lengths @ lengths
        targets[rows] = block.argpartition(degree - 1)[:, :degree]
        distances[rows] = np.take_along_axis(block, targets[rows], 1)

    mean, mean_square = moments[1:] / max(1, moments[0])
    variance = mean_square - mean**2
    sigma = math.sqrt(variance) if variance > 1e-12 * mean_square else 0  # beyond rounding
    sources, ranks = np.nonzero(np.isfinite(distances))
    weights = apply_gaussian_kernel(distances[sources, ranks], sigma)
    return Graph.from_weights(location_count, sources, targets[sources, ranks], weights)
