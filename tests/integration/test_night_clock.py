"""Nightly jobs on the system clock, in any system time zone, on data with or without a zone."""

import time
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

import stforecast
from stforecast.config.nightly import NightlySettings

NOW = datetime(2024, 6, 20, 0, 15, tzinfo=UTC)


@pytest.fixture(params=["America/Los_Angeles", "Asia/Tokyo"], autouse=True)
def system_clock(request):
    """Fix the time at NOW, in a system time zone that is behind or ahead of UTC."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NightlySettings, "get_current_time", lambda settings: settings.as_of or NOW)
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


def create_config(directory, end, suffix="", **data_settings):
    """Return a config for two weeks of hourly counts whose last step ends at `end`."""
    times = pd.date_range(end=end, periods=14 * 24 + 1, freq="h")[:-1]
    counts = np.random.default_rng(0).poisson(100, len(times))
    rows = pd.DataFrame({"time": times.astype(str) + suffix, "sensor": "a", "flow": counts})
    rows.to_csv(directory / "counts.csv", index=False)
    return {
        "output": str(directory / "out"),
        "data": {"readings": str(directory / "counts.csv"), **data_settings},
        "horizon": 3,
        "model": {"kind": "last_value"},
    }


@pytest.mark.parametrize(
    ("end", "expected_age"),
    [("2024-06-20T00:00:00", 0.25), ("2024-06-20T14:00:00", 0), ("2024-06-19T14:00:00", 10.25)],
    ids=["UTC", "UTC+14", "UTC-10"],
)
def test_data_without_a_zone_is_used_up_to_its_newest_reading(tmp_path, end, expected_age):
    config = create_config(tmp_path, end)
    decision = stforecast.nightly(config)
    assert (decision["outcome"], decision["data_end"]) == ("published", end)
    assert decision["as_of"] == "2024-06-20T00:15:00" and "ignored" not in decision["reason"]
    assert stforecast.status(config)["data_age"] == expected_age
    stforecast.promote(config, run=decision["run"])
    forecasts = stforecast.results(config["output"], "forecasts").to_pandas()
    assert len(forecasts) == 3 and forecasts.time.min() == pd.Timestamp(end, tz="UTC")


@pytest.mark.parametrize(
    ("end", "reason"),
    [("2024-06-18T00:00", "age counts from UTC"), ("2024-06-19T06:00", "partial")],
)
def test_data_without_a_zone_can_still_be_late_or_partial(tmp_path, end, reason):
    decision = stforecast.nightly(create_config(tmp_path, end))
    assert decision["outcome"] == "refused" and reason in decision["reason"]


def test_data_ahead_of_utc_that_loses_its_newest_readings_is_refused(tmp_path):
    for end in ("2024-06-20T08:00", "2024-06-20T09:00"):
        assert stforecast.nightly(create_config(tmp_path, end))["outcome"] == "published"
    decision = stforecast.nightly(create_config(tmp_path, "2024-06-20T08:00"))
    assert decision["outcome"] == "refused" and "Restore its files" in decision["reason"]


@pytest.mark.parametrize(
    ("zone", "expected_end", "ignored_count"),
    [("Europe/Paris", "2024-06-20T03:00:00+02:00", 21), (None, "2024-06-20T15:00:00", 9)],
)
def test_readings_from_the_future_are_named_in_the_decision(
    tmp_path, zone, expected_end, ignored_count
):
    decision = stforecast.nightly(create_config(tmp_path, "2024-06-21", timezone=zone))
    assert decision["data_end"] == expected_end
    assert f"Readings at {ignored_count} time(s) after 2024-06-20 00:15" in decision["reason"]
    assert "counts.csv" in decision["reason"]


@pytest.mark.parametrize("as_of", ["2024-06-18T02:00", "2024-06-18T02:00+09:00"])
def test_as_of_is_local_time_for_data_without_a_zone(tmp_path, as_of):
    config = create_config(tmp_path, "2024-06-20")
    decision = stforecast.nightly(config, f"nightly.as_of={as_of}")
    assert decision["data_end"] == "2024-06-18T02:00:00" and "ignored" not in decision["reason"]
    assert stforecast.status(config, f"nightly.as_of={as_of}")["data_age"] == 0


def test_aggregated_steps_use_the_utc_offset_of_their_timestamps(tmp_path):
    config = create_config(tmp_path, "2024-06-20T08:00", "+09:00", interval="2h", aggregate="sum")
    assert stforecast.nightly(config, "nightly.max_age=1h")["outcome"] == "refused"
    assert stforecast.nightly(config)["as_of"] == "2024-06-20T09:15:00+09:00"
    assert stforecast.status(config)["data_age"] == 1.25
