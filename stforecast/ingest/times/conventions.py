"""What a timestamp means: the start or the end of its period, perhaps recorded seconds late."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from stforecast.data.timeline import SECONDS_PER_DAY
from stforecast.ingest.ambiguity import format_choices
from stforecast.ingest.row_reference import RowLocator
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.times.clock import TimeHint
from stforecast.ingest.times.parsing import ParsedTimes
from stforecast.ingest.times.zones import Timestamps
from stforecast.settings import format_duration

SECONDS_PER_HOUR = 3600
# The possible steps of a regular clock in seconds, longest first.
STEPS = [step for step in range(SECONDS_PER_DAY, 9, -1) if SECONDS_PER_DAY % step == 0]
MAX_JITTER_SECONDS, MAX_JITTER_SHARE = 59, 0.2  # the share is of a step
MIN_SNAPPED_SHARE, MIN_LAST_MINUTE_SHARE = 0.95, 0.75  # of the timestamps
MIN_LAST_MINUTE_STEP = 300  # seconds
MAX_SAMPLE_COUNT = 4096  # of the distinct timestamps from which a step is inferred
CONVENTION_CHOICES = format_choices(
    {
        f"if a time is the {side} of its period": {"time_convention": side}
        for side in ("end", "start")
    }
)


class PeriodStarts(NamedTuple):
    timestamps: Timestamps
    elapsed_seconds: np.ndarray  # to subtract from each instant, after conversion from local time
    convention: str  # start, end, last_minute or mixed
    snapped_seconds: int  # the largest correction of a timestamp


def infer_typical_gap(times: np.ndarray) -> int:
    """Return the smallest frequent gap between two or more sorted, distinct `times`."""
    gaps, counts = np.unique(np.diff(times), return_counts=True)
    return int(gaps[counts >= counts.max() / 4][0])


def resolve_period_starts(
    times: ParsedTimes,
    file_indices: np.ndarray,
    hints: Sequence[TimeHint],
    settings: DataSettings,
    locate_row: RowLocator,
) -> PeriodStarts:
    """Convert each timestamp to the start of its period.

    Args:
        times: The timestamps of all files.
        file_indices: The file of each timestamp, in ascending order.
        hints: What each file's columns say about its times.
        settings: Provides data.interval, and data.time_convention if it is set.
        locate_row: Maps an index in `times` to its file and row.

    Raises:
        InputFileError: The timestamps may be starts or ends.
    """
    labels, offsets = times.to_timestamps()
    max_step = int(settings.interval.total_seconds()) if settings.interval else None
    sample = np.random.default_rng(0).permutation(np.unique(labels))[:MAX_SAMPLE_COUNT]
    may_be_ends = settings.time_convention != "start"
    ends = _round_up_last_minutes(labels, sample, max_step) if may_be_ends else None
    seconds = _snap_to_steps(labels, sample, max_step) if ends is None else ends
    distinct_seconds = np.unique(seconds)
    gaps = [infer_typical_gap(distinct_seconds)] if distinct_seconds[1:].size else []
    period = min(*gaps, max_step or SECONDS_PER_DAY, SECONDS_PER_DAY)
    if ends is not None:
        return PeriodStarts(
            Timestamps(ends - period, offsets), np.zeros_like(ends), "last_minute", 0
        )
    is_hour_24 = times.day_seconds == SECONDS_PER_DAY
    day_seconds = np.where(is_hour_24, SECONDS_PER_DAY, seconds % SECONDS_PER_DAY)
    is_end = np.full(len(seconds), settings.time_convention == "end")
    if not settings.time_convention:
        known_hints: dict[int | None, TimeHint] = {0: "start", 1: "end", None: "hours"}
        file_hints = [
            known_hints[settings.first_hour] if hint == "hours" else hint for hint in hints
        ]
        is_end = _find_ending_files(day_seconds, file_indices, file_hints, period, locate_row)[
            file_indices
        ]
    # Hours that count to 24 label a calendar. Other times are readings of a clock that may change.
    is_calendar = period > SECONDS_PER_HOUR or is_hour_24.any() or "hours" in hints
    shifts = period * is_end
    return PeriodStarts(
        Timestamps(seconds - shifts * is_calendar, offsets),
        shifts * (not is_calendar),
        "end" if is_end.all() else "mixed" if is_end.any() else "start",
        int(np.abs(seconds - labels).max()),
    )


def _round_up_last_minutes(
    seconds: np.ndarray, sample: np.ndarray, max_step: int | None
) -> np.ndarray | None:
    """Return the ends of periods that are named by their last minute or second, as in 00:14."""
    for step in STEPS:
        if MIN_LAST_MINUTE_STEP <= step <= (max_step or np.ptp(sample)) and step % 60 == 0:
            share = np.isin(-sample % step, (1, 60)).mean()
            if share >= MIN_LAST_MINUTE_SHARE:
                return seconds + -seconds % step
    return None


def _snap_to_steps(seconds: np.ndarray, sample: np.ndarray, max_step: int | None) -> np.ndarray:
    """Round to the longest step that nearly all timestamps miss by less than a minute."""
    for step in STEPS if (sample % 60).any() else ():
        tolerance = min(int(MAX_JITTER_SHARE * step), MAX_JITTER_SECONDS)
        if step > (max_step or np.ptp(sample) + 2 * tolerance):
            continue
        if ((sample + tolerance) % step <= 2 * tolerance).mean() >= MIN_SNAPPED_SHARE:
            errors = (seconds + tolerance) % step - tolerance
            return np.where(errors <= tolerance, seconds - errors, seconds)
    return seconds


def _find_ending_files(
    day_seconds: np.ndarray,
    file_indices: np.ndarray,
    hints: Sequence[TimeHint],
    period: int,
    locate_row: RowLocator,
) -> np.ndarray:
    """Return whether each file's times are ends. A file without evidence follows its neighbours."""

    def find_files(flags: np.ndarray) -> np.ndarray:
        return np.bincount(file_indices[flags], minlength=len(hints)) > 0

    def create_error(flags: np.ndarray, problem: str) -> Exception:
        return locate_row(int(flags.argmax())).create_error(
            f"{problem}, so its times may start or end their periods. {CONVENTION_CHOICES}"
        )

    is_hour_24, hint_array = day_seconds == SECONDS_PER_DAY, np.array(hints)
    has_hour_0, has_hour_24 = find_files(day_seconds == 0), find_files(is_hour_24)
    is_named_end = (hint_array == "end") & (period < SECONDS_PER_DAY)  # a date names a whole day
    is_named = is_named_end | (hint_array == "start")
    starts_after_one_period = day_seconds[day_seconds > 0].min(initial=SECONDS_PER_DAY) == period
    if (is_unclear := has_hour_24 & ~is_named & (has_hour_0 | (not starts_after_one_period))).any():
        first_time = format_duration(timedelta(seconds=period))
        problem = f"has the time 24:00, but its days do not start {first_time} after midnight"
        raise create_error(is_hour_24 & is_unclear[file_indices], problem)
    if not (is_named | has_hour_24).any() and starts_after_one_period:
        if "hours" in hints and day_seconds.max() == SECONDS_PER_DAY / 2 and not has_hour_0.any():
            raise locate_row(0).create_error(
                "has the hours 1 to 12 only. If they are half days, number the hours up to 24. "
                "If they are all mornings, set data.time_convention to end or start."
            )
        if "hours" in hints and not has_hour_0.any():
            raise create_error(day_seconds == period, "has the hour 1, and neither 0 nor 24")
        file_starts = np.flatnonzero(np.diff(file_indices, prepend=-1))
        if (
            period < SECONDS_PER_DAY
            and len(file_starts) > 1
            and (day_seconds[file_starts] == period).all()
            and (day_seconds[file_starts - 1] == 0).all()  # the last of each file
        ):
            raise create_error(
                day_seconds == period,
                "starts a period after midnight and ends at midnight, like all other files",
            )
    votes = np.select([is_named, has_hour_24, has_hour_0], [is_named_end, 1, 0], np.nan)
    return pd.Series(votes).ffill().bfill().to_numpy() == 1
