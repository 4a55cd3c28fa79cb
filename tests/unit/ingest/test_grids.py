"""DeepST's HDF5 files, holidays and weather."""

from datetime import date

import h5py
import numpy as np
import pandas as pd
import pytest

from stforecast import UserError
from stforecast.data.snapshot import compute_snapshot_id
from tests.support import get_readings, read_panel, write_text
from tests.support.grids import format_slots, write_h5

TIMES = pd.date_range("2023-12-30", periods=96, freq="h")
FLOWS = np.arange(96 * 2 * 6.0).reshape(96, 2, 2, 3)


@pytest.fixture
def flows_path(tmp_path):
    return write_h5(tmp_path / "flows.h5", format_slots(TIMES), data=FLOWS)


def test_grid_file_gives_cells_channels_and_adjacency(flows_path):
    panel = read_panel(flows_path)
    assert (panel.grid, panel.channels) == ((2, 3), ("inflow", "outflow"))
    assert panel.values[5, panel.locations.index("r1c2"), 1] == FLOWS[5, 1, 1, 2]
    assert panel.timeline.get_timestamps(np.arange(96)).tolist() == TIMES.tolist()
    assert np.flatnonzero(panel.graph.to_adjacency()[1]).tolist() == [0, 1, 2, 4]


def test_overlapping_shuffled_files_give_same_snapshot(flows_path, tmp_path):
    rows = np.random.default_rng(0).permutation(np.r_[48:96, 50, 50])
    early_path = write_h5(
        tmp_path / "a.h5", format_slots(TIMES[:50], first=0), text=True, data=FLOWS[:50]
    )
    late_path = write_h5(tmp_path / "b.h5", format_slots(TIMES[rows]), data=FLOWS[rows].astype(int))
    assert compute_snapshot_id(read_panel([late_path, early_path])) == compute_snapshot_id(
        read_panel(flows_path)
    )


def test_only_missing_slots_and_negative_flows_are_masked(tmp_path):
    data, kept_steps = FLOWS.copy(), np.r_[0:30, 31:48, 72:96]
    data[7, 1, 0, 2] = -1
    panel = read_panel(
        write_h5(tmp_path / "flows.h5", format_slots(TIMES[kept_steps]), data=data[kept_steps])
    )
    assert np.flatnonzero(panel.observed.any(axis=(1, 2))).tolist() == kept_steps.tolist()
    assert panel.observed.sum() == data[kept_steps].size - 1 and np.isnan(
        get_readings(panel)[7, 2, 1]
    )


@pytest.mark.parametrize(
    ("dates", "data", "message"),
    [
        ([*format_slots(TIMES[:-1]), format_slots(TIMES)[0]], FLOWS, "data.duplicates"),
        ([*format_slots(TIMES[:-1]), "2024013201"], FLOWS, "row 95, has the date '2024013201'"),
        ([*format_slots(TIMES[:-1]), "2024010226"], FLOWS, "row 95, has the highest slot"),
        (format_slots(TIMES), FLOWS[:, 0], r"\(dates, channels, rows, columns\)"),
        (format_slots(TIMES), h5py.ExternalLink("other.h5", "data"), "another file|It must hold"),
    ],
)
def test_invalid_grid_file_is_rejected(dates, data, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_panel(write_h5(tmp_path / "flows.h5", dates, data=data))


@pytest.mark.parametrize(
    "text",
    [
        "20240101\n20241225\n",
        "\ufeff2024-12-25\r\n\r\n2024-01-01",
        "Name;Date\nNew Year;01/01/2024\nXmas;25/12/2024\n",
    ],
)
def test_holiday_file_variants_give_same_dates(text, flows_path, tmp_path):
    timeline = read_panel(flows_path, holidays=write_text(tmp_path / "days.txt", text)).timeline
    assert timeline.holidays == (date(2024, 1, 1), date(2024, 12, 25))


def test_country_code_gives_holidays(flows_path):
    days = read_panel(flows_path, holidays="de-BY").timeline.holidays
    assert {date(2024, 1, 1), date(2024, 1, 6), date(2030, 10, 3)} <= set(days)
    with pytest.raises(UserError, match=r"data\.holidays.*XX"):
        read_panel(flows_path, holidays="XX")


def test_weather_join_has_no_lookahead(flows_path, tmp_path):
    half_hours = pd.date_range("2023-12-31", periods=48, freq="30min")[::-1]
    hours = (half_hours.hour + half_hours.minute / 60).to_numpy()
    h5_path = write_h5(tmp_path / "weather.h5", format_slots(half_hours, 48), Temperature=hours)
    pd.DataFrame({"Time": half_hours, "Temperature": hours}).to_csv(
        tmp_path / "weather.csv", sep=";", decimal=","
    )
    expected = np.r_[[np.nan] * 24, np.arange(24) + 0.5, 23.5, 23.5, [np.nan] * 46]
    for file in (h5_path, str(tmp_path / "weather.csv")):
        panel = read_panel(flows_path, weather=file)
        assert panel.weather_names == ("temperature",)
        np.testing.assert_array_equal(panel.weather[:, 0], expected)


def test_daily_weather_is_available_at_end_of_day(flows_path, tmp_path):
    text = "date,sky,rain\n2023-12-30,Clear,0\n2023-12-31,Snow,7\n"
    panel = read_panel(flows_path, weather=write_text(tmp_path / "daily.csv", text))
    assert panel.weather_names == ("rain", "sky=clear", "sky=snow")
    assert np.isnan(panel.weather[22]).all()
    assert panel.weather[[23, 46, 47]].tolist() == [[0, 1, 0], [0, 1, 0], [7, 0, 1]]
