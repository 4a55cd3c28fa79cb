"""A rectangular grid of cells, which are indexed as locations in row-major order."""

from typing import NamedTuple

import numpy as np

from stforecast.data.graph import Graph


class Grid(NamedTuple):
    rows: int
    columns: int

    def list_cell_ids(self) -> tuple[str, ...]:
        return tuple(f"r{row}c{column}" for row, column in np.ndindex(self))

    def build_graph(self) -> Graph:
        """Return the graph with an edge in each direction between cells that share a side."""
        cells = np.arange(self.rows * self.columns).reshape(self)
        left_or_upper = np.r_[cells[:, :-1].ravel(), cells[:-1].ravel()]
        right_or_lower = np.r_[cells[:, 1:].ravel(), cells[1:].ravel()]
        sources = np.r_[left_or_upper, right_or_lower]
        targets = np.r_[right_or_lower, left_or_upper]
        return Graph.from_weights(cells.size, sources, targets, np.ones(len(sources)))
