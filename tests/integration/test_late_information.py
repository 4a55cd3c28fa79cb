"""Served forecasts use what only the newest data, or only the previous year, can tell."""

import numpy as np
import pandas as pd
import pytest

import stforecast
from stforecast.errors import UserError


def create_config(output, readings, horizon, kind="mixer", **data):
    return {
        "output": str(output),
        "data": {"readings": readings.round(), **data},
        "horizon": horizon,
        "model": {"kind": kind},
        "training": {"max_steps": 10},
        "nightly": {"as_of": readings.index[-1] + pd.Timedelta(hours=26)},
    }


def simulate_days(count, end="2024-12-22"):
    noise = np.random.default_rng(0).normal(0, 10, (count, 3))
    return pd.DataFrame(800 + noise, pd.date_range(end=end, periods=count), ["a", "b", "c"])


def read_published(output):
    rows = stforecast.results(output, "forecasts").to_pandas()
    return rows[rows.published].sort_values(["location", "step"])


def test_covariate_from_the_held_out_spans_is_applied_required_and_calibrated(tmp_path):
    readings, dates = simulate_days(200), pd.date_range(end="2024-12-23", periods=55)
    rain = pd.DataFrame({"date": dates, "rain": 8.0 * (np.arange(55) % 3 == 0)})
    readings.loc[dates[:-1:3]] *= 0.4
    config = create_config(tmp_path, readings, 1, "var", covariates=rain)
    model = stforecast.load(tmp_path, stforecast.train(config)["run"])
    forecast = model.forecast(readings, covariates=rain).to_pandas()
    assert forecast.value.tolist() == pytest.approx([320] * 3, rel=0.15)
    assert (forecast.upper - forecast.lower).max() < 150
    with pytest.raises(UserError, match="lacks the covariate 'rain' at 2024-12-23"):
        model.forecast(readings, covariates=rain[:-1])


def test_baseline_cannot_win_the_night_before_a_closure(tmp_path):
    readings = simulate_days(100)
    closures = pd.DataFrame({"date": [*readings.index[[20, 50]], "2024-12-23"], "location": "b"})
    readings.iloc[[20, 50], 1] = 0
    readings = readings.round(-2) + np.arange(100)[:, None] % 7 * 20  # last week's is exact
    closures["date"] = pd.to_datetime(closures.date)
    config = create_config(tmp_path, readings, 1, "stid", covariates=closures)
    decision = stforecast.nightly(config)
    assert decision["baseline_error"] < decision["candidate_error"]
    assert decision["run"] == decision["candidate"]
    assert read_published(tmp_path).value.tolist()[1] < 250


def test_promoted_and_nightly_models_read_the_previous_year(tmp_path, caplog):
    readings = simulate_days(720)
    readings.loc["2023-12-24":"2023-12-26"] *= 0.3
    config = create_config(tmp_path, readings, 7)
    model = stforecast.load(tmp_path, stforecast.train(config)["run"])
    expected = model.forecast(readings.round())["value"].to_numpy()
    assert expected[1] < 700 < expected[6]
    stforecast.promote(config)
    np.testing.assert_allclose(read_published(tmp_path).value, expected, rtol=1e-5)
    config["data"]["readings"] = simulate_days(721, "2024-12-23")
    candidate = stforecast.nightly(config, "nightly.as_of=2024-12-24T02:00")["candidate"]
    assert stforecast.load(tmp_path, candidate).bundle.primary.model.reads_year
    model.forecast(readings[-90:])
    assert "shorter than a year" in caplog.text
