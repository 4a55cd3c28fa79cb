"""data.end and data.groups."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from stforecast.data.groups import Group
from stforecast.data.snapshot import compute_snapshot_id, write_snapshot
from stforecast.errors import UserError
from stforecast.ingest import read_data
from stforecast.ingest.assembly.axis import Span
from stforecast.ingest.settings import DataSettings
from stforecast.storage import open_store
from tests.support import read_panel, write_text

TIMES = pd.date_range("2024-03-30", periods=96, freq="h", tz="Europe/Paris")
READINGS = pd.DataFrame({"time": TIMES, "a": np.arange(96), "b": 1, "c": 2})


@pytest.mark.parametrize(
    ("end", "step_count"),
    [("2024-03-31", 47), ("2024-03-31T00:00", 25), ("2024-03-30T05:30Z", 7), ("2030-01-01", 96)],
)
def test_end_gives_the_snapshot_of_a_truncated_file(end, step_count, tmp_path):
    store = open_store(str(tmp_path))
    write_snapshot(store, "full", read_panel(READINGS))
    expected_id = compute_snapshot_id(read_panel(READINGS[:step_count]))
    assert compute_snapshot_id(read_panel(READINGS, end=end)) == expected_id
    stored = DataSettings(snapshot="full", end=end).model_dump(mode="json")
    assert compute_snapshot_id(read_data(DataSettings(**stored), store).panel) == expected_id


def test_end_excludes_later_locations_and_finer_rows():
    rows = READINGS.melt("time", var_name="location", value_name="flow")
    rows = rows[(rows.location != "c") | (rows.time > TIMES[60])]
    panel = read_panel(rows, end="2024-03-30T13:00", interval="12h", aggregate="mean")
    assert panel.locations == ("a", "b")
    assert panel.values[:, 0, 0].tolist() == [5.5, 12.5]


def test_end_applies_to_arrays_and_simulated_data(tmp_path):
    np.save(path := tmp_path / "flow.npy", np.ones((72, 2)))
    assert len(read_panel(str(path), start="2024-01-01", interval="1h", end="2024-01-02")) == 48
    assert len(read_data(DataSettings(simulated={}, end="2024-03-05")).panel) == 96


def test_end_before_the_first_reading_is_an_error():
    for source in ({"readings": READINGS}, {"simulated": {}}):
        with pytest.raises(UserError, match=r"data\.end: 2020-01-01 is before the first reading"):
            read_data(DataSettings(**source, end="2020-01-01"))


def test_groups_are_stored_and_lose_retired_members(tmp_path):
    store = open_store(str(tmp_path))
    text = "Group;Sensor;Method\nring;b;mean\nRing;A;\nnorth;c;\nring;b;Mean\n"
    groups = write_text(tmp_path / "groups.csv", text)
    panel = read_panel(READINGS, groups=groups)
    assert panel.groups == (Group("north", ("c",), "sum"), Group("ring", ("a", "b"), "mean"))
    write_snapshot(store, "full", panel)
    for source in ({"snapshot": "full"}, {"readings": READINGS, "groups": groups}):
        retired = read_data(DataSettings(**source, retired=["a", "c"]), store).panel
        assert retired.groups == (Group("ring", ("b",), "mean"),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group,location\nring,a\nring,z\n", "row 3, has the location 'z'"),
        ("group,location\na,b\n", "row 2, has the group 'a', which is a location's id"),
        ("group,location,method\nring,a,max\n", "row 2, has the method 'max'"),
        ("group,location,method\nring,a,sum\nring,b,mean\n", "row 3, .* a second method"),
        ("group,location\nring,a\n,b\n", "row 3, needs both"),
        ("x,y\nring,a\n", "needs the columns `group` and `location`"),
    ],
)
def test_invalid_groups_name_the_row(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_panel(READINGS, groups=write_text(tmp_path / "groups.csv", text))


def test_night_omits_a_group_with_an_absent_member():
    groups = pd.DataFrame({"group": ["ring", "ring", "north"], "location": ["a", "z", "c"]})
    data = read_data(DataSettings(readings=READINGS, groups=groups), None, Span(timedelta(days=2)))
    assert data.panel.groups == (Group("north", ("c",), "sum"),)
