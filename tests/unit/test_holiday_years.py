"""Years for which the holidays package, a stored model or a file has no dates."""

from datetime import date, datetime, timedelta

import holidays
import pandas as pd
import pytest

import stforecast
from stforecast import UserError
from stforecast.data.timeline import Timeline
from stforecast.ingest.holidays import complete_holidays
from tests.support import read_panel, write_text

LAST_YEAR = holidays.country_holidays("LK").end_year


def create_readings(end):
    times = pd.date_range(end=end, periods=10 * 24 + 1, freq="h")[:-1]
    return pd.DataFrame({"time": times, "location": "a", "flow": times.hour + 1})


def write_readings(directory, end):
    return write_text(directory / "counts.csv", create_readings(end).to_csv(index=False))


@pytest.mark.parametrize(("country", "year"), [("LK", LAST_YEAR + 1), ("IN", 2090), ("NP", 2090)])
def test_data_in_unsupported_year_is_rejected(tmp_path, country, year):
    with pytest.raises(UserError, match=f"lacks dates for {country} in {year}.*file of dates"):
        read_panel(write_readings(tmp_path, f"{year}-06-01"), holidays=country)


def test_a_country_may_have_a_year_without_holidays(tmp_path):
    timeline = read_panel(write_readings(tmp_path, "2024-06-01"), holidays="UA").timeline
    assert not [day for day in timeline.holidays if day.year == 2024]


def test_forecast_into_unsupported_year_is_rejected(tmp_path, capsys):
    new_year = f"{LAST_YEAR + 1}-01-01"
    config = {
        "output": str(tmp_path / "out"),
        "data": {"readings": write_readings(tmp_path, new_year), "holidays": "LK"},
        "horizon": 3,
        "model": {"kind": "last_value"},
    }
    model = stforecast.load(config["output"], stforecast.train(config)["run"])
    assert stforecast.forecast(config, origin=f"{LAST_YEAR}-12-31T20:00")["rows"] == 3
    with pytest.raises(UserError, match=f"LK in {LAST_YEAR + 1}"):
        stforecast.forecast(config)
    with pytest.raises(UserError, match=f"LK in {LAST_YEAR + 1}"):
        model.forecast(create_readings(new_year))

    file = write_text(tmp_path / "dates.txt", f"{LAST_YEAR}-12-25\n")
    assert stforecast.forecast(config, f"data.holidays={file}")["rows"] == 3
    assert f"dates.txt has no date in {LAST_YEAR + 1}" in capsys.readouterr().err


def test_stored_holidays_are_extended_with_missing_years():
    timeline, stored = Timeline(datetime(2040, 12, 31), timedelta(days=1)), (date(2040, 5, 5),)
    dates = complete_holidays(stored, "DE", timeline, step_count=2)
    assert dates[:2] == (date(2040, 5, 5), date(2041, 1, 1)) and date(2041, 10, 3) in dates
