"""Runs whose validation error explodes: their status, their weights, and their reports."""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import stforecast
from stforecast import backends
from stforecast.cli.commands import app
from stforecast.training.trainer import Trainer
from tests.support import write_config


@pytest.fixture
def corrupt_weights(config, monkeypatch):
    """Return a function that overwrites a bias of seed 0's head at the start of an epoch."""
    config["training"] |= {"epochs": 3, "learning_rate": 0.001}
    config["model"]["predict_change"] = False
    monkeypatch.setattr(backends, "select_executor", backends.open_in_process_executor)
    run_epoch = Trainer._run_epoch

    def install_patch(first_epoch, layer, bias):
        def run_corrupted_epoch(trainer, epoch, runner):
            if epoch == first_epoch and trainer._settings.seed == 0:
                torch.nn.init.constant_(trainer.state.model.head.get_submodule(layer).bias, bias)
            return run_epoch(trainer, epoch, runner)

        monkeypatch.setattr(Trainer, "_run_epoch", run_corrupted_epoch)

    return install_patch


def read_column(config, table, column, **filters):
    return stforecast.results(config["output"], table, **filters)[column].to_pylist()


@pytest.mark.parametrize(
    ("bias", "epoch_count", "cause"),
    [(50, 3, "Validation MAE rose from"), (torch.nan, 1, "loss in epoch 2 is not finite")],
)
def test_a_diverged_run_keeps_its_best_epoch(config, corrupt_weights, bias, epoch_count, cause):
    corrupt_weights(2, "output", bias)
    result = stforecast.train(config)
    curve = read_column(config, "epochs", "validation_mae")
    assert result["status"] == "diverged" and len(curve) == epoch_count
    assert cause in result["error"] and "epoch 1 are kept" in result["error"]
    assert result["validation"]["mae"] == curve[0]
    assert read_column(config, "runs", "status") == ["diverged"]
    updated = read_column(config, "runs", "updated")
    assert stforecast.train(config) == result and read_column(config, "runs", "updated") == updated
    stdout = CliRunner().invoke(app, ["results", config["output"]]).stdout
    assert f"diverged: {result['error']}" in stdout and f"{result['test']['mae']:.2f}" in stdout


@pytest.mark.parametrize(
    ("layer", "bias", "cause"),
    [("output", 50, "without training, and at best"), ("hidden", -1e4, "forecasts are constant")],
)
def test_a_run_without_a_usable_epoch_fails(config, corrupt_weights, layer, bias, cause):
    corrupt_weights(1, layer, bias)
    with pytest.raises(stforecast.UserError, match=f"No epoch is usable.*{cause}"):
        stforecast.train(config, "horizon=1")
    assert read_column(config, "runs", "status") == ["failed"]
    assert not list(Path(config["output"]).glob("models/*"))


def test_a_network_with_dead_relus_fails_with_predict_change(config, corrupt_weights):
    corrupt_weights(1, "hidden", -1e4)
    with pytest.raises(stforecast.UserError, match="the latest reading plus a constant"):
        stforecast.train(config, "model.predict_change=true")


def test_an_explosion_without_recovery_is_divergence(config, corrupt_weights, monkeypatch):
    run_epoch = Trainer._run_epoch

    def run_epoch_with_offset(trainer, epoch, runner):
        trainer.state.model.head.output.bias.data += {1: 50, 2: -50, 3: 0}[epoch]
        return run_epoch(trainer, epoch, runner)

    monkeypatch.setattr(Trainer, "_run_epoch", run_epoch_with_offset)
    result = stforecast.train(config, "training.learning_rate=1e-6")
    assert result["status"] == "diverged" and "did not recover" in result["error"]


def test_a_run_of_one_optimiser_step_is_finished(config):
    result = stforecast.train(config, "training.max_steps=1", "model.predict_change=false")
    assert result["validation"]["mae"] > result["baselines"]["last_value"]["validation"]["mae"]
    assert result["status"] == "finished"


def test_a_run_that_becomes_worse_than_last_value_is_finished(config, corrupt_weights):
    corrupt_weights(1, "output", 0.5)
    result = stforecast.train(
        config, "horizon=1", "model.predict_change=true", "training.learning_rate=1e-6"
    )
    naive_error = result["baselines"]["last_value"]["validation"]["mae"]
    assert result["validation"]["mae"] > 1.5 * naive_error and result["status"] == "finished"


def test_a_study_counts_diverged_runs_and_excludes_them(config, corrupt_weights, tmp_path):
    corrupt_weights(2, "output", 50)
    config["study"] = {"seeds": 2, "variants": {"naive": {"model.kind": "last_value"}}}
    command = CliRunner().invoke(app, ["study", write_config(config, tmp_path), "--json"])
    result = json.loads(command.stdout)
    base, runs = result["variants"]["base"], result["runs"]
    assert command.exit_code == 0 and result["best"] == "naive"
    assert [run["status"] for run in runs] == ["diverged", "finished", "finished", "finished"]
    assert (base["runs"], base["diverged"], base["failed"]) == (1, 1, 0)
    filters = {"run": runs[1]["run"], "model": "dstgcn", "split": "test", "step": 0}
    assert [base["test"]["mae"]] == read_column(config, "metrics", "mae", **filters)
    assert "diverged" in stforecast.results(config["output"], "studies", ["mae_mean"]).column_names
    stdout = CliRunner().invoke(app, ["results", config["output"]]).stdout
    assert "1 (1 diverged)" in stdout and "Diverged: base, seed 0: Validation MAE rose" in stdout
    page = Path(result["report"]).read_text()
    assert "1 diverged" in page and "Validation MAE rose" in page
