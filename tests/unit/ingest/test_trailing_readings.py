"""The latest step of simulated readings, when some locations are ahead of the others."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from stforecast.ingest import read_data
from stforecast.ingest.assembly.axis import Span
from stforecast.ingest.settings import DataSettings

TIMES = pd.date_range("2024-03-01", periods=12 * 24, freq="h", name="time")
END = 10 * 24 + 10  # an index in TIMES, at 10:00


@pytest.fixture(params=["long", "wide"])
def read_last_index(request, tmp_path):
    def read_index(observed):
        frame = pd.DataFrame(np.where(observed, 5.0, np.nan), TIMES).add_prefix("s")
        if request.param == "long":
            frame = frame.rename_axis(columns="sensor").stack().dropna().rename("flow")
        frame.to_csv(path := tmp_path / "counts.csv")
        settings = DataSettings(readings=str(path), interval="1h", layout=request.param)
        panel = read_data(settings, None, Span(timedelta(days=8))).panel
        return TIMES.get_loc(panel.timeline.get_timestamps(np.array([len(panel) - 1]))[0])

    return read_index


@pytest.mark.parametrize(
    ("location_count", "ahead_count", "leads", "expected_lead"),
    [
        (200, 1, [6], 0),
        (2, 1, [6], 0),
        (20, 4, range(6, 12), 0),
        (40, 3, range(1, 7), 0),  # a wrong time zone
        (200, 1, [1], 1),  # the first to arrive
        (20, 8, range(1, 7), 6),  # 60% stop reporting
        (20, 8, range(6, 12), 11),  # 40% resume after an outage
        (1, 1, [20], 20),
        (20, 20, [20], 20),  # all resume after an outage
    ],
)
def test_only_a_few_locations_are_ignored(
    read_last_index, location_count, ahead_count, leads, expected_lead
):
    observed = np.zeros((len(TIMES), location_count), bool)
    observed[: END + 1] = True
    observed[END + np.array(leads), :ahead_count] = True
    assert read_last_index(observed) == END + expected_lead


def test_rows_with_different_leads_are_all_ignored(read_last_index):
    observed = np.zeros((len(TIMES), 20), bool)
    observed[: END + 1] = observed[END + 3, 0] = observed[END + 9, 1] = True
    assert read_last_index(observed) == END


@pytest.mark.parametrize("last_hour", [1, 3, 5])
def test_sparse_night_hours_are_kept(read_last_index, last_hour):
    observed = np.zeros((len(TIMES), 40), bool)
    observed[TIMES.hour >= 6] = True
    for index in np.flatnonzero(np.isin(TIMES.hour, [1, 3, 5])):
        observed[index, index % 40] = True
    observed[10 * 24 + last_hour + 1 :] = False
    assert read_last_index(observed) == 10 * 24 + last_hour


def test_readings_within_the_last_aggregated_step_are_not_reported(tmp_path):
    frame = pd.DataFrame(5.0, TIMES, [f"s{index}" for index in range(20)])
    frame.iloc[-6:, 1:] = np.nan
    frame.to_csv(path := tmp_path / "speeds.csv")
    settings = DataSettings(readings=str(path), interval="1d", aggregate="mean", layout="wide")
    assert (
        read_data(settings, None, Span(timedelta(days=8))).provenance.trailing_description is None
    )
