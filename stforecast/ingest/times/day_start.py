"""Service days, whose rows after midnight carry the date of the evening before."""

from datetime import time

import numpy as np

from stforecast.data.timeline import SECONDS_PER_DAY
from stforecast.ingest.times.parsing import ParsedTimes

MAX_CLOCK_CHANGE_SECONDS = 3600


def apply_day_start(times: ParsedTimes, day_start: time, are_ends: bool) -> ParsedTimes:
    """Move the times before `day_start` to the next date. With `are_ends`, also those at it."""
    start_seconds = 3600 * day_start.hour + 60 * day_start.minute
    return times._replace(
        days=times.days + (times.day_seconds < start_seconds + (are_ends and start_seconds > 0))
    )


def find_day_start(days: np.ndarray, day_seconds: np.ndarray) -> int | None:
    """Return the time of day at which each date's rows start, if they then pass midnight.

    Args:
        days: The dates of one location's rows, in the order of the file.
        day_seconds: Their times of day.
    """
    if not len(days):
        return None
    is_same_day, gaps = np.diff(days) == 0, np.diff(day_seconds)
    if (gaps >= 0).all():  # the usual order of one date's rows
        return None
    if (gaps[is_same_day] < 0).sum() > (gaps[is_same_day] > 0).sum():  # newest first
        days, day_seconds, is_same_day, gaps = (
            days[::-1],
            day_seconds[::-1],
            is_same_day[::-1],
            -gaps[::-1],
        )
    first_seconds = day_seconds[np.r_[True, ~is_same_day]]
    wrap_count = (is_same_day & (gaps < -SECONDS_PER_DAY / 2)).sum()
    if wrap_count < max(1, len(first_seconds) // 2) or is_same_day.sum() < 3 * len(first_seconds):
        return None
    start = int(np.bincount(first_seconds).argmax())
    seconds = days * SECONDS_PER_DAY + day_seconds
    moved_seconds = seconds + SECONDS_PER_DAY * (day_seconds < start)
    # With the right start, the rows are in order, and no gap opens between them.
    descent_count = (is_same_day & (np.diff(moved_seconds) < -MAX_CLOCK_CHANGE_SECONDS)).sum()
    is_plausible = descent_count <= wrap_count // 10 and np.ptp(moved_seconds) <= np.ptp(seconds)
    return start if is_plausible else None
