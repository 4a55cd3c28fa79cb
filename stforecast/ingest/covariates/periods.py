"""The period in which each row of a covariate table applies."""

import numpy as np
import pandas as pd
import pyarrow as pa

from stforecast.data.timeline import SECONDS_PER_DAY, Timeline
from stforecast.errors import InputFileError
from stforecast.ingest.tables.base import DictionaryColumn, Table
from stforecast.ingest.times.conventions import SECONDS_PER_HOUR, infer_typical_gap
from stforecast.ingest.times.parsing import parse_timestamps
from stforecast.ingest.times.zones import (
    INVALID_INSTANT,
    Timestamps,
    convert_to_instants,
    convert_to_local_seconds,
)

MAX_LOCAL_SECONDS = 2**32  # the year 2106; a later end, as in 9999, means "until further notice"
TIME_REMEDY = "Write its times like 2024-01-31 08:00."


def build_periods(
    table: Table,
    index: np.ndarray,
    starts: DictionaryColumn,
    ends: DictionaryColumn | None,
    date_order: str | None,
    timeline: Timeline,
    zone: str | None,
) -> pd.DataFrame:
    """Return `start` and `stop`, in the seconds of `Timeline.get_seconds`, and `has_end`.

    An end that is a date includes that day. Without an end, a date lasts a day, times at regular
    gaps last that gap, and any other time applies to the step that contains it.

    Args:
        table: For error messages.
        index: The rows to convert, none of which is blank.
        starts: The time or the start of all rows.
        ends: Their ends, if the table has any.
        date_order: The value of data.date_order.
        timeline: Of the readings.
        zone: Of the readings, and of times without an offset.

    Raises:
        InputFileError: A time is invalid, or a row ends before it starts.
    """
    if not len(index):
        return pd.DataFrame({"start": index, "stop": index, "has_end": True})
    columns = [starts, ends] if ends else [starts]
    cells = np.concatenate([column.map_values(str)[index] for column in columns])
    codes, texts = pd.factorize(cells)
    # Parse both columns together, since any one date may determine the order of day and month.
    parsed = parse_timestamps(
        pa.array(texts),
        lambda code: table.locate_row(index[np.argmax(codes == code) % len(index)]),
        zone=zone,
        date_order=date_order,
        remedy=TIME_REMEDY,
    ).to_timestamps()
    if not (zone or np.isnan(parsed.utc_offsets).all()):
        raise InputFileError(
            table.name,
            f"{table.name} has offsets from UTC, and the readings none. Set data.timezone.",
        )
    start_codes, end_codes = codes[: len(index)], codes[-len(index) :]
    is_midnight = parsed.local_seconds % SECONDS_PER_DAY == 0

    def convert_times(codes: np.ndarray, delay: np.ndarray | int = 0) -> np.ndarray:
        seconds = (parsed.local_seconds[codes] + delay).clip(max=MAX_LOCAL_SECONDS)
        return _convert_to_timeline(Timestamps(seconds, parsed.utc_offsets[codes]), timeline, zone)

    start, interval = convert_times(start_codes), int(timeline.interval.total_seconds())
    if ends:
        is_date = ~pd.Series(texts).str.contains(r":|\d[T ]\d\d$").to_numpy()[end_codes]
        is_day = is_midnight[end_codes] & (is_date | (start_codes == end_codes))
        stop = convert_times(end_codes, SECONDS_PER_DAY * is_day)
        if (stop < start).any():
            raise table.locate_row(index[np.argmax(stop < start)]).create_error(
                "ends before it starts. Correct it, with a date in both its start and its end."
            )
    else:
        duration = SECONDS_PER_DAY if is_midnight.all() else _find_regular_gap(np.unique(start))
        stop = convert_times(start_codes, duration).clip(min=start)
    is_instant = stop == start
    start -= is_instant * ((start - timeline.get_seconds(np.array(0))) % interval)
    stop = np.where(is_instant, start + interval, stop)
    return pd.DataFrame({"start": start, "stop": stop, "has_end": bool(ends)}, index)


def _find_regular_gap(times: np.ndarray) -> int:
    """Return the usual gap between the sorted `times`, or 0 if they follow no daily schedule."""
    if len(times) < 2:
        return 0
    gap, gaps = infer_typical_gap(times), np.diff(times)
    is_usual = (gaps == gap).sum() >= min(len(gaps), max(2, len(gaps) / 4))
    is_schedule = is_usual and SECONDS_PER_DAY % gap == 0
    return gap if is_schedule and (gap < SECONDS_PER_DAY or (gaps == gap).mean() > 0.9) else 0


def _convert_to_timeline(times: Timestamps, timeline: Timeline, zone: str | None) -> np.ndarray:
    instants = convert_to_instants(times, zone).earliest
    if (is_skipped := instants == INVALID_INSTANT).any():  # by a clock change
        later = times._replace(local_seconds=times.local_seconds + SECONDS_PER_HOUR)
        instants = np.where(is_skipped, convert_to_instants(later, zone).earliest, instants)
    return instants if timeline.timezone else convert_to_local_seconds(instants, zone)
