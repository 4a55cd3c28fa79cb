"""Conversion of rows with `start`, `stop`, `location` and `value` to a value for each step."""

import numpy as np
import pandas as pd

from stforecast.data.covariates import Covariate, CovariateSpec
from stforecast.data.timeline import Timeline
from stforecast.ingest.weather import MIN_VALIDITY_SECONDS


def bridge_gaps(rows: pd.DataFrame) -> pd.DataFrame:
    """Extend a row of a time series to its location's next row, if that follows within hours."""
    next_starts = rows.sort_values("start").groupby("location")["start"].shift(-1)
    next_starts = next_starts.reindex(rows.index)
    is_bridged = next_starts.between(rows["stop"], rows["start"] + MIN_VALIDITY_SECONDS)
    return rows.assign(stop=next_starts.where(is_bridged, rows["stop"]).astype(np.int64))


def build_covariate(spec: CovariateSpec, rows: pd.DataFrame, timeline: Timeline) -> Covariate:
    """Return the mean of `rows` over each step of `timeline`, from its first step on.

    Where rows overlap, events have the largest value. In a time series the last row decides, and
    a location's own row overrides one for the whole network.
    """
    origin, interval = timeline.get_seconds(np.array(0)), int(timeline.interval.total_seconds())
    rows = rows[rows["stop"] > origin]
    if rows.empty:
        return Covariate(spec, np.zeros(0, np.int64), (), np.full((1, 1), np.nan, np.float32))
    bounds = rows[["start", "stop"]].to_numpy()
    step_starts = np.union1d(
        bounds - (bounds - origin) % interval, bounds + (origin - bounds) % interval
    )
    times = np.union1d(bounds, step_starts)
    ids = pd.Index(sorted({"", *rows["location"].unique()}))

    # A cell for each row and each interval between two of `times` that it covers.
    first, stop = np.searchsorted(times, bounds).T
    row_indices = np.arange(len(rows)).repeat(stop - first)
    time_indices = np.arange(len(row_indices)) + (stop - np.cumsum(stop - first))[row_indices]
    cells = time_indices, ids.get_indexer(rows["location"])[row_indices]
    table = np.full((len(times), len(ids)), np.nan, np.float32)
    values = rows["value"].to_numpy(np.float32)[row_indices]
    if spec.is_event:
        np.fmax.at(table, cells, values)
        table = np.fmax(table, table[:, :1])
    else:
        table[cells] = values
        table = np.where(np.isnan(table), table[:, :1], table)

    if len(times) > len(step_starts):
        durations = np.diff(times, append=times[-1] + interval)[:, None]
        sums, covered, total = (
            np.add.reduceat(x * durations, np.searchsorted(times, step_starts))
            for x in (np.nan_to_num(table), table == table, 1)
        )
        table = sums / np.where(covered, total if spec.is_event else covered, np.nan)
    table = np.concatenate([np.full((1, len(ids)), np.nan), table], dtype=np.float32)
    is_equal = (table[1:] == table[:-1]) | (np.isnan(table[1:]) & np.isnan(table[:-1]))
    is_change = ~is_equal.all(1)
    return Covariate(spec, step_starts[is_change], tuple(ids[1:]), table[np.r_[True, is_change]])
