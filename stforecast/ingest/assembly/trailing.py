"""Detection of readings at a few locations that are hours ahead of all other readings."""

from collections.abc import Collection, Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np

from stforecast.data.panel import iter_row_slices
from stforecast.ingest.readings.base import Readings
from stforecast.ingest.readings.parsed import ParsedFile
from stforecast.ingest.times.conventions import SECONDS_PER_HOUR

HOURS_PER_DAY = 24
LOOKBACK_DATE_COUNT = 9  # dates with readings, so that a gap of weeks does not hide earlier ones
MAX_LEAD_SECONDS = 3600  # locations may be this far apart, since their readings arrive separately
# The largest shares of the expected locations whose trailing readings are ignored.
MAX_CONTINUOUS_SHARE = 0.1  # if they continue without a gap
MAX_SHARE_AFTER_GAP = 0.25  # if they follow an unusual gap in all readings
MAX_ISOLATED_SHARE, MAX_ISOLATED_INSTANTS = 0.5, 3  # if they also have only this many timestamps


class RecentActivity(NamedTuple):
    """When each of N locations has reported. Instants are Unix times in seconds."""

    instants: np.ndarray  # sorted and distinct
    hours: np.ndarray  # [H] the distinct hours of `instants`
    has_reading: np.ndarray  # [H, N]
    ids: list[str]  # [N]
    last_instants: np.ndarray  # [N]

    @classmethod
    def from_files(
        cls,
        files: Iterable[tuple[ParsedFile, np.ndarray]],
        instants: np.ndarray,
        retired_ids: Collection[str],
    ) -> "RecentActivity | None":
        """Load the files that cover the last LOOKBACK_DATE_COUNT dates of `instants`.

        Return None if too many locations have reported at the end for any to be ahead. That is
        the usual case, and reads only the last rows.

        Args:
            files: Each file, with the instants of its timestamps.
            instants: The sorted, distinct instants of the readings to consider.
            retired_ids: Locations to exclude.
        """
        dates = instants // (SECONDS_PER_HOUR * HOURS_PER_DAY)
        instants = instants[dates >= np.unique(dates)[-LOOKBACK_DATE_COUNT:][0]]
        hours = np.unique(instants // SECONDS_PER_HOUR)
        selected = [
            (file, times, in_range)
            for file, times in files
            if (in_range := (times >= instants[0]) & (times <= instants[-1])).any()
        ]
        id_set = set[str]().union(*(file.load().locations for file, _, _ in selected))
        latest_ids = set[str]()
        for file, times, in_range in selected:
            if (is_latest := in_range & (times >= instants[-1] - MAX_LEAD_SECONDS)).any():
                latest_ids.update(_list_reporting_ids(file.load(), is_latest))
        if len(latest_ids.difference(retired_ids)) > MAX_ISOLATED_SHARE * len(id_set):
            return None
        ids = sorted(id_set)
        has_reading = np.zeros((len(hours), len(ids)), bool)
        last_instants = np.full(len(ids), instants[0])
        for file, times, in_range in selected:
            readings = file.load()
            columns = np.searchsorted(ids, readings.locations)
            hour_indices = np.searchsorted(hours, times // SECONDS_PER_HOUR)
            for indices, locations in readings.iter_observations(retired_ids):
                mask = in_range[indices]
                selected_indices, selected_columns = indices[mask], columns[locations[mask]]
                has_reading[hour_indices[selected_indices], selected_columns] = True
                np.maximum.at(last_instants, selected_columns, times[selected_indices])
        return cls(instants, hours, has_reading, ids, last_instants)

    def find_common_end(self) -> int:
        """Return the latest instant, disregarding a few locations that are ahead of the others."""
        end = self.instants[-1]
        for instant in np.unique(self.last_instants)[::-1]:
            ahead_count = np.count_nonzero(self.last_instants > instant)
            if ahead_count > MAX_ISOLATED_SHARE * len(self.ids):
                break
            if end - instant > MAX_LEAD_SECONDS and ahead_count <= self._get_limit(instant, end):
                end = instant
        return int(end)

    def _get_limit(self, start: int, end: int) -> float:
        """Return the largest count of locations whose readings in (start, end] are ignored."""
        first_hour, last_hour = start // SECONDS_PER_HOUR, end // SECONDS_PER_HOUR
        active_count = self._count_locations(first_hour - HOURS_PER_DAY, first_hour)
        # The same hours on earlier days, so that sparse nights and weekends are expected.
        counts = [
            self._count_locations(first_hour - lag, min(last_hour - lag, first_hour))
            for lag in HOURS_PER_DAY * np.arange(1, 8)
        ]
        usual_count = np.median([count for count in counts if count] or [active_count])
        expected_count = min(active_count, float(usual_count), counts[-1] or active_count)

        gaps, index = np.diff(self.instants), np.searchsorted(self.instants, start)
        is_usual_gap = gaps[index] <= MAX_LEAD_SECONDS or (gaps[:index] == gaps[index]).sum() > 1
        if is_usual_gap or expected_count < active_count / 2:
            return MAX_CONTINUOUS_SHARE * expected_count
        is_isolated = len(gaps) - index <= MAX_ISOLATED_INSTANTS
        return (MAX_ISOLATED_SHARE if is_isolated else MAX_SHARE_AFTER_GAP) * expected_count

    def _count_locations(self, after_hour: int, last_hour: int) -> int:
        start, stop = np.searchsorted(self.hours, [after_hour, last_hour], "right")
        return int(self.has_reading[start:stop].any(axis=0).sum())


def _list_reporting_ids(readings: Readings, is_selected: np.ndarray) -> Iterable[str]:
    """Return the locations with a reading at a timestamp that `is_selected` [timestamps]."""
    has_reading = np.zeros(len(readings.locations), bool)
    for row_slice in iter_row_slices(readings.values):
        rows = np.flatnonzero(is_selected.take(readings.timestamp_indices[row_slice]))
        is_observed = ~np.isnan(readings.values[row_slice][rows]).all(axis=2)
        if readings.location_indices is None:
            has_reading |= is_observed.any(0)
        else:
            has_reading[readings.location_indices[row_slice][rows[is_observed[:, 0]]]] = True
    return compress(readings.locations, has_reading)
