"""node2vec vectors of a graph, computed once and cached in the output store."""

import logging

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from stforecast.data.graph import Graph
from stforecast.settings import Settings, compute_hash
from stforecast.storage.array_cache import ArrayCache

logger = logging.getLogger(__name__)

ALGORITHM_VERSION = 1  # part of the cache key


class Node2VecSettings(Settings):
    dimensions: PositiveInt = 64
    walks: PositiveInt = 10
    walk_length: PositiveInt = 80
    window: PositiveInt = 10
    p: PositiveFloat = 2.0
    q: PositiveFloat = 1.0


def load_node_vectors(cache: ArrayCache, graph: Graph, settings: Node2VecSettings) -> np.ndarray:
    """Return vectors [N, dimensions]. Cached ones are read without importing node2vec."""
    key = get_cache_key(graph, settings)
    arrays = cache.get_or_compute(key, lambda: {"vectors": _run_node2vec(graph, settings)})
    return arrays["vectors"]


def get_cache_key(graph: Graph, settings: Node2VecSettings) -> str:
    return f"node_vectors/{compute_hash(ALGORITHM_VERSION, graph.size, graph.to_lists(), settings)}"


def _run_node2vec(graph: Graph, settings: Node2VecSettings) -> np.ndarray:
    import networkx
    from node2vec import Node2Vec

    logger.info(f"Computing node2vec vectors for {graph.size} locations")
    digraph = networkx.DiGraph()
    digraph.add_weighted_edges_from((node, node, 1.0) for node in range(graph.size))
    digraph.add_weighted_edges_from(zip(*graph.to_lists(), strict=True))
    # The result is deterministic only with one worker and a seed in both calls.
    node2vec = Node2Vec(
        digraph,
        dimensions=settings.dimensions,
        walk_length=settings.walk_length,
        num_walks=settings.walks,
        p=settings.p,
        q=settings.q,
        workers=1,
        seed=1,
        quiet=True,
    )
    vectors = node2vec.fit(window=settings.window, min_count=1, workers=1, seed=1).wv
    return np.stack([vectors[str(node)] for node in range(graph.size)])
