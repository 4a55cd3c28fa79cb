"""Time and peak memory of graph completion and node2vec, on simulated roads between real sensors.

    python -m benchmarks.shortest_paths ca_meta.csv [SENSORS]

Each sensor is connected in both directions to its nearest eight, and to the next one from south
to north, so that all pairs have a path.
"""

import resource
import sys
import tempfile
import time

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from stforecast.data.node_vectors import Node2VecSettings, load_node_vectors
from stforecast.ingest.graphs.base import Edges
from stforecast.ingest.graphs.shortest_paths import build_shortest_path_graph
from stforecast.storage import open_store
from stforecast.storage.array_cache import ArrayCache


def print_cost(label: str, start_time: float) -> None:
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{label}: {time.process_time() - start_time:.1f} CPU seconds, peak {peak_gb:.2f} GB")


def main(coordinates: str, sensor_count: str = "8600") -> None:
    points = pd.read_csv(coordinates)[: int(sensor_count)].sort_values("Lat")[["Lat", "Lng"]].values
    nodes = np.arange(len(points))
    neighbours = np.c_[KDTree(points).query(points, 9)[1], np.roll(nodes, 1)]
    pairs = np.array([nodes.repeat(neighbours.shape[1]), neighbours.ravel()])
    sources, targets = np.unique(np.c_[pairs, pairs[::-1]], axis=1)
    distances = np.linalg.norm(points[sources] - points[targets], axis=1)

    start_time = time.process_time()
    graph = build_shortest_path_graph(Edges(sources, targets, distances, True), len(points))
    print_cost(f"Shortest paths, {len(graph.weights):,} edges", start_time)
    start_time = time.process_time()
    with tempfile.TemporaryDirectory() as output:
        load_node_vectors(ArrayCache(open_store(output)), graph, Node2VecSettings())
    print_cost("node2vec", start_time)


if __name__ == "__main__":
    main(*sys.argv[1:])
