"""Which trained run is the current model, and which horizon it forecasts, on simulated data."""

import pandas as pd
import pytest

import stforecast
from stforecast import UserError
from stforecast.api import training
from stforecast.errors import StorageError
from tests.support.nights import FIRST_DAY, City


@pytest.fixture
def city(tmp_path):
    city = City(tmp_path, tmp_path / "out")
    city.config["model"] = {"kind": "last_value"}
    return city


def test_a_run_far_worse_than_last_value_does_not_become_current(city, capsys):
    first = stforecast.train(city.config)
    poor = stforecast.train(
        city.config, "horizon=1", "model={kind: stid}", "training.learning_rate=1e-9"
    )
    assert (first["current"], poor["current"], poor["status"]) == (True, False, "finished")
    assert "times that of last_value" in capsys.readouterr().err
    assert stforecast.forecast(city.config, "horizon=1")["run"] == first["run"]


@pytest.mark.parametrize(
    ("changes", "is_current"),
    [({"status": "diverged"}, False), ({"validation": {"mae": 1e9}}, True)],
)
def test_a_diverged_run_is_rejected_and_a_poor_baseline_is_not(
    city, monkeypatch, changes, is_current
):
    first, read_scores = stforecast.train(city.config), training.read_run_scores
    monkeypatch.setattr(training, "read_run_scores", lambda *args: read_scores(*args) | changes)
    second = stforecast.train(city.config, "model={kind: historical_average}")
    assert second["current"] is is_current
    assert stforecast.forecast(city.config)["run"] == (second if is_current else first)["run"]


def test_a_storage_error_is_not_treated_as_a_missing_current_model(city, monkeypatch):
    first = stforecast.train(city.config)

    def raise_storage_error(*args):
        raise StorageError("the pointer timed out")

    monkeypatch.setattr(training, "read_last_trained", raise_storage_error)
    with pytest.raises(StorageError, match="the pointer timed out"):
        stforecast.train(city.config, "model={kind: historical_average}")
    assert stforecast.forecast(city.config)["run"] == first["run"]


def test_each_horizon_keeps_its_model(city):
    short, long = (stforecast.train(city.config, f"horizon={steps}")["run"] for steps in (3, 24))
    for command in (stforecast.forecast, stforecast.evaluate):
        assert command(city.config)["run"] == short
        assert [command(city.config, f"horizon={steps}")["run"] for steps in (6, 24)] == [long] * 2
        with pytest.raises(UserError, match="forecasts 3 steps, and `horizon` is 168"):
            command(city.config, "horizon=168")
    as_of = city.format_as_of(FIRST_DAY - 1)
    assert stforecast.promote(city.config, as_of)["run"] == short
    assert stforecast.promote(city.config, as_of, "horizon=24")["run"] == long
    assert stforecast.train(city.config)["current"] is False  # another run is published


def test_a_shorter_horizon_gives_the_first_steps_and_an_unset_one_gives_all(city, tmp_path):
    del city.config["horizon"]
    stforecast.train(city.config, "horizon=24")
    assert stforecast.forecast(city.config, to=tmp_path / "all.parquet")["rows"] == 5 * 24
    assert stforecast.forecast(city.config, "horizon=2", to=tmp_path / "two.parquet")["rows"] == 10
    expected = pd.read_parquet(tmp_path / "all.parquet").query("step <= 2").reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "two.parquet"), expected)
    assert len(city.read_table("forecasts")) == 5 * 24


@pytest.mark.parametrize("lead", ["6h", "30D"])
def test_a_row_ahead_of_all_others_does_not_change_the_forecast(city, capsys, lead):
    run_id = stforecast.train(city.config, "model={kind: last_week}")["run"]
    model, expected_summary = stforecast.load(city.output, run_id), stforecast.forecast(city.config)
    rows = pd.concat(map(city.generate_rows, range(FIRST_DAY)))
    ahead = rows[-1:].assign(time=rows.time.max() + pd.Timedelta(lead))
    assert model.forecast(pd.concat([rows, ahead])) == model.forecast(rows)
    ahead.to_csv(city.export_directory / "ahead.csv", index=False)
    assert stforecast.forecast(city.config) == expected_summary
    assert "ahead.csv, row 2" in capsys.readouterr().err
    origin = ahead.time.item().isoformat()
    assert stforecast.forecast(city.config, origin=origin)["origin"].startswith(origin)


def test_a_run_far_worse_than_any_baseline_replaces_no_model(city, monkeypatch):
    read_scores = training.read_run_scores
    errors = {"last_value": 285, "historical_average": 29}
    changes = {
        "validation": {"mae": 168},
        "baselines": {kind: {"validation": {"mae": mae}} for kind, mae in errors.items()},
    }
    monkeypatch.setattr(training, "read_run_scores", lambda *args: read_scores(*args) | changes)
    overrides = "model={kind: stid}", "training.max_steps=1"
    runs = [stforecast.train(city.config, *overrides, f"training.seed={seed}") for seed in (0, 1)]
    assert [run["current"] for run in runs] == [True, False]
