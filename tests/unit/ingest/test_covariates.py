"""The meaning of the rows of data.covariates."""

import numpy as np
import pandas as pd
import pytest

from stforecast.data.snapshot import compute_snapshot_id, open_snapshot, write_snapshot
from stforecast.errors import UserError
from stforecast.storage import open_store
from tests.support import read_panel, write_text

TIMES = pd.date_range("2024-03-30", periods=48, freq="h")
READINGS = pd.DataFrame({"time": TIMES, "a": np.arange(48), "b": 1, "c": 2})


@pytest.fixture
def read_text(tmp_path):
    def read_values(text, readings=READINGS, **settings):
        path = write_text(tmp_path / "closures-2024.csv", text)
        return get_values(read_panel(readings, covariates=path, **settings))

    return read_values


def get_values(panel):
    """Return [96, N or 1] by label."""
    steps = np.arange(96)
    return {
        c.spec.label: c.get_values(panel.timeline, steps, panel.locations) for c in panel.covariates
    }


def test_intervals_are_events_that_extend_past_the_readings(read_text):
    values = read_text(
        "start,end,sensor,lanes,description\n"
        "2024-03-30 08:30,2024-03-30 11:00,A,2,resurfacing\n"
        "2024-03-30 10:00,2024-03-30 12:00,a,1,overlapping\n"
        "2024-04-01,2024-04-01,,1,everywhere\n"
    )
    expected = np.zeros((96, 3))
    expected[8:12, 0], expected[48:72] = [1, 2, 2, 1], 1
    assert list(values) == ["lanes"]
    np.testing.assert_array_equal(values["lanes"], expected)


@pytest.mark.parametrize(
    ("text", "steps"),
    [
        ("date\n2024-03-31\n", range(24, 48)),
        ("time\n2024-03-30 19:30\n2024-04-01 15:00\n", [19, 63]),
        ("date,from,to\n2024-03-30,08:00,10:00\n", [8, 9]),
        ("StartDate,StartTime,EndDate,EndTime\n30.03.2024,23:00,31.03.2024,01:00\n", [23, 24]),
        ("start,end\n2024-04-02 22:00,9999-12-31\n", [94, 95]),
        ("start,end\n45381.25,45381.375\n", [6, 7, 8]),
        ("start,end\n", []),
    ],
)
def test_table_without_values_is_an_indicator_named_after_its_file(text, steps, read_text):
    assert np.flatnonzero(read_text(text)["closures"]).tolist() == list(steps)


def test_time_series_is_unknown_without_a_row_and_later_files_override():
    times = pd.date_range("2024-03-30", periods=20, freq="3h")
    history = pd.DataFrame({"time": times, "rain": np.arange(20.0)}).drop([4, 5])
    update = pd.DataFrame({"time": times[-2:], "rain": [50, -999]})
    expected = np.r_[np.arange(20.0).repeat(3), np.full(36, np.nan)]
    expected[12:18], expected[54:57] = np.nan, 50
    values = get_values(read_panel(READINGS, covariates=[history, update]))
    np.testing.assert_array_equal(values["rain"][:, 0], expected)


def test_finer_rows_are_averaged_in_the_time_zone_of_the_readings():
    times = pd.date_range("2024-03-29 23:00", periods=96, freq="30min", tz="UTC")
    readings = READINGS.assign(time=times[::2].tz_convert("Europe/Paris"))
    covariates = pd.DataFrame({"time": times, "wind": np.arange(96)})
    values = get_values(read_panel(readings, covariates=covariates))
    np.testing.assert_array_equal(values["wind"][:48, 0], 0.5 + 2 * np.arange(48))


def test_text_gives_categories_and_booleans_give_numbers(read_text):
    values = read_text("date,Kind,closed\n2024-03-30,Match,no\n2024-04-01,fair,TRUE\n")
    daily = {label: x[::24, 0].tolist() for label, x in values.items()}
    assert daily == {
        "closed": [0, 0, 1, 0],
        "kind=fair": [0, 0, 1, 0],
        "kind=match": [1, 0, 0, 0],
        "kind=*": [1, 0, 1, 0],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start,end,location\n2024-03-30,2024-03-31,z\n", "row 2, has a location .* 'z'"),
        ("start,end\n2024-03-30,2024-03-31\n2024-03-31,2024-03-29\n", "row 3, ends before"),
        ("start,end\n2024-03-30,2024-03-31\n2024-03-31,\n", "row 3, needs a start and an end"),
        ("time,rain\n2024-03-30,1\n2024-03-31,2\n2024-04-01,wet\n", "row 4, .* 'wet'"),
        ("time,rain\n2024-03-30T08:00Z,1\n", "offsets from UTC"),
        ("rain,wind\n1,2\n", "needs a header with `time`"),
    ],
)
def test_invalid_table_names_the_problem(text, message, read_text):
    with pytest.raises(UserError, match=message):
        read_text(text)


def test_snapshot_stores_few_values_and_its_id_depends_on_future_rows(tmp_path):
    closures = pd.DataFrame({"date": ["2024-03-30", "2024-04-02"], "location": ["b", "c"]})
    panel, store = read_panel(READINGS, covariates=closures), open_store(str(tmp_path))
    assert panel.covariates[0].table.shape == (5, 3)
    write_snapshot(store, "id", panel)
    stored = open_snapshot(store, "id")
    np.testing.assert_equal(get_values(stored.slice_before_step(10)), get_values(panel))
    assert compute_snapshot_id(stored) == compute_snapshot_id(panel)
    changed = read_panel(READINGS, covariates=closures.replace("2024-04-02", "2024-04-03"))
    assert compute_snapshot_id(changed) != compute_snapshot_id(panel)


def test_long_event_is_announced_only_at_its_own_location():
    rows = [("2024-03-30", "2024-04-30", "", 1), ("2024-03-31", "2024-04-20", "b", 2)]
    rows.append(("2024-05-05", "2024-05-06", "", 1))
    events = pd.DataFrame(rows, columns=["start", "end", "location", "size"])
    is_announced = read_panel(READINGS, covariates=events).find_announced(24 * np.array([0, 1, 36]))
    assert is_announced.tolist() == [[False] * 3, [False, True, False], [True] * 3]
