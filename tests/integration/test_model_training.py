"""The accuracy of complete training runs, and the configs and jobs of the grid models."""

import json
import sys
from datetime import date

import numpy as np
import pytest

import stforecast
from stforecast import api
from stforecast.config import load_config
from stforecast.runs.run import PreparedData
from tests.support import REPOSITORY, run_command
from tests.support.grid_dataset import CONFIG_DIRECTORY, write_grid_dataset
from tests.support.grids import write_h5


@pytest.fixture
def grid_config(tmp_path):
    return write_grid_dataset(tmp_path)


def test_naive_baselines_have_known_metrics_on_pems08(pems08, tmp_path):
    split, model = {"validation": 0.2, "test": 0.2}, {"kind": "last_value"}
    config = {"data": pems08, "split": split, "model": model, "output": tmp_path}
    run = stforecast.train(config, "faults.enabled=false")  # the published protocol
    assert stforecast.train(config)["test"]["count"] == 7_239_861
    for metrics, expected in [
        (run["test"], [25.273, 38.596, 15.552]),
        (run["baselines"]["last_week"]["test"], [21.910, 44.027, 14.713]),
    ]:
        assert [round(metrics[name], 3) for name in ("mae", "rmse", "mape")] == expected
        assert metrics["count"] == 7_239_861


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data.simulated.days=7"],
        ["horizon=48", "split.validation=4d", "training.max_steps=120"],
        ["model.days=0", "model.weeks=0", "training.precision=bfloat16", "training.max_steps=100"],
        ["data.simulated.grid=true", "horizon=1"],
    ],
)
def test_mixer_outperforms_naive_baselines_on_the_simulated_city(overrides, tmp_path):
    config = {"data": {"simulated": {"days": 28}}, "model": {"kind": "mixer"}, "horizon": 4}
    run = stforecast.train(config | {"output": tmp_path}, *overrides)
    assert run["test"]["mae"] < min(
        baseline["test"]["mae"] for baseline in run["baselines"].values()
    )


@pytest.mark.parametrize("horizon", [1, 3])
def test_stresnet_learns_a_sparse_grid_and_stores_its_scaler(grid_config, horizon):
    result = stforecast.train(grid_config, f"horizon={horizon}")
    assert result["test"]["rmse"] < 0.7 * result["baselines"]["last_value"]["test"]["rmse"]
    epochs = stforecast.results(grid_config["output"], "epochs")["validation_rmse"].to_pylist()
    assert result["validation"]["rmse"] == pytest.approx(min(epochs))  # chosen on validation data
    assert api.evaluate(grid_config, run=result["run"])["evaluation"] == pytest.approx(
        result["test"]
    )


def test_dstgcn_outperforms_last_value_on_a_grid(grid_config):
    result = stforecast.train(
        grid_config, "model={kind: dstgcn, width: 8, history: 3}", "training.epochs=8"
    )
    assert result["test"]["rmse"] < result["baselines"]["last_value"]["test"]["rmse"]


def test_stresnet_ablation_variants_have_the_expected_parameter_counts(tmp_path):
    job = (sys.executable, REPOSITORY / "jobs" / "ablate_stresnet.py", f"output={tmp_path}")
    result = run_command(*job, "study.seeds=1", "training.max_steps=2", "model.width=4", "--json")
    assert result.returncode == 0, result.stderr
    variants = {row["run"]: row["variant"] for row in json.loads(result.stdout)["runs"]}
    parameter_counts = {
        variants[row["run"]]: row["parameters"]
        for row in stforecast.results(tmp_path, "runs").to_pylist()
    }
    convolution_size, cell_count = 4 * 4 * 9 + 4, 16
    assert {
        name: count - parameter_counts["L12-E"]
        for name, count in parameter_counts.items()
        if name != "base"
    } == {
        "L2-E": -3 * 10 * 2 * convolution_size,
        "L4-E": -3 * 8 * 2 * convolution_size,
        "L12-E": 0,
        "L12-E-BN": 3 * 12 * 2 * 2 * 4,
        "L12-single-E": -3 * 12 * convolution_size,
        "L12": -(9 * 10 + 10 + 10 * cell_count + cell_count),
        "L12-E-noFusion": -3 * cell_count,
    }


@pytest.mark.parametrize("config_name", ["taxibj", "taxibj_authors"])
def test_taxi_bj_config_trains_on_simulated_flows(config_name, public_data, tmp_path):
    """Random flows and weather on TaxiBJ's real timestamps and holidays."""
    timestamps = np.array((public_data / "taxi-bj" / "TaxiBJ_timestamps.txt").read_text().split())
    generator = np.random.default_rng(0)
    year_starts = np.searchsorted(timestamps, ["2014", "2015", "201510"])
    for year, year_timestamps in enumerate(np.split(timestamps, year_starts), 13):
        flows = generator.poisson(50, (len(year_timestamps), 2, 2, 2))
        write_h5(tmp_path / f"BJ{year}_M32x32_T30_InOut.h5", year_timestamps, data=flows)
    classes = np.eye(17)[generator.integers(17, size=len(timestamps))]
    wind, temperature = generator.random((2, len(timestamps)))
    files = {
        "readings": tmp_path / "BJ*_InOut.h5",
        "holidays": public_data / "taxi-bj" / "BJ_Holiday.txt",
        "weather": write_h5(
            tmp_path / "weather.h5",
            timestamps,
            Weather=classes,
            WindSpeed=wind,
            Temperature=temperature,
        ),
    }
    overrides = [f"output={tmp_path}", *(f"data.{key}={file}" for key, file in files.items())]
    config = load_config(
        CONFIG_DIRECTORY / f"{config_name}.yaml",
        [*overrides, "training.max_steps=2", "model.width=4"],
    )
    panel = PreparedData(config).panel
    assert panel.observed.all(axis=(1, 2)).sum() == 21_360
    assert date(2016, 1, 1) in panel.timeline.holidays
    model = stforecast.load(tmp_path, stforecast.train(dict(config))["run"]).bundle.primary.model
    assert model.factors.size == 28 and model.factors.gain.all()
