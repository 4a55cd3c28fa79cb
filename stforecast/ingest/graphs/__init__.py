"""The road graph, from an edge list, a matrix, DCRNN's pickle or coordinates."""

import logging

import numpy as np

from stforecast.data.graph import WEIGHT_THRESHOLD, Graph
from stforecast.errors import UserError
from stforecast.ingest.graphs.base import Edges, Nodes
from stforecast.ingest.graphs.edges import read_edge_list
from stforecast.ingest.graphs.matrices import extract_matrix_edges, is_matrix, read_matrix
from stforecast.ingest.graphs.pickles import read_pickle
from stforecast.ingest.graphs.shortest_paths import build_shortest_path_graph
from stforecast.ingest.readings.arrays import load_array
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.tables import open_table
from stforecast.settings import strip_credentials
from stforecast.storage import get_suffix

logger = logging.getLogger(__name__)


def read_graph(settings: DataSettings, nodes: Nodes) -> Graph:
    """Read data.graph, and match its nodes to the locations in `nodes`.

    Raises:
        InputFileError: The file is invalid, or does not match the locations.
        UserError: data.graph_completion is set for a file of weights.
    """
    assert settings.graph
    file, name = settings.graph, f"data.graph: {strip_credentials(settings.graph)}"
    if get_suffix(file) in (".pkl", ".pickle"):
        edges = extract_matrix_edges(*read_pickle(file, name), nodes, name, settings)
    elif get_suffix(file) in (".npy", ".npz"):
        edges = extract_matrix_edges(load_array(file, name), None, nodes, name, settings)
    elif is_matrix(table := open_table(file, name, settings), nodes):
        edges = extract_matrix_edges(*read_matrix(table), nodes, name, settings)
    else:
        edges = read_edge_list(table, nodes, settings)
    if settings.graph_values == "links":
        edges = _convert_to_links(edges)
    edges, location_count = _drop_duplicate_edges(edges), len(nodes.ids)
    if not settings.graph_completion:
        return _build_weighted_graph(edges, location_count)
    if not edges.are_distances:
        raise UserError(
            f"data.graph_completion needs distances, but {name} is read as weights. Set "
            "data.graph_completion=null, or data.graph_values=distances if it holds distances."
        )
    graph = build_shortest_path_graph(edges, location_count)
    logger.info(
        f"Graph: {len(graph.weights)} edges by shortest paths; "
        f"{len(graph.find_isolated_nodes())} of {location_count} locations are isolated"
    )
    return graph


def _convert_to_links(edges: Edges) -> Edges:
    """Return an edge of weight 1 in both directions for each of `edges`."""
    sources, targets = np.r_[edges.sources, edges.targets], np.r_[edges.targets, edges.sources]
    return Edges(sources, targets, np.ones(len(sources)), are_distances=False)


def _drop_duplicate_edges(edges: Edges) -> Edges:
    """Keep the duplicate with the smallest distance or the largest weight."""
    order = np.argsort(edges.values if edges.are_distances else -edges.values)
    stride = edges.targets.max(initial=0) + 1
    pairs, first_indices = np.unique(
        (edges.sources * stride + edges.targets)[order], return_index=True
    )
    sources, targets = np.divmod(pairs, stride)
    return Edges(
        sources, targets, edges.values[order][first_indices].astype(float), edges.are_distances
    )


def _build_weighted_graph(edges: Edges, location_count: int) -> Graph:
    """Build the graph of the edges whose endpoints both have readings."""
    is_kept = (edges.sources < location_count) & (edges.targets < location_count)
    sources, targets, values = edges.sources[is_kept], edges.targets[is_kept], edges.values[is_kept]
    if not edges.are_distances:
        return Graph.from_weights(location_count, sources, targets, values)
    graph = Graph.from_distances(location_count, sources, targets, values)
    if dropped_count := (edge_count := int((sources != targets).sum())) - len(graph.weights):
        remedy = "" if len(graph.weights) else ". To keep them, give weights or no distances"
        logger.warning(
            f"Graph: {dropped_count} of {edge_count} edges weigh less than"
            f" {WEIGHT_THRESHOLD} and are "
            f"dropped; {len(graph.find_isolated_nodes())} of {graph.size} "
            f"locations are isolated{remedy}"
        )
    return graph
