"""The timestamps of all files, as the instants at which their periods start."""

import logging
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stforecast.data.timeline import SECONDS_PER_DAY
from stforecast.errors import InputFileError
from stforecast.ingest.ambiguity import format_choices
from stforecast.ingest.assembly.events import detect_events, find_repeated_events, find_stray_dates
from stforecast.ingest.assembly.trailing import RecentActivity
from stforecast.ingest.readings.base import Readings
from stforecast.ingest.readings.parsed import ParsedFile
from stforecast.ingest.row_reference import RowReference
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.times.conventions import (
    PeriodStarts,
    infer_typical_gap,
    resolve_period_starts,
)
from stforecast.ingest.times.day_start import apply_day_start, find_day_start
from stforecast.ingest.times.end import get_stop_time
from stforecast.ingest.times.parsing import ParsedTimes, parse_timestamps
from stforecast.ingest.times.zones import (
    INVALID_INSTANT,
    Instants,
    OffsetSample,
    Timestamps,
    convert_to_instants,
    format_fixed_zone,
)

logger = logging.getLogger(__name__)

EXCLUDED_INSTANT = INVALID_INSTANT + 1  # off every axis, but not logged as a skipped time
MAX_INSPECTED_ROWS = 2**18  # of a file, for their order


class TimestampIndex:
    """The concatenated timestamps of all files, with their instants and source rows.

    Attributes:
        has_events: Whether the rows are events, whose timestamps are instants and not periods.
        convention: `event`, or as in `PeriodStarts`.
        offsets: A sample of the timestamps' own UTC offsets, if they have any.
    """

    def __init__(self, files: Sequence[ParsedFile], settings: DataSettings) -> None:
        self.files = files
        self._file_offsets = np.cumsum([0, *(len(file.timestamps) for file in files)])
        self._texts = pa.concat_arrays([file.timestamps for file in files])
        self._nonblank_indices = np.flatnonzero(pc.not_equal(self._texts, "").to_numpy(False))
        self.has_reading = np.concatenate([file.has_reading for file in files])
        if not self.has_reading.any():
            raise InputFileError(
                files[0].name,
                f"{files[0].name} holds no reading: all are blank or equal to data.missing.",
            )
        starts = self._resolve_starts(settings)
        self.convention, self.snapped_seconds = starts.convention, starts.snapped_seconds
        self.offsets = OffsetSample.from_timestamps(starts.timestamps)
        self.zone = settings.timezone or files[0].timezone or self._infer_zone(starts.timestamps)
        instants = np.array(convert_to_instants(starts.timestamps, self.zone))
        instants -= np.where(instants == INVALID_INSTANT, 0, starts.elapsed_seconds)
        self.earliest, self.latest = (self._expand(part, INVALID_INSTANT) for part in instants)
        if self.has_events and settings.duplicates != "sum":
            self.earliest[find_repeated_events(files, self._split(self.earliest))] = (
                EXCLUDED_INSTANT
            )
        if settings.end:
            is_later = self.earliest >= get_stop_time(settings.end, self.zone).timestamp()
            self.earliest[is_later] = self.latest[is_later] = EXCLUDED_INSTANT
        self.has_reading &= self.earliest > EXCLUDED_INSTANT

    @property
    def has_events(self) -> bool:
        return self.convention == "event"

    def locate_timestamp(self, index: int) -> RowReference:
        file_index = int(np.searchsorted(self._file_offsets, index, "right")) - 1
        return self.files[file_index].load().locate_value(index - self._file_offsets[file_index])

    def describe_instant(self, instant: int) -> str:
        index = self._find_instant(instant)
        return f"{self.locate_timestamp(index)} has the time {self._texts[index]}"

    def create_error(self, instant: int, problem: str) -> InputFileError:
        """Return an error in the first file that has a reading at `instant`."""
        file_name = self.locate_timestamp(self._find_instant(instant)).file_name
        return InputFileError(file_name, f"{self.describe_instant(instant)}, {problem}")

    def split_by_file(self) -> list[Instants]:
        return list(map(Instants, self._split(self.earliest), self._split(self.latest)))

    def read_recent_activity(
        self, instants: np.ndarray, retired_ids: set[str]
    ) -> RecentActivity | None:
        files = zip(self.files, self._split(self.earliest), strict=True)
        return RecentActivity.from_files(files, instants, retired_ids)

    def _resolve_starts(self, settings: DataSettings) -> PeriodStarts:
        file_indices = np.searchsorted(self._file_offsets, self._nonblank_indices, "right") - 1
        texts = self._texts.take(self._nonblank_indices)
        times = parse_timestamps(
            texts, self._locate_nonblank, file_indices, settings.timezone, settings.date_order
        )
        hints = [file.time_hint for file in self.files]
        if settings.day_start is not None:
            times = apply_day_start(
                times, settings.day_start, settings.time_convention == "end" or "end" in hints
            )
        timestamps = times.to_timestamps()
        if detect_events(
            self.files, self._split(self._expand(timestamps.local_seconds, 0)), settings
        ):
            self._exclude_stray_dates(times.days)
            return PeriodStarts(timestamps, np.zeros_like(times.days), "event", 0)
        if settings.day_start is None:
            times = self._resolve_midnight_wraps(times)
        return resolve_period_starts(times, file_indices, hints, settings, self._locate_nonblank)

    def _exclude_stray_dates(self, days: np.ndarray) -> None:
        has_reading = self.has_reading[self._nonblank_indices]
        stray_indices = self._nonblank_indices[has_reading][find_stray_dates(days[has_reading])]
        if len(stray_indices):
            self.has_reading[stray_indices] = False
            logger.warning(
                f"Left out the events at {len(stray_indices):,} time(s), on nearly empty dates "
                f"before or after all others: {self.locate_timestamp(stray_indices[0])} has "
                f"{self._texts[stray_indices[0]]}"
            )

    def _resolve_midnight_wraps(self, times: ParsedTimes) -> ParsedTimes:
        """Read a 00:00 that ends each date as 24:00. Later hours need data.day_start."""
        days, day_seconds = self._expand(times.days, 0), self._expand(times.day_seconds, -1)
        for file, file_days, seconds in zip(
            self.files, self._split(days), self._split(day_seconds), strict=True
        ):
            # A file lists its timestamps in the order of their first rows, so most need no loading.
            if not find_day_start(file_days[seconds >= 0], seconds[seconds >= 0]):
                continue
            indices = _list_first_location_timestamps(file.load())
            if not (day_start := find_day_start(file_days[indices], seconds[indices])):
                continue
            if day_start == infer_typical_gap(np.unique(seconds[indices])):
                seconds[seconds == 0] = SECONDS_PER_DAY
                continue
            text = f"{day_start // 3600:02}:{day_start // 60 % 60:02}"
            choices = {
                "if those after midnight belong to the next date": {"day_start": text},
                "if their date is right": {"day_start": "00:00"},
            }
            raise InputFileError(
                file.name,
                f"{file.name} lists each date's times from {text} until after midnight. "
                f"{format_choices(choices)}",
            )
        return times._replace(day_seconds=day_seconds[self._nonblank_indices])

    def _infer_zone(self, timestamps: Timestamps) -> str | None:
        if not self.offsets:
            return None
        if (is_naive := np.isnan(timestamps.utc_offsets)).any():
            raise self._locate_nonblank(int(is_naive.argmax())).create_error(
                "has a time without an offset from UTC, while others have one. Set data.timezone."
            )
        offsets = np.unique(self.offsets.offsets)
        if len(offsets) == 1:
            zone = format_fixed_zone(offsets[0])
            logger.warning(
                f"Days and hours follow {zone}, the only offset in the data. To anticipate a clock "
                "change, or for another clock, set data.timezone"
            )
            return zone
        local_sample = OffsetSample(*(array[self.offsets.offsets != 0] for array in self.offsets))
        if len(offsets) == 2 and not offsets.all() and not self.offsets.find_zone(search_all=False):
            return format_fixed_zone(local_sample.offsets[0])  # some files are in UTC
        if not (inferred_zone := self.offsets.find_zone() or local_sample.find_zone()):
            rare_offset = min(offsets, key=lambda offset: np.sum(timestamps.utc_offsets == offset))
            raise self._locate_nonblank(
                int(np.argmax(timestamps.utc_offsets == rare_offset))
            ).create_error(
                f"has the offset {format_fixed_zone(rare_offset)}, and no time zone has the "
                "offsets of all rows. Set data.timezone."
            )
        return inferred_zone

    def _locate_nonblank(self, index: int) -> RowReference:
        return self.locate_timestamp(self._nonblank_indices[index])

    def _find_instant(self, instant: int) -> int:
        return np.argmax(self.has_reading & (self.earliest == instant)).item()

    def _expand(self, values: np.ndarray, blank_value: int) -> np.ndarray:
        """Return `values` of the non-blank timestamps, with `blank_value` for the others."""
        result = np.full(len(self._texts), blank_value)
        result[self._nonblank_indices] = values
        return result

    def _split(self, values: np.ndarray) -> list[np.ndarray]:
        return [values[start:stop] for start, stop in pairwise(self._file_offsets.tolist())]


def _list_first_location_timestamps(readings: Readings) -> np.ndarray:
    """Return the timestamp index of each of one location's readings, in the order of the file."""
    rows = np.flatnonzero(~np.isnan(readings.values[:MAX_INSPECTED_ROWS]).all(axis=(1, 2)))
    if readings.location_indices is not None:
        rows = rows[readings.location_indices[rows] == readings.location_indices[rows[:1]]]
    return readings.timestamp_indices[rows]
