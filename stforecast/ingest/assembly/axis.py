"""Construction of one regular time axis from the timestamps of all files."""

import logging
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from stforecast.data.timeline import MAX_UTC_OFFSET, SECONDS_PER_DAY, Timeline, to_local_time
from stforecast.errors import UserError
from stforecast.ingest.ambiguity import format_choices
from stforecast.ingest.assembly.timestamp_index import TimestampIndex
from stforecast.ingest.names import format_names
from stforecast.ingest.readings.base import Readings
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.times.conventions import SECONDS_PER_HOUR, infer_typical_gap
from stforecast.ingest.times.end import create_early_end_error
from stforecast.ingest.times.zones import (
    INVALID_INSTANT,
    Instants,
    Timestamps,
    convert_to_instants,
    convert_to_local_seconds,
    localise_to_instants,
)
from stforecast.settings import format_duration

logger = logging.getLogger(__name__)

MAX_IRREGULAR_GAP = 60  # seconds; the resolution of timestamps that follow no schedule
MIN_REPORTING_SHARE = 0.25  # of the locations, at each timestamp of such a short interval
MIN_OUTLIER_GAP = timedelta(days=300)  # a few timestamps this far from all others are errors
MAX_FINAL_GAP = timedelta(weeks=1)  # before a last timestamp that most locations have


@dataclass(frozen=True)
class TimeAxis:
    timeline: Timeline
    zone: str | None
    edges: np.ndarray  # [T + 1] the instant at which each step starts
    instants: list[Instants]  # of each file's timestamps
    ignored: str | None  # describes the readings that `Span.before` excluded, if any
    trailing: str | None  # describes the readings that were excluded as ahead of all others

    def find_steps(self, instants: np.ndarray) -> np.ndarray:
        """Return the step that contains each instant, or -1 outside the axis."""
        steps = np.searchsorted(self.edges, instants, "right") - 1
        return np.where(steps < len(self.edges) - 1, steps, -1)


class Span(NamedTuple):
    """The requested time range: `length` up to `end`, or up to the latest reading."""

    length: timedelta
    end: datetime | None = None
    before: datetime | None = None  # readings from this time on are ignored
    is_live: bool = False  # `before` is the current time in UTC, not the data's local time

    def get_cutoff(self, zone: str | None) -> pd.Timestamp:
        """Return `before` in the data's local time, which without a zone may be ahead of UTC."""
        assert self.before
        cutoff = to_local_time(self.before, zone)
        return cutoff + MAX_UTC_OFFSET if self.is_live and not zone else cutoff


def build_time_axis(
    timestamps: TimestampIndex, settings: DataSettings, span: Span | None, max_step_count: int
) -> TimeAxis:
    """Build the regular axis that covers the readings in `span`, or all readings.

    Raises:
        InputFileError: A timestamp is an outlier or lies between steps, or the axis would exceed
            `max_step_count` steps.
        UserError: No interval can be inferred, or `span` is outside the readings.
    """
    zone, instants = timestamps.zone, np.unique(timestamps.earliest[timestamps.has_reading])
    if settings.end and not len(instants):
        raise create_early_end_error(settings.end)
    if not len(instants):
        raise UserError(f"data.timezone: the clock in {zone} skips all times of these readings.")
    _validate_no_outliers(instants, timestamps)
    ignored = trailing = None
    if span and span.before:
        is_past = instants < span.get_cutoff(zone).timestamp()
        instants, ignored_instants = instants[is_past], instants[~is_past]
        if len(ignored_instants):
            ignored = (
                f"Readings at {len(ignored_instants):,} time(s) "
                f"after {span.before:%Y-%m-%d %H:%M%z} are "
                f"ignored: {timestamps.describe_instant(ignored_instants[0])}."
            )
        if not len(instants):
            raise UserError(f"data.readings has no reading before nightly.as_of ({span.before}).")
    latest_instant = instants[-1]
    if span and not (span.end or timestamps.has_events):
        instants, trailing = _drop_trailing_instants(instants, timestamps, settings)
        _validate_latest_instant(instants, timestamps)
    local_seconds = convert_to_local_seconds(instants, zone)
    interval = (
        int(settings.interval.total_seconds())
        if settings.interval
        else _infer_interval(local_seconds, timestamps.files[-1].load())
    )
    # Steps that do not divide an hour cannot align with both UTC and local time. They follow local
    # time, so one of them is longer or shorter at a daylight saving transition.
    uses_local_time = zone is None or SECONDS_PER_HOUR % interval > 0
    times = local_seconds if uses_local_time else instants

    if settings.aggregate:
        phase = (times[0] - local_seconds[0]) % interval
    else:
        phase = np.bincount(times % interval).argmax()
        if (is_misaligned := times % interval != phase).any():
            raise timestamps.create_error(
                instants[is_misaligned.argmax()],
                f"which lies between the steps of "
                f"{format_duration(timedelta(seconds=interval))}. Correct it, or set "
                "data.interval and data.aggregate (sum, mean or count) to aggregate finer rows.",
            )
    start, end = times.min(), times.max()
    if span:
        if span.end:
            end = _convert_origin_to_instant(span.end, zone)
            if not instants[0] <= end <= instants[-1]:
                raise UserError(
                    f"origin: {span.end} lies outside the readings. "
                    f"{timestamps.describe_instant(instants[0])}, "
                    f"and {timestamps.describe_instant(instants[-1])}."
                )
            end = convert_to_local_seconds(np.array([end]), zone)[0] if uses_local_time else end
        start = max(start, end - int(span.length.total_seconds()))
    start -= (start - phase) % interval
    if (end - start) // interval >= max_step_count:
        raise timestamps.create_error(
            instants[0],
            f"and {timestamps.describe_instant(instants[-1])}. That is more than the "
            f"{max_step_count:,} steps that fit for these locations and channels. "
            "Give a shorter span, "
            "or a longer data.interval with data.aggregate.",
        )
    edges = np.arange(start, end + interval + 1, interval)
    if uses_local_time and zone:
        edges = localise_to_instants(edges, zone, is_dst=True, nonexistent="shift_forward")
    if latest_instant < edges[-1]:
        trailing = None  # they are aggregated into the last step
    elif trailing:
        logger.warning(trailing)
    start_time = datetime(1970, 1, 1) + timedelta(seconds=int(start))
    timeline = Timeline(start_time, timedelta(seconds=interval), None if uses_local_time else zone)
    return TimeAxis(timeline, zone, edges, timestamps.split_by_file(), ignored, trailing)


def _infer_interval(local_seconds: np.ndarray, last_readings: Readings) -> int:
    """Return the typical gap. Seconds or a minute must be the rule, not one of many gaps."""
    times = np.unique(local_seconds)
    if not times[1:].size:
        raise UserError(
            "data.readings all have one time, which gives no interval. Set data.interval."
        )
    gap = infer_typical_gap(times)
    description = (
        f"are {format_duration(timedelta(seconds=gap))} apart, which does not divide a day"
    )
    choices: dict[str, dict[str, str]] = {}
    if gap <= MAX_IRREGULAR_GAP:
        rows_per_time = len(last_readings.values) / len(last_readings.timestamps)
        share = rows_per_time * last_readings.values.shape[1] / len(last_readings.locations)
        if share < MIN_REPORTING_SHARE or (np.diff(times) == gap).mean() < 0.5:
            description = "have irregular times"
            choices["if they are regular readings, most of which are missing"] = {
                "interval": f"{gap}s"
            }
    if choices or SECONDS_PER_DAY % gap:
        aggregations = {
            f"to {purpose}": {"interval": "15min", "aggregate": method}
            for method, purpose in (
                ("count", "count rows such as trips"),
                ("sum", "add up their values"),
                ("mean", "average their values"),
            )
        }
        raise UserError(
            f"data.readings {description}. Any interval that divides a day will do. "
            f"{format_choices(aggregations | choices)}"
        )
    return gap


def _validate_no_outliers(instants: np.ndarray, timestamps: TimestampIndex) -> None:
    max_outlier_count = max(1, len(instants) // 1000)
    for gap_index in np.flatnonzero(np.diff(instants) > MIN_OUTLIER_GAP.total_seconds()):
        count_before, count_after = gap_index + 1, len(instants) - gap_index - 1
        if min(count_before, count_after) <= max_outlier_count:
            raise timestamps.create_error(
                instants[gap_index + (count_after <= count_before)],
                f"which is more than "
                f"{MIN_OUTLIER_GAP.days} days from the other readings. Correct or remove that row.",
            )


def _drop_trailing_instants(
    instants: np.ndarray, timestamps: TimestampIndex, settings: DataSettings
) -> tuple[np.ndarray, str | None]:
    """Drop and describe the instants at which a few locations are ahead of all others."""
    activity = timestamps.read_recent_activity(instants, set(settings.retired or ()))
    if not activity or (end := activity.find_common_end()) == instants[-1]:
        return instants, None
    ids = [activity.ids[index] for index in np.flatnonzero(activity.last_instants > end)]
    description = (
        f"Readings at {len(ids)} location(s) ({format_names(ids, 5)}) are ignored, because they "
        f"are up to {(instants[-1] - end) / SECONDS_PER_HOUR:.3g} hours ahead of all others: "
        f"{timestamps.describe_instant(instants[-1])}."
    )
    return instants[instants <= end], description


def _validate_latest_instant(instants: np.ndarray, timestamps: TimestampIndex) -> None:
    """Reject an isolated latest timestamp, which would become the origin of all forecasts."""
    if instants[2:].size and instants[-1] - instants[-2] > max(
        MAX_FINAL_GAP.total_seconds(), np.diff(instants[:-1]).max()
    ):
        raise timestamps.create_error(
            instants[-1],
            "which stands alone, long after all others. "
            "Correct or remove that row, or set the origin.",
        )


def _convert_origin_to_instant(time: datetime, zone: str | None) -> int:
    offset = time.utcoffset()
    if offset is not None and not zone:
        raise UserError(f"The origin {time} has an offset from UTC, but the data has no time zone.")
    local_seconds = np.array([time.replace(tzinfo=None)], "datetime64[s]").astype(np.int64)
    seconds = np.nan if offset is None else offset.total_seconds()
    (earliest,), (latest,) = convert_to_instants(
        Timestamps(local_seconds, np.array([seconds])), zone
    )
    if earliest == INVALID_INSTANT or earliest != latest:
        raise UserError(f"The clock in {zone} skips or repeats {time}. Add its offset from UTC.")
    return int(earliest)
