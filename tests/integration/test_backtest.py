"""Backtests, through the Python API and the command line."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import stforecast
from stforecast import UserError
from stforecast.backtesting.plan import plan_backtest
from stforecast.cli.commands import app
from stforecast.config import load_config
from stforecast.runs.run import PreparedData
from tests.support import assert_identical, read_weights, write_config

HORIZON, WINDOWS, STRIDE = 24, 4, 30
QUANTILES = np.arange(1, 10) / 10
QUANTILE_COLUMNS = [f"q{percent}" for percent in range(10, 100, 10)]


def generate_counts():
    """Return six weeks of hourly counts with zeros and gaps. The windows span a clock change."""
    random = np.random.default_rng(0)
    times = pd.date_range(end="2024-04-02 23:00", periods=42 * 24, freq="h", tz="Europe/Madrid")
    cycle = 1.02 + np.sin(times.hour.to_numpy() * np.pi / 12)
    counts = random.poisson(cycle[:, None] * [20, 50, 80]).astype(float)
    counts[1:-1][random.random(counts[1:-1].shape) < 0.05] = np.nan
    return pd.DataFrame(counts, times.rename("time"), ["a", "b", "c"])


def create_config(directory, counts, **backtest):
    directory.mkdir(exist_ok=True)
    counts.to_csv(directory / "counts.csv")
    return {
        "name": "<b>city</b>",
        "output": str(directory / "out"),
        "data": {"readings": str(directory / "counts.csv"), "timezone": "Europe/Madrid"},
        "horizon": HORIZON,
        "model": {"kind": "stid", "width": 8},
        "training": {"epochs": 2, "max_steps": 8, "precision": "float32"},
        "backtest": {"windows": WINDOWS, "stride": STRIDE, "refit_every": 2} | backtest,
    }


pytestmark = pytest.mark.usefixtures("in_process_executor")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Return the config, the result and the exported rows of a backtest with two folds."""
    directory = tmp_path_factory.mktemp("backtest")
    config = create_config(directory, generate_counts())
    result = stforecast.backtest(config, to=directory / "windows.parquet")
    return config, result, pd.read_parquet(result["file"])


def test_file_has_every_target_of_windows_that_end_at_the_last_reading(finished):
    (_, result, rows), counts = finished, generate_counts()
    assert list(rows.origin.unique()) == list(counts.index[-1 - HORIZON :: -STRIDE][:WINDOWS][::-1])
    assert len(rows) == WINDOWS * HORIZON * 3 and not rows.in_sample.any()
    expected = [counts.at[row.time, row.location] for row in rows.itertuples()]
    np.testing.assert_array_equal(rows.truth, expected)
    assert (rows.truth == 0).any() and result["count"] == rows.truth.count() < len(rows)
    assert result["end"] == "2024-04-02T23:00:00+02:00"


def test_scores_equal_those_computed_from_the_file(finished):
    config, result, rows = finished
    rows = rows.dropna(subset="truth")
    residuals = rows.truth.to_numpy()[:, None] - rows[QUANTILE_COLUMNS].to_numpy()
    losses = np.maximum(QUANTILES * residuals, (QUANTILES - 1) * residuals)
    rows = rows.assign(error=(rows.truth - rows.value).abs(), loss=2 * losses.mean(1))
    assert result["mae"] == pytest.approx(rows.error.mean())
    assert result["rmse"] == pytest.approx(np.sqrt((rows.error**2).mean()))
    assert result["crps"] == pytest.approx(rows.loss.sum() / rows.truth.sum())
    assert result["coverage"] == pytest.approx(
        100 * rows.truth.between(rows.lower, rows.upper).mean()
    )
    assert {scores["count"] for scores in result["baselines"].values()} == {len(rows)}

    times = rows.time.dt
    groups = {"hour": times.hour, "weekday": times.weekday + 1, "month": times.month}
    for dimension in ("step", "hour", "weekday", "month", "location", "origin"):
        stored = stforecast.results(
            config["output"], "backtests", dimension=dimension, baseline=False
        )
        totals = rows.groupby(groups.get(dimension, dimension))[["error", "loss", "truth"]]
        assert stored[dimension].to_pylist() == totals.size().index.tolist()
        np.testing.assert_allclose(stored["mae"], totals.mean().error)
        np.testing.assert_allclose(stored["crps"], totals.sum().loss / totals.sum().truth)


def test_window_equals_the_forecast_from_its_origin(finished, tmp_path):
    config, result, rows = finished
    for index, (origin, window) in enumerate(rows.groupby("origin")):
        options = {"origin": origin, "quantiles": QUANTILES, "to": tmp_path / "forecast.parquet"}
        stforecast.forecast(config, run=result["runs"][index // 2], **options)
        expected = window.drop(columns="truth").reset_index(drop=True)
        pd.testing.assert_frame_equal(pd.read_parquet(options["to"]), expected, check_exact=True)


@pytest.mark.parametrize("fold", [0, 1])
def test_fold_is_independent_of_readings_from_its_first_target_on(finished, fold, tmp_path):
    (config, result, rows), counts = finished, generate_counts()
    origin = rows.origin.unique()[2 * fold]
    counts[counts.index > origin] += 15
    counts.loc[counts.index[counts.index > origin][5:15]] = np.nan
    changed_config = create_config(tmp_path, counts)
    changed = stforecast.backtest(changed_config, to=tmp_path / "windows.parquet")
    assert changed["mae"] != result["mae"]
    assert_identical(
        read_weights(changed["output"], changed["runs"][fold]),
        read_weights(config["output"], result["runs"][fold]),
    )
    windows = (pd.read_parquet(scores["file"]) for scores in (changed, result))
    actual, expected = (frame[frame.origin == origin].drop(columns="truth") for frame in windows)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_command_reuses_the_folds_and_leaves_no_current_model_or_leaderboard(finished, tmp_path):
    config, result, _ = finished
    runs_before = stforecast.results(config["output"], "runs")
    path = write_config(config, tmp_path)
    printed = json.loads(CliRunner().invoke(app, ["backtest", path, "--json"]).stdout)
    assert printed | {"file": result["file"]} == result | {"report": printed["report"]}
    assert stforecast.results(config["output"], "runs") == runs_before
    with pytest.raises(UserError, match="no trained model"):
        stforecast.forecast(config)
    overview = CliRunner().invoke(app, ["results", config["output"]]).stdout
    assert "weekly_median (baseline)" in overview and "Run " not in overview
    page = Path(stforecast.report(config["output"])["report"]).read_text("utf-8")
    assert "&lt;b&gt;city&lt;/b&gt;, backtest of stid" in page and "Leaderboard" not in page


def test_new_location_is_scored_once_it_has_a_forecast_and_invalid_readings_never(tmp_path):
    counts = generate_counts().fillna(1).assign(d=np.nan)
    counts.iloc[-40:, 3], counts.iloc[-3, 0] = 7, -1
    config = create_config(tmp_path, counts, windows=2, stride=24) | {"model": {"kind": "last_day"}}
    result = stforecast.backtest(config)
    assert (result["count"], result["unforecast"]) == (3 * 48 + 24 - 1, 16)
    assert {scores["count"] for scores in result["baselines"].values()} == {result["count"]}


def test_groups_get_their_truth_and_are_not_scored(tmp_path):
    counts = generate_counts()
    config = create_config(tmp_path, counts, refit_every=None) | {"model": {"kind": "last_day"}}
    without_groups = stforecast.backtest(config)
    (tmp_path / "groups.csv").write_text("group,location\nwest,a\nwest,b\n")
    overrides = [f"data.groups={tmp_path / 'groups.csv'}"]
    result = stforecast.backtest(config, *overrides, to=tmp_path / "windows.parquet")
    assert (result["mae"], result["count"]) == (without_groups["mae"], without_groups["count"])
    rows = pd.read_parquet(result["file"]).query("location == 'west'")
    assert len(rows) == WINDOWS * HORIZON == sum(result["sources"].values()) / 4
    np.testing.assert_array_equal(rows.truth, (counts.a + counts.b)[rows.time])


def test_closure_announced_for_a_window_moves_its_forecast(tmp_path):
    counts = generate_counts()
    times = counts.index[
        (counts.index.hour == 6) & (counts.index.dayofyear % 4 == 1)
    ]  # 2 April too
    counts.loc[times, "c"] //= 10
    events = pd.DataFrame({"start": times, "end": times + pd.Timedelta("1h")})
    events.assign(location="c", closure=1).to_csv(tmp_path / "events.csv", index=False)
    config = create_config(tmp_path, counts, windows=2, stride=24, refit_every=None)
    config["data"]["covariates"] = str(tmp_path / "events.csv")
    rows = pd.read_parquet(stforecast.backtest(config, to=tmp_path / "windows.parquet")["file"])
    usual, closed = rows.value[(rows.location == "c") & (rows.time.dt.hour == 6)]
    assert closed < 0.4 * usual


@pytest.mark.parametrize(
    ("overrides", "expected_windows", "expected_validation_steps"),
    [
        (["horizon=168", "backtest.windows=1"], 1, 228),
        (["horizon=168"], 1, 228),
        (["horizon=24", "backtest.windows=7"], 7, 58),
        (["horizon=24"], 6, 60),
        (["horizon=1"], 20, 72),
        (["horizon=1", "split.test=2d", "split.validation=3d"], 48, 72),
    ],
)
def test_defaults_suit_a_month_of_hourly_data(
    overrides, expected_windows, expected_validation_steps, tmp_path
):
    tree = create_config(tmp_path, generate_counts().fillna(1)[:744]) | {"backtest": {}}
    dataset = PreparedData(config := load_config(tree, overrides))
    ((run, origins),) = plan_backtest(config, dataset).folds
    _, validation, test = run.split_panel(dataset.panel)
    assert (len(origins), len(validation.span)) == (expected_windows, expected_validation_steps)
    assert test.span == range(origins[0] + 1, 744)


def test_too_many_windows_and_an_export_over_the_readings_are_rejected(finished):
    config, _, _ = finished
    with pytest.raises(UserError, match=r"Too little data: 40 window.*reduce backtest\.windows"):
        stforecast.backtest(config, "backtest.windows=40")
    with pytest.raises(UserError, match=r"would be one of data\.readings"):
        stforecast.backtest(config, to=config["data"]["readings"])


@pytest.mark.parametrize(
    ("horizon", "windows", "last_day", "last_week", "weekly_median"),
    [
        (48, 20, 180.181, 120.23, 95.33),
        (480, 4, 189.101, 113.04, 81.46),
        (720, 3, 175.824, 108.66, 81.75),
    ],
)
def test_baselines_reproduce_the_seasonal_naive_scores_on_madrid(
    horizon, windows, last_day, last_week, weekly_median, public_data, tmp_path
):
    """`last_day` is the MAE that GIFT-Eval publishes for m_dense/H."""
    readings = str(public_data / "m-dense" / "m_dense.npz")
    config = {
        "output": tmp_path,
        "data": {"readings": readings, "start": "2018-01-01", "interval": "1h"},
        "horizon": horizon,
        "split": {"validation": f"{horizon + 24}h"},
        "model": {"kind": "last_value"},
        "backtest": {"windows": windows},
    }
    result = stforecast.backtest(config)
    errors = {kind: scores["mae"] for kind, scores in result["baselines"].items()}
    assert result["count"] == horizon * windows * 30
    assert errors["last_day"] == pytest.approx(last_day, abs=5e-4)
    assert errors["last_week"] == pytest.approx(last_week, abs=5e-3)
    assert errors["weekly_median"] == pytest.approx(weekly_median, abs=5e-3)
