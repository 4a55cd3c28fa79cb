"""Exclusion of the locations in data.retired."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from stforecast.data.graph import Graph
from stforecast.data.grid import Grid
from stforecast.data.groups import drop_group_members
from stforecast.data.panel import Panel
from stforecast.errors import UserError
from stforecast.ingest.names import format_names
from stforecast.ingest.readings.parsed import ParsedFile

logger = logging.getLogger(__name__)


def exclude_retired_timestamps(
    files: Sequence[ParsedFile], retired_ids: Collection[str]
) -> list[ParsedFile]:
    """Clear `has_reading` where only `retired_ids` report, so they do not affect the time axis.

    Raises:
        UserError: The data is a grid, or all of its locations are retired.
    """
    result, ids = [], set[str]()
    for file in files:
        readings, has_reading = file.load(), np.zeros_like(file.has_reading)
        for timestamp_indices, _ in readings.iter_observations(retired_ids):
            has_reading[timestamp_indices] = True
        ids.update(readings.locations)
        result.append(file._replace(has_reading=has_reading))
    _validate_retired_ids(retired_ids, ids - {""}, files[0].load().grid)
    return result


def drop_retired_locations(panel: Panel, retired_ids: Collection[str]) -> Panel:
    """Return `panel` without `retired_ids` and their edges.

    Raises:
        UserError: The data is a grid, or all of its locations are retired.
    """
    _validate_retired_ids(retired_ids, set(panel.locations), panel.grid)
    mask = np.array([id_ not in retired_ids for id_ in panel.locations])
    if mask.all():
        return panel
    return replace(
        panel.select_locations(mask),
        graph=panel.graph and select_subgraph(panel.graph, mask),
        groups=drop_group_members(panel.groups, retired_ids),
    )


def select_subgraph(graph: Graph, mask: np.ndarray) -> Graph:
    """Return the nodes that the boolean `mask` [N] selects, with the edges between them."""
    indices, is_kept = np.cumsum(mask) - 1, mask[graph.sources] & mask[graph.targets]
    sources, targets = indices[graph.sources[is_kept]], indices[graph.targets[is_kept]]
    return Graph(int(mask.sum()), sources, targets, graph.weights[is_kept])


def _validate_retired_ids(retired_ids: Collection[str], ids: set[str], grid: Grid | None) -> None:
    if grid:
        raise UserError("data.retired: a grid needs all of its cells. Remove data.retired.")
    if ids <= set(retired_ids):
        raise UserError("data.retired lists every location of the data. Remove some of its ids.")
    if unknown_ids := sorted(set(retired_ids) - ids):
        logger.warning(f"data.retired: the data has no location {format_names(unknown_ids)}")
