"""Closures and a weather forecast, from the files to forecasts and nights."""

import numpy as np
import pandas as pd
import pytest

import stforecast
from stforecast.errors import UserError

TIMES = pd.date_range("2024-01-01", periods=4 * 70, freq="6h")
DATES = pd.date_range("2024-01-01", periods=71)  # the last is the day to forecast
RANDOM = np.random.default_rng(0)
WEATHER = pd.DataFrame({"date": DATES, "rain": [*(8.0 * (RANDOM.random(70) < 0.3)), 0]})
CLOSURES = pd.DataFrame({"date": DATES[[10, 25, 68, 69]], "location": "b", "kind": "closure"})
TOMORROW = pd.DataFrame({"date": DATES[-1:], "location": "b", "kind": "closure"})
EXPECTED = np.outer(1 - 0.05 * WEATHER.rain[:70].repeat(4), [1000, 500, 800])
EXPECTED[TIMES.normalize().isin(CLOSURES.date), 1] = 0
READINGS = pd.DataFrame(RANDOM.poisson(EXPECTED), TIMES, ["a", "b", "c"])


def create_config(output, covariates):
    return {
        "name": "city",
        "output": str(output),
        "data": {"readings": READINGS, "covariates": covariates},
        "horizon": 4,
        "model": {"kind": "stid"},
        "training": {"max_steps": 20},
        "nightly": {"as_of": "2024-03-11T01:00", "history": "70d"},
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    output = tmp_path_factory.mktemp("covariates")
    run_id = stforecast.train(create_config(output, [WEATHER, CLOSURES]))["run"]
    return stforecast.load(str(output), run=run_id)


def compute_means(forecast):
    return forecast.to_pandas().groupby("location")["value"].mean().to_numpy()


@pytest.mark.parametrize(
    ("rain", "closures", "expected"),
    [(0, [], [1000, 500, 800]), (8, [], [600, 300, 480]), (0, [TOMORROW], [1000, 0, 800])],
)
def test_forecast_follows_the_covariates_of_its_steps(model, rain, closures, expected):
    weather = WEATHER.assign(rain=[*WEATHER.rain[:-1], rain])
    forecast = model.forecast(READINGS, covariates=[weather, CLOSURES, *closures])
    np.testing.assert_allclose(compute_means(forecast), expected, rtol=0.08, atol=10)
    assert set(forecast["source"].to_pylist()) == {"model"}


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        ([WEATHER[:-1], CLOSURES], "'rain' from 2024-03-11 00:00:00 to 2024-03-11 18:00:00"),
        ([WEATHER], "'kind' from .* which has 'rain'"),
        (None, "'kind' from .* and the covariate 'rain' .* Set data.covariates"),
    ],
)
def test_forecast_names_a_missing_covariate(model, covariates, message):
    with pytest.raises(UserError, match=f"lacks the covariate {message}"):
        model.forecast(READINGS, covariates=covariates)


def test_unseen_category_is_reported_and_has_no_effect(model, caplog):
    forecast = model.forecast(
        READINGS, covariates=[WEATHER, CLOSURES, TOMORROW.assign(kind="fair")]
    )
    assert "'kind=fair' never occurred" in caplog.text
    assert compute_means(forecast)[1] == pytest.approx(500, rel=0.08)


def test_night_publishes_without_a_weather_forecast_and_again_after_a_change(tmp_path):
    def run_night(covariates):
        decision = stforecast.nightly(create_config(tmp_path, covariates))
        assert (decision["outcome"], decision["alerts"]) == ("published", [])
        rows = pd.read_parquet(tmp_path / "tables" / "forecasts")
        return decision, rows[rows["run"] == decision["run"]]

    decision, rows = run_night([WEATHER[:-1], CLOSURES])
    assert "lacks the covariate 'rain' from 2024-03-11" in decision["reason"]
    assert set(rows["source"]) == {"model_without_covariates"}
    _, rows = run_night([WEATHER, CLOSURES, TOMORROW])
    assert set(rows["source"]) == {"model"}
    assert rows.groupby("location")["value"].mean().tolist() == pytest.approx(
        [1000, 0, 800], abs=80
    )
