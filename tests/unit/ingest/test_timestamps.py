"""Unix times, compact dates and two-digit years."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from stforecast import UserError
from tests.support import read_panel, write_text


def read_timestamps(cells, directory, header="time,flow\n", **settings):
    text = header + "".join(f"{cell},1\n" for cell in cells)
    panel = read_panel(write_text(directory / "readings.csv", text), **settings)
    return panel.timeline.get_timestamps(np.arange(len(panel))).tolist()


@pytest.mark.parametrize("suffix", ["", ".0", "000", "000000", "000000000"])
@pytest.mark.parametrize(
    "start",
    ["1995-06-01", "2001-09-09", "2024-01-01", "2030-03-17", "2038-01-19", "2100-01-01"],
)
def test_unix_times_are_parsed_in_every_unit(start, suffix, tmp_path):
    expected = pd.date_range(start, periods=24, freq="h", tz="UTC")
    cells = [f"{time.timestamp():.0f}{suffix}" for time in expected]
    assert read_timestamps(cells, tmp_path) == expected.tolist()


@pytest.mark.parametrize("header", ["", "epoch,flow\n", "time_utc,flow\n"])
def test_unix_times_are_detected_when_some_resemble_compact_dates(header, tmp_path):
    seconds = range(2024010300, 2024010300 + 6 * 3600, 300)
    expected = pd.date_range("2034-02-20 01:05", periods=72, freq="5min", tz="UTC")
    assert read_timestamps(seconds, tmp_path, header) == expected.tolist()


def test_time_format_forces_unix_times(tmp_path):
    cells = [2024010300, 2024010600]
    assert read_timestamps(cells, tmp_path, interval="1d")[0] == datetime(2024, 1, 3)
    expected = pd.date_range("2034-02-20 01:05", periods=2, freq="5min", tz="UTC")
    assert read_timestamps(cells, tmp_path, time_format="%s") == expected.tolist()
    with pytest.raises(UserError, match="row 4, has the time 'Total'"):
        read_timestamps([*cells, "Total"], tmp_path, time_format="%s")


@pytest.mark.parametrize("timezone", [None, "UTC"])
@pytest.mark.parametrize("time_format", ["%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("start", ["1999-12-31 12:00", "2024-01-01 12:00", "2034-02-20 12:00"])
def test_compact_dates_are_not_read_as_unix_times(start, time_format, timezone, tmp_path):
    expected = pd.date_range(start, periods=24, freq="h", tz=timezone)
    cells = expected.strftime(time_format)
    assert read_timestamps(cells, tmp_path, utc=bool(timezone)) == expected.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        [2024010110, 2024010111, 2024013212],
        [2024130110, 2024130111, 2024130112],
        [2024010147, 2024010148, 2024010149],
    ],
    ids=["invalid day", "day before month", "slots instead of hours"],
)
def test_invalid_compact_dates_are_rejected(cells, tmp_path):
    with pytest.raises(UserError, match="where a time should be"):
        read_timestamps(cells, tmp_path)


def test_long_ids_beside_dates_are_not_unix_times(tmp_path):
    text = "".join(f"449812345,2024-01-01 0{hour}:00,1\n" for hour in range(3))
    path = write_text(tmp_path / "readings.csv", text)
    panel = read_panel(path, columns={"location": 0, "values": 2})
    assert (panel.locations, panel.timeline.start) == (("449812345",), datetime(2024, 1, 1))


@pytest.mark.parametrize("date_format", ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%d%b%y"])
@pytest.mark.parametrize("year", [1969, 1975, 1999, 2024, 2067])
def test_two_digit_years_are_1969_to_2068(year, date_format, tmp_path):
    expected = pd.date_range(f"{year}-12-30", periods=4, freq="D")
    assert read_timestamps(expected.strftime(date_format), tmp_path) == expected.tolist()
