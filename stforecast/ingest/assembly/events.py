"""Rows that are events, such as trips: a step without rows has the count and the sum 0."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from stforecast.data.timeline import SECONDS_PER_DAY
from stforecast.errors import InputFileError
from stforecast.ingest.ambiguity import format_choices
from stforecast.ingest.readings.parsed import ParsedFile
from stforecast.ingest.row_arrays import find_rows
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.times.zones import INVALID_INSTANT, Instants

logger = logging.getLogger(__name__)

MAX_SAMPLE_ROWS = 2**20
MAX_INSPECTED_ROWS = 2**23  # a sample of whole locations is larger if there are few
GAP_TOLERANCE = 0.2  # a gap this close to its location's median is regular
MAX_EVENT_REGULARITY, MIN_READING_REGULARITY = 0.35, 0.6  # random arrivals have 0.14
MAX_READING_REPEAT_SHARE = 0.2  # for timestamps in seconds or minutes
MAX_STRAY_DATE_SHARE = 0.01  # of a typical date's timestamps
MIN_REPEATED_TIMES, MIN_REPEATED_SHARE = 10, 0.9  # for two files with the same events
MIN_OUTAGE_EVENTS = 100  # expected in a day or more without any
MAX_EDGE_PROBABILITY = 1e-4  # that a complete step's events all lie as far from its edge


def detect_events(
    files: Sequence[ParsedFile], seconds: Sequence[np.ndarray], settings: DataSettings
) -> bool:
    """Return whether rows are events: as configured, or for a sum, if their times are irregular.

    Args:
        files: The readings.
        seconds: The time of each timestamp of each file.
        settings: The `data` section of the config.

    Raises:
        InputFileError: The rows may be events or readings.
    """
    if settings.has_events or settings.events is False or "sum" not in settings.aggregation_methods:
        return settings.has_events
    file, times = max(zip(files, seconds, strict=True), key=lambda pair: pair[0].has_reading.sum())
    if np.gcd.reduce(np.diff(times[file.has_reading]), initial=0) not in range(1, 61):
        return False  # on a clock with longer steps than a minute
    readings = file.load()
    indices, locations = readings.timestamp_indices, readings.location_indices
    locations = np.broadcast_to(np.int32(0), len(indices)) if locations is None else locations
    stride = len(indices) // MAX_SAMPLE_ROWS + 1
    sample = find_rows(
        lambda location, index: (location % stride == 0) & file.has_reading[index],
        locations,
        indices,
    )[:MAX_INSPECTED_ROWS]
    rows = pd.DataFrame({"location": locations[sample], "time": times[indices[sample]]})
    gaps = rows.sort_values("time").groupby("location").time.diff().dropna()
    positive_gaps = gaps[gaps > 0]
    ratios = positive_gaps / positive_gaps.groupby(rows.location).transform("median")
    regularity = ((ratios - 1).abs() <= GAP_TOLERANCE).mean()
    is_dense = (gaps == 0).mean() > MAX_READING_REPEAT_SHARE and not settings.duplicates
    if regularity <= MAX_EVENT_REGULARITY or (
        regularity >= MIN_READING_REGULARITY and not is_dense
    ):
        return bool(regularity <= MAX_EVENT_REGULARITY)
    choices = {
        "if rows are events such as trips, so that a step without rows is 0": {"events": True},
        "if rows are regular readings, so that such a step is missing": {"events": False},
    }
    raise InputFileError(
        file.name, f"{file.name} may hold events or readings. {format_choices(choices)}"
    )


def find_stray_dates(days: np.ndarray) -> np.ndarray:
    """Return which timestamps are on nearly empty `days` before or after all full ones."""
    distinct_days, codes, counts = np.unique(days, return_inverse=True, return_counts=True)
    full_days = distinct_days[counts > MAX_STRAY_DATE_SHARE * np.median(counts[codes])]
    return (days < full_days[0]) | (days > full_days[-1])


def find_repeated_events(files: Sequence[ParsedFile], instants: Sequence[np.ndarray]) -> np.ndarray:
    """Return which timestamps of all files have events that the next file repeats."""

    def count_events(index: int, start: int, end: int) -> pd.Series:
        readings, times = files[index].load(), instants[index]
        in_range = (times >= start) & (times <= end)
        rows = find_rows(in_range.take, readings.timestamp_indices)[:MAX_SAMPLE_ROWS]
        codes = (
            np.zeros_like(rows)
            if readings.location_indices is None
            else readings.location_indices[rows]
        )
        events = {
            "time": times[readings.timestamp_indices[rows]],
            "id": np.array(readings.locations)[codes],
        }
        return pd.DataFrame(events).value_counts()

    flags = [np.zeros(len(times), bool) for times in instants]
    spans = {}
    for index, (file, times) in enumerate(zip(files, instants, strict=True)):
        if len(times := times[file.has_reading & (times != INVALID_INSTANT)]):
            full_times = times[~find_stray_dates(times // SECONDS_PER_DAY)]
            spans[index] = full_times.min(), full_times.max()
    for earlier, later in pairwise(sorted(spans, key=spans.__getitem__)):
        start, end = spans[later][0], min(spans[earlier][1], spans[later][1])
        in_overlap = (instants[earlier] >= start) & (instants[earlier] <= end)
        if in_overlap.sum() < MIN_REPEATED_TIMES:
            continue
        counts, later_counts = count_events(earlier, start, end), count_events(later, start, end)
        if (later_counts.reindex(counts.index) == counts).mean() >= MIN_REPEATED_SHARE:
            flags[earlier] = in_overlap
            logger.warning(
                f"Counted once the events of {files[earlier].name} that {files[later].name} repeats"
            )
    return np.concatenate(flags)


def find_unknown_steps(instants: Instants, edges: np.ndarray) -> np.ndarray:
    """Return whether each step may lack events that took place, so that its 0 or total is wrong.

    Args:
        instants: Of the timestamps that have events.
        edges: The instant at which each step starts, shape [T + 1].
    """
    steps, later_steps = (np.searchsorted(edges, part, "right") - 1 for part in instants)
    is_ambiguous = steps != later_steps
    all_steps = np.arange(len(edges) - 1)
    in_repeated_hour = np.isin(all_steps, np.r_[steps[is_ambiguous], later_steps[is_ambiguous]])

    times = np.unique(instants.earliest[(steps >= 0) & (steps < len(all_steps))])
    first_indices = np.searchsorted(times, edges)
    counts, gaps = np.diff(first_indices), np.diff(times)
    in_outage = np.zeros(len(all_steps), bool)
    usual_gap = (
        gaps[gaps < SECONDS_PER_DAY].sum() / max(1, (gaps < SECONDS_PER_DAY).sum()) or np.inf
    )
    for index in np.flatnonzero(gaps >= max(SECONDS_PER_DAY, MIN_OUTAGE_EVENTS * usual_gap)):
        in_outage |= (edges[:-1] > times[index]) & (edges[1:] <= times[index + 1])

    is_partial, filled = np.zeros(len(all_steps), bool), np.flatnonzero(counts)
    leads, tails = (
        times[first_indices[filled]] - edges[filled],
        edges[filled + 1] - times[first_indices[filled + 1] - 1],
    )
    for index, margins in ((0, leads), (-1, tails)) if filled[1:].size else ():
        share = margins[index] / np.diff(edges)[filled[index]]
        is_unusual = share > 0.05 and margins[index] > 2 * np.quantile(
            np.delete(margins, index), 0.9
        )
        is_partial[filled[index]] |= (
            is_unusual and (1 - share) ** (counts[filled[index]] - 1) < MAX_EDGE_PROBABILITY
        )

    reasons = {
        "in the hour that repeats when daylight saving time ends": in_repeated_hour,
        "in a day or more without any event, as from a missing file": in_outage,
        "at the start or end of the data, which covers only a part of them": is_partial,
    }
    for reason, flags in reasons.items():
        if flags.any():
            logger.warning(f"Left out {flags.sum():,} step(s) {reason}")
    return in_repeated_hour | in_outage | is_partial
