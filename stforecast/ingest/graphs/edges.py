"""Edge lists: rows of from, to, and a distance or a weight."""

import logging

import numpy as np

from stforecast.errors import InputFileError
from stforecast.ingest.graphs.base import Edges, Nodes
from stforecast.ingest.names import format_names, normalise_location_id
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.tables.base import Table

logger = logging.getLogger(__name__)

SOURCE_PATTERN = r"(from|source|src|origin|start).*|u|i"
TARGET_PATTERN = r"(to|target|dst|dest|destination|end)( .*|id|node)?|v|j"
DISTANCE_PATTERN = r"(cost|dist|length).*"
WEIGHT_PATTERN = r"weights?"


def read_edge_list(table: Table, nodes: Nodes, settings: DataSettings) -> Edges:
    endpoint_columns, value_columns = _find_columns(table)
    if not table.head:
        raise InputFileError(table.name, f"{table.name} has no edges.")
    texts, numbers = table.read_columns(endpoint_columns, value_columns)
    sources, targets = (text.map_values(normalise_location_id) for text in texts)
    values = numbers[:, 0] if value_columns else np.ones(len(sources))
    is_nonblank = (sources != "") | (targets != "")
    is_invalid = is_nonblank & (
        (sources == "") | (targets == "") | ~np.isfinite(values) | (values < 0)
    )
    if is_invalid.any():
        raise table.locate_row(is_invalid.argmax().item()).create_error(
            "needs two locations, and a distance or weight of 0 or more."
        )
    names, name_indices = np.unique(
        [sources[is_nonblank], targets[is_nonblank]], return_inverse=True
    )
    indices = nodes.assign_unmatched_indices(_match_nodes(names.tolist(), nodes, table.name))
    indices = indices[name_indices.reshape(2, -1)]
    is_matched = indices < len(nodes.ids)
    if not (is_matched if settings.graph_completion else is_matched.all(axis=0)).any():
        raise InputFileError(
            table.name,
            f"{table.name} does not fit the readings: none of its edges joins two of their ids. "
            f"It names {format_names(names.tolist(), 3)}, and they {format_names(nodes.ids, 3)}.",
        )
    has_weights = bool(value_columns) and value_columns == table.match_columns(WEIGHT_PATTERN)
    are_distances = (
        settings.graph_values == "distances" if settings.graph_values else not has_weights
    )
    return Edges(indices[0], indices[1], values[is_nonblank], are_distances)


def has_endpoint_columns(table: Table) -> bool:
    return len(table.match_columns(SOURCE_PATTERN)) == len(table.match_columns(TARGET_PATTERN)) == 1


def _find_columns(table: Table) -> tuple[list[int], list[int]]:
    """Return the endpoint and value columns: by name, or without a header, by order."""
    value_columns, column_count = (
        (table.match_columns(WEIGHT_PATTERN) or table.match_columns(DISTANCE_PATTERN))[:1],
        len(table.header),
    )
    if has_endpoint_columns(table) and (value_columns or column_count == 2):
        return table.match_columns(SOURCE_PATTERN) + table.match_columns(
            TARGET_PATTERN
        ), value_columns
    if column_count == 3 and value_columns == [2]:
        return [0, 1], value_columns
    if column_count in (2, 3) and not (
        table.match_columns(SOURCE_PATTERN) or table.match_columns(TARGET_PATTERN) or value_columns
    ):
        table.set_has_header(False)
        return [0, 1], [2][: column_count - 2]
    raise InputFileError(
        table.name,
        f"{table.name} is not an edge list or a square matrix: it starts with "
        f"{format_names(table.header, 6)}. Give it the header from,to,distance or from,to,weight.",
    )


def _match_nodes(names: list[str], nodes: Nodes, file_name: str) -> np.ndarray:
    """Match by id; or by column index, if all names are indices and none is an id or one is 0."""
    indices = nodes.find_indices(names)
    if (indices >= 0).all():
        return indices
    if not nodes.has_ids:
        raise InputFileError(
            file_name,
            f"{file_name} does not fit the readings: it names {names[indices.argmin()]!r}, "
            "but their "
            f"{len(nodes.ids)} locations are numbered 0 to {len(nodes.ids) - 1}. "
            "Use the graph of these readings, or list their ids in a file named by data.ids.",
        )
    id_by_number = {str(index): id_ for index, id_ in enumerate(nodes.file_order or ())}
    if id_by_number.keys() >= set(names) and ("0" in names or (indices < 0).all()):
        logger.warning(
            "Graph: its numbers are not all ids, so they index the readings' columns from 0"
        )
        return nodes.find_indices(id_by_number[name] for name in names)
    return indices
