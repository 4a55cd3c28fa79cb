"""A release's bundles and snapshots give that release's forecasts and scores."""

import pandas as pd
import pytest

import stforecast

SENSOR_MODELS = [
    "mixer",
    "dstgcn_dense",
    "dstgcn_sparse",
    "stid",
    "var",
    "svr",
    "last_value",
    "last_week",
    "historical_average",
]
RELATIVE_TOLERANCE = 1e-5


def read_expected_forecast(release, name):
    return pd.read_csv(release.directory / "forecasts" / f"{name}.csv")


@pytest.mark.parametrize("name", [*SENSOR_MODELS, "stresnet"])
def test_current_model_forecasts_the_same_values_and_intervals(release, name, tmp_path):
    summary = stforecast.forecast(release.get_config_path(name), to=tmp_path / "forecast.csv")
    assert summary["run"] == release.expected["runs"][name]
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "forecast.csv").drop(columns="in_sample"),
        read_expected_forecast(release, name),
        rtol=RELATIVE_TOLERANCE,
    )


@pytest.mark.parametrize("name", SENSOR_MODELS)
def test_loaded_model_forecasts_the_same_values_from_a_data_frame(release, name):
    model = stforecast.load(release.output_directory, release.expected["runs"][name])
    forecast = model.forecast(pd.read_csv(release.data_directory / "readings.csv")).to_pandas()
    columns = ["step", "location", "value", "lower", "upper", "source"]
    pd.testing.assert_frame_equal(
        forecast[columns],
        read_expected_forecast(release, name)[columns],
        check_dtype=False,
        rtol=RELATIVE_TOLERANCE,
    )


@pytest.mark.parametrize("name", ["mixer", "dstgcn_dense"])
def test_evaluation_gives_the_same_scores(release, name):
    expected = release.expected["evaluations"][name]
    scores = stforecast.evaluate(release.get_config_path(name), run=expected["run"])
    del scores["evaluation"]["crps"]
    assert scores["evaluation"] == pytest.approx(expected["evaluation"], rel=RELATIVE_TOLERANCE)
    for kind, baseline in expected["baselines"].items():
        del scores["baselines"][kind]["evaluation"]["crps"]
        assert scores["baselines"][kind]["evaluation"] == pytest.approx(baseline["evaluation"])


def test_snapshot_gives_the_gate_score_without_the_readings_file(release):
    night = release.expected["nights"][1]
    (release.data_directory / "readings.csv").unlink()
    scores = stforecast.evaluate(
        release.get_config_path("nightly"),
        f"data.snapshot='{night['snapshot']}'",
        run=night["candidate"],
    )
    assert scores["snapshot"] == night["snapshot"]
    expected_mae = pytest.approx(night["candidate_error"], rel=RELATIVE_TOLERANCE)
    assert scores["evaluation"]["mae"] == expected_mae
