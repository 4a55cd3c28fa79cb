"""Runs of equal flags, as rows of the `alerts` table."""

from datetime import timedelta

import numpy as np
import pyarrow as pa

from stforecast.data.panel import iter_row_slices
from stforecast.faults.blocks import accumulate_evidence
from stforecast.faults.detection import Faults
from stforecast.faults.rules import MIN_RISE_DURATION, Flag

POINT_ALERT_DURATION = timedelta(days=1)  # for which a location's last spike or invalid run is open
KINDS = [(Flag.UNUSUAL_TRAFFIC if flag is Flag.NEW_LEVEL else flag).name.lower() for flag in Flag]


def build_alerts(faults: Faults) -> pa.Table:
    """Return a row for each episode, with the columns of `alerts` other than `name`."""
    panel, step_count = faults.panel, len(faults.panel)
    starts, stops, locations, channels, flags = _find_runs(faults.flags)
    is_last = np.zeros(len(flags), bool)
    for flag in (Flag.SPIKE, Flag.INVALID):
        (rows,) = np.nonzero(flags == flag)
        series = locations[rows] * len(panel.channels) + channels[rows]
        is_last[rows] = np.diff(series, append=-1) != 0
    is_recent = stops > step_count - POINT_ALERT_DURATION // panel.timeline.interval
    observed = np.where(flags == Flag.MISSING, np.nan, panel.values[starts, locations, channels])
    expected = faults.expected[faults.blocks.of_steps[starts], locations, channels]
    stops = np.where(is_last & is_recent, step_count, stops)
    ids = pa.array(panel.locations).take(locations)
    tables = [_build_rows(faults, ids, channels, flags, starts, stops, observed, expected)]

    for channel, network in enumerate(faults.networks):
        # The first week has no weekly reference, so its weekend would be unusual.
        is_unusual = network.is_unusual & ~network.is_export_error
        is_unusual &= faults.blocks.starts >= 7 * panel.timeline.slots_per_day
        durations = accumulate_evidence(is_unusual & network.is_known, ~is_unusual)
        is_lasting = np.r_[durations >= faults.blocks.count_blocks(MIN_RISE_DURATION), False]
        if not is_lasting.any():
            continue
        by_step = is_lasting[faults.blocks.completed, None, None] * np.uint8(Flag.UNUSUAL_TRAFFIC)
        starts, stops, _, _, flags = _find_runs(by_step)
        ratios, ones = network.upper[faults.blocks.completed[starts]], np.ones(len(starts), int)
        ids = pa.nulls(len(starts), pa.string())
        tables.append(_build_rows(faults, ids, channel * ones, flags, starts, stops, ratios, ones))
    return pa.concat_tables(tables).sort_by("start")


def _find_runs(flags: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the start, stop, location, channel and flag of each run, by series and then time."""
    width, earlier, later = flags[0].size, flags[:-1], flags[1:]
    boundaries = [np.flatnonzero(flags[0])]
    for chunk in iter_row_slices(later):
        indices = np.flatnonzero(later[chunk] != earlier[chunk])
        boundaries.append(indices + (chunk.start + 1) * width)
    boundaries.append(np.flatnonzero(flags[-1]) + flags.size)
    steps, series = np.divmod(np.concatenate(boundaries), width)
    order = np.argsort(series, kind="stable")
    steps, (locations, channels) = steps[order], np.divmod(series[order], flags.shape[2])
    values = flags[steps.clip(max=len(flags) - 1), locations, channels] * (steps < len(flags))
    (rows,) = np.nonzero(values)
    return steps[rows], steps[rows + 1], locations[rows], channels[rows], values[rows]


def _build_rows(
    faults: Faults,
    ids: pa.Array,
    channels: np.ndarray,
    flags: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    observed: np.ndarray,
    expected: np.ndarray,
) -> pa.Table:
    panel, timestamp = faults.panel, pa.timestamp("ms", "UTC")
    start_times, stop_times = (
        panel.timeline.get_timestamps(steps).as_unit("ms") for steps in (starts, stops)
    )
    return pa.table(
        {
            "location": ids,
            "channel": pa.array(panel.channels).take(channels),
            "kind": pa.array(KINDS).take(flags),
            "start": pa.array(start_times).cast(timestamp),
            "end": pa.array(stop_times.where(stops < len(panel))).cast(timestamp),
            "observed": pa.array(observed.astype(float), from_pandas=True),
            "expected": pa.array(expected.astype(float), from_pandas=True),
            "timezone": pa.repeat(pa.scalar(panel.timeline.timezone, pa.string()), len(ids)),
            "simulated": pa.repeat(panel.simulated, len(ids)),
        }
    )
