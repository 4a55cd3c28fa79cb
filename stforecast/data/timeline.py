"""A regular time axis and its local calendar."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd

DAY = timedelta(days=1)
SECONDS_PER_DAY = 86_400
EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday
MIN_UTC_OFFSET, MAX_UTC_OFFSET = timedelta(hours=-12), timedelta(hours=14)  # of any zone


@dataclass(frozen=True)
class Timeline:
    """Maps step indices to timestamps. Negative steps and steps past the data are valid too.

    Attributes:
        start: The naive timestamp of step 0: UTC if `timezone` is set, else local time.
        interval: The duration of a step.
        timezone: An IANA time zone name.
        holidays: Local dates.
    """

    start: datetime
    interval: timedelta
    timezone: str | None = None
    holidays: tuple[date, ...] = ()

    @property
    def slots_per_day(self) -> int:
        return DAY // self.interval

    @property
    def steps_since_epoch(self) -> int:
        """The number of whole intervals from 1970-01-01 to step 0."""
        return (self.start - datetime(1970, 1, 1)) // self.interval

    def get_timestamps(self, steps: np.ndarray) -> pd.DatetimeIndex:
        """Return the timestamps of `steps`, which are naive unless `timezone` is set."""
        times = pd.DatetimeIndex(np.datetime64(self.start) + steps * np.timedelta64(self.interval))
        return times.tz_localize("UTC").tz_convert(self.timezone) if self.timezone else times

    def get_seconds(self, steps: np.ndarray) -> np.ndarray:
        """Return the starts of `steps` in seconds since 1970, on the same clock as `start`."""
        start = np.datetime64(self.start, "s").astype(np.int64)
        return start + steps * int(self.interval.total_seconds())

    def convert_time(self, time: datetime, zone: str | None) -> pd.Timestamp:
        """Convert `time` so that it is comparable with the result of `get_timestamps`.

        A timeline with long steps has no `timezone`, and uses the naive local time of `zone`.
        """
        local_time = to_local_time(time, self.timezone or zone)
        return local_time if self.timezone else local_time.tz_localize(None)

    def get_calendar(self, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each step's weekday (Monday is 0) and slot of the day, in local time."""
        seconds = self._get_local_seconds(steps)
        days = seconds // SECONDS_PER_DAY
        slots = (seconds - days * SECONDS_PER_DAY) // int(self.interval.total_seconds())
        return (days + EPOCH_WEEKDAY) % 7, slots

    def get_epoch_days(self, steps: np.ndarray) -> np.ndarray:
        """Return each step's local date, in days since 1970-01-01."""
        return self._get_local_seconds(steps) // SECONDS_PER_DAY

    def is_holiday(self, steps: np.ndarray) -> np.ndarray:
        """Return whether each step's local date is in `holidays`."""
        holiday_epoch_days = np.array(self.holidays, "datetime64[D]").astype(np.int64)
        return np.isin(self.get_epoch_days(steps), holiday_epoch_days)

    def shift_back_days(self, steps: np.ndarray, days: int | np.ndarray) -> np.ndarray:
        """Return the steps with the same local time as `steps`, `days` days earlier.

        An ambiguous local time gives its first occurrence, and a nonexistent one gives -1.
        The two arguments broadcast.
        """
        if not self.timezone:
            return steps - days * self.slots_per_day
        local = self.get_timestamps(steps).tz_localize(None).to_numpy() - days * np.timedelta64(DAY)
        indices, distinct = pd.factorize(local.ravel())  # localising is slow
        is_dst = np.ones(len(distinct), bool)
        times = pd.DatetimeIndex(distinct).tz_localize(self.timezone, is_dst, nonexistent="NaT")
        shifted = ((times.tz_convert(None) - self.start) // self.interval).fillna(-1)
        return np.array(shifted, np.int64)[indices].reshape(local.shape)

    def _get_local_seconds(self, steps: np.ndarray) -> np.ndarray:
        """Return the starts of `steps` in seconds since 1970, on the local clock."""
        seconds = self.get_seconds(np.asarray(steps, np.int64))
        if not self.timezone:
            return seconds
        times = pd.DatetimeIndex(seconds.view("datetime64[s]"), tz="UTC")
        return times.tz_convert(self.timezone).tz_localize(None).to_numpy().view(np.int64)


def to_local_time(time: datetime, zone: str | None) -> pd.Timestamp:
    """Return `time` in `zone`, or without a zone, drop its UTC offset."""
    if not zone:
        return pd.Timestamp(time.replace(tzinfo=None))
    if time.tzinfo:
        return pd.Timestamp(time).tz_convert(zone)
    return pd.Timestamp(time).tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
