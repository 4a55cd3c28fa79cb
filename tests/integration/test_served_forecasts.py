"""Refitted weights, groups and nightly calibration, through the API."""

import copy
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import stforecast
from stforecast.errors import CorruptFileError, DivergedError
from stforecast.forecasting.model import Model
from stforecast.retraining import job
from stforecast.retraining.gate import CURRENT, GateResult
from stforecast.runs import refitting
from tests.support import assert_identical, write_text

TIMES = pd.date_range("2024-01-01", periods=24 * 32, freq="h")
TRAINED_STEPS = 24 * 28
GROUPS = "group,location,method\n" + "".join(
    f"{group},{id_},{method}\n"
    for group, ids, method in [("apart", "abcd", "sum"), ("together", "efgh", "mean")]
    for id_ in ids
)


def generate_readings():
    """The noise of a to d is independent, and that of e to h is shared. It triples at the end."""
    noise = np.random.default_rng(0).normal(0, 20, (len(TIMES), 5))[:, [0, 1, 2, 3, 4, 4, 4, 4]]
    noise[TRAINED_STEPS:] *= 3
    cycle = 500 + 200 * np.sin(TIMES.hour.to_numpy() * np.pi / 12)
    return pd.DataFrame(cycle[:, None] + noise, TIMES.rename("time"), list("abcdefgh")).round(2)


READINGS = generate_readings()
KNOWN = READINGS[:TRAINED_STEPS]


def write_inputs(directory):
    KNOWN.to_csv(directory / "readings.csv")
    groups = write_text(directory / "groups.csv", GROUPS)
    return {
        "name": "city",
        "output": str(directory / "out"),
        "data": {"readings": str(directory / "readings.csv"), "groups": groups},
        "horizon": 2,
        "model": {"kind": "stid", "width": 8, "layers": 1},
        "training": {"epochs": 4, "refit": 0.5, "learning_rate": 0.02, "precision": "float32"},
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return stforecast.train(write_inputs(tmp_path_factory.mktemp("served")))


@pytest.fixture(scope="module")
def model(trained):
    return stforecast.load(trained["output"], name="city")


@pytest.fixture
def config(trained, tmp_path):
    shutil.copytree(trained["output"], tmp_path / "out")
    return write_inputs(tmp_path)


def compute_forecast(model, readings=KNOWN, **options):
    forecast = model.forecast(readings, **options).to_pandas()
    return forecast[forecast.step == 1].set_index("location").eval("width = upper - lower")


def test_refitted_weights_serve_only_origins_after_their_training(model):
    held_out = Model(replace(model.bundle, revisions=()))
    assert model.forecast(KNOWN[:-1]) == held_out.forecast(KNOWN[:-1])
    assert (compute_forecast(model).value != compute_forecast(held_out).value).all()


def test_evaluation_uses_the_weights_that_serve_each_origin(trained, model, config):
    assert stforecast.evaluate(config)["evaluation"] == pytest.approx(trained["test"])
    READINGS[: TRAINED_STEPS + 2].to_csv(config["data"]["readings"])
    scores, test_scores = stforecast.evaluate(config)["evaluation"], trained["test"]
    expected = test_scores["mae"] * test_scores["count"]
    for stop in (TRAINED_STEPS - 1, TRAINED_STEPS):
        values = model.forecast(READINGS[:stop])["value"].to_numpy()[:16]
        expected += np.abs(values - READINGS[stop : stop + 2].to_numpy().T.ravel()).sum()
    assert scores["mae"] * scores["count"] == pytest.approx(expected, abs=0.1)


def raise_diverged(*_):
    raise DivergedError("The loss is not finite.")


def corrupt_weights(selected, *_):
    model = copy.deepcopy(selected.model)
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    return model


@pytest.mark.parametrize("refit_model", [raise_diverged, corrupt_weights])
def test_a_diverged_refit_leaves_the_held_out_weights(refit_model, tmp_path, monkeypatch):
    monkeypatch.setattr(refitting, "refit_model", refit_model)
    result = stforecast.train(write_inputs(tmp_path))
    bundle = stforecast.load(result["output"], result["run"]).bundle
    assert result["status"] == "finished" and bundle.latest.model.model is bundle.primary.model


def test_the_test_span_reaches_nothing_in_a_backtest_model(tmp_path):
    bundles = []
    for shift in (0, 30):
        (directory := tmp_path / str(shift)).mkdir()
        config = write_inputs(directory)
        pd.concat([KNOWN[:-4], KNOWN[-4:] + shift]).to_csv(config["data"]["readings"])
        stforecast.backtest(config, "backtest.windows=2", "training.epochs=1")
        (run_id,) = stforecast.results(config["output"], "runs")["run"].to_pylist()
        bundles.append(stforecast.load(config["output"], run_id).bundle)
    first, second = (bundle.latest.model for bundle in bundles)
    assert first.model is not bundles[0].primary.model
    assert_identical(first.model.state_dict(), second.model.state_dict())
    assert Model(bundles[0]).forecast(KNOWN[:-4]) == Model(bundles[1]).forecast(KNOWN[:-4])


def test_only_a_forecast_of_fitted_targets_is_in_sample(model, config):
    stop = model.bundle.metadata.fitted_steps
    flags = [compute_forecast(model, KNOWN[:n]).in_sample.unique() for n in (100, stop - 1, stop)]
    assert np.concatenate(flags).tolist() == [True, True, False]
    assert stforecast.forecast(config, origin=TIMES[100])["in_sample"] is True


def test_requested_quantiles_match_the_value_and_the_interval(model, config, tmp_path):
    summary = stforecast.forecast(config, quantiles=[0.95, 0.5, 0.33], to=tmp_path / "next.parquet")
    assert (summary["locations"], summary["groups"]) == (8, 2)
    forecast = pd.read_parquet(tmp_path / "next.parquet")
    assert list(forecast.columns[-4:]) == ["in_sample", "q33", "q50", "q95"]
    assert forecast.eval("lower < q33 < q50 == value < q95 == upper").all()


def test_groups_are_calibrated_on_their_own_errors(model):
    forecast = compute_forecast(model)
    apart, together = forecast.loc[list("abcd")], forecast.loc[list("efgh")]
    assert forecast.source[["apart", "together"]].tolist() == ["group"] * 2
    assert forecast.value["apart"] == pytest.approx(apart.value.sum())
    assert forecast.value["together"] == pytest.approx(together.value.mean())
    assert forecast.width["apart"] / apart.width.sum() == pytest.approx(0.5, abs=0.15)
    assert forecast.width["together"] / together.width.mean() == pytest.approx(1, abs=0.2)


def test_a_group_includes_an_absent_member_but_no_retired_one(model, config, tmp_path):
    forecast = compute_forecast(model, KNOWN.drop(columns="a"))
    assert "a" not in forecast.index and forecast.source["apart"] == "group_with_fallbacks"
    assert forecast.value["apart"] - forecast.value[list("bcd")].sum() == pytest.approx(500, abs=50)
    stforecast.forecast(config, "data.retired=[a]", to=tmp_path / "next.parquet")
    rows = pd.read_parquet(tmp_path / "next.parquet").query("step == 1").set_index("location")
    assert rows.source["apart"] == "group"
    assert rows.value["apart"] == pytest.approx(rows.value[list("bcd")].sum())


def test_a_night_recalibrates_a_model_that_stays_current(
    model, config, tmp_path, monkeypatch, caplog
):
    stforecast.promote(config, f"nightly.as_of={TIMES[TRAINED_STEPS]}")
    READINGS.to_csv(config["data"]["readings"])
    write_text(tmp_path / "groups.csv", GROUPS + "added,a,sum\nadded,e,sum\n")
    assert stforecast.forecast(config)["groups"] == 2
    assert "not calibrated for the new or changed groups" in caplog.text

    monkeypatch.setattr(job, "evaluate_gate", lambda *_: GateResult(CURRENT, {}, ""))
    as_of = "nightly.as_of=2024-02-02T02:00"
    assert stforecast.nightly(config, as_of)["run"] == model.run
    published = stforecast.results(config["output"], "forecasts").to_pandas().query("published")
    published = published[published.origin == published.origin.max()]
    stforecast.forecast(config, to=tmp_path / "next.parquet")
    loaded = stforecast.load(config["output"], model.run)
    columns = ["location", "value", "lower", "upper"]
    for rows in (pd.read_parquet(tmp_path / "next.parquet"), loaded.forecast(READINGS).to_pandas()):
        assert sorted(rows[columns].to_numpy().tolist()) == sorted(
            published[columns].to_numpy().tolist()
        )
    before, after = compute_forecast(model, READINGS), compute_forecast(loaded, READINGS)
    assert after.source["added"] == "group" and (after.value[before.index] == before.value).all()
    assert (after.width / before.width).mean() > 1.1
    assert loaded.forecast(KNOWN) == model.forecast(KNOWN)  # it has not seen later errors
    realised = stforecast.results(config["output"], "realised").to_pandas().query("step == 0")
    assert realised["count"].tolist() == [16]
    assert (
        0.5
        < (realised.crps / (realised.mae / READINGS[TRAINED_STEPS:][:2].mean(axis=None))).item()
        < 0.99
    )

    (path,) = (tmp_path / "out" / "calibrations").iterdir()
    path.write_bytes(b"")
    with pytest.raises(CorruptFileError, match="stforecast promote"):
        stforecast.forecast(config)
    stforecast.promote(config, as_of, run=model.run)
    assert stforecast.load(config["output"], name="city").forecast(READINGS) == loaded.forecast(
        READINGS
    )
