"""Benchmarks under PeMSD8's protocol, on simulated readings."""

import re
import shlex

import numpy as np
import pytest

import stforecast
from stforecast import UserError, backends
from stforecast.backends.in_process import open_in_process_executor
from stforecast.config import load_config
from stforecast.runs.run import PreparedData
from tests.support import REPOSITORY, run_command

PLUGIN = "my_model:MyModel"


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    """Replace the data set's files, and work in a directory that has the example plug-in."""
    daily_profile = 100 + 60 * np.sin(np.arange(3 * 288) * np.pi / 144)
    readings = np.random.default_rng(0).poisson(daily_profile[:, None, None] * np.ones((4, 3)))
    np.savez(tmp_path / "readings.npz", data=readings)
    (tmp_path / "roads.csv").write_text("from,to,cost\n0,1,1\n1,2,2\n2,3,1\n")
    (tmp_path / "my_model.py").write_text((REPOSITORY / "examples" / "my_model.py").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backends, "select_executor", open_in_process_executor)
    return ["data.readings=readings.npz", "data.graph=roads.csv", "training.max_steps=2"]


def plan_run_ids(dataset, *overrides, models):
    runs = stforecast.benchmark(dataset, *overrides, models=models, dry_run=True)["runs"]
    return {run["variant"]: run["run"] for run in runs if run["seed"] == 0}


def test_added_model_reuses_the_finished_runs_and_the_printed_command_gives_the_table(overrides):
    first = stforecast.benchmark("pems08", *overrides, models=[PLUGIN])
    assert (first["name"], list(first["variants"])) == ("pems08", [PLUGIN])
    assert len({run["run"] for run in first["runs"]}) == first["variants"][PLUGIN]["truncated"] == 3
    updated = stforecast.results("results", "runs").to_pandas().set_index("run").updated

    plan = stforecast.benchmark("pems08", *overrides, models=f"var,{PLUGIN}", dry_run=True)
    assert len({run["run"] for run in plan["runs"] if not run["finished"]}) == 1
    stforecast.benchmark("pems08", *overrides, models=f"var,{PLUGIN}")
    result = run_command(
        "stforecast", "benchmark", "pems08", "--models", f"var,{PLUGIN}", *overrides
    )
    assert result.returncode == 0, result.stderr
    records = stforecast.results("results", "runs").to_pandas().set_index("run")
    assert len(records) == 4 and records.updated[updated.index].equals(updated)

    assert f"† {PLUGIN}: training was truncated" in result.stdout and "† var" not in result.stdout

    command = shlex.split(result.stdout.splitlines()[-1])
    assert command[1:] == ["results", first["output"], "--study", "pems08", "--format", "latex"]
    latex = run_command(*command).stdout
    assert r"\begin{tabular}" in latex and "MyModel" in latex and re.search("(?i)^var", latex, re.M)


def test_each_model_gets_the_run_that_train_would_with_its_own_settings(overrides):
    changes = ["stid.training.epochs=2", "model.width=16", "gwnet.model.width=8"]
    run_ids = plan_run_ids("pems08", *overrides, *changes, models="stid,gwnet,mixer,var")
    expected_settings = {
        "stid": ["training.epochs=2", "model.width=16"],
        "gwnet": ["model.width=8"],
        "mixer": ["model.width=16", "model.days=0", "model.weeks=0", "model.averages=false"],
        "var": [],
    }
    assert list(run_ids) == list(expected_settings)
    for kind, settings in expected_settings.items():
        arguments = ["data.dataset=pems08", f"model.kind={kind}", *overrides, *settings]
        config = load_config(None, arguments)
        assert run_ids[kind] == PreparedData(config).create_run(config, kind).id, kind


def test_model_section_of_a_config_applies_to_its_own_kind(config):
    run_ids = plan_run_ids(config, models="stid,dstgcn")
    assert run_ids["dstgcn"] == stforecast.study(config, dry_run=True)["runs"][0]["run"]
    del config["model"]
    assert run_ids["stid"] == plan_run_ids(config, models="stid")["stid"]


@pytest.mark.parametrize(
    ("models", "override", "message"),
    [
        ("stid,gwent", "horizon=12", "--models: there is no kind 'gwent'"),
        ("stid,my_model:Absent", "horizon=12", "Absent"),
        ("stid,convlstm", "horizon=12", "convlstm needs a grid"),
        ("stid,gwnet", "data.graph=null", "gwnet needs a road graph"),
        ("stid,var", "model.widht=8", "model.widht: none of the models has this setting"),
        ("stid,var", "var.model.width=8", "model var: model.width"),
        ("stid,var", "var.horizon=3", "all models share the data"),
        ("stid,var", "model.kind=gwnet", "choose the models with --models"),
        ("stid,var", "study.sweep={model.width: [8]}", "use `stforecast study`"),
        ("stid,var", "gwnet.training.epochs=3", "gwnet is not among --models, which are stid, var"),
        (PLUGIN, "MyModel.model.width=8", "MyModel is not among --models"),
        ("stid", "var", "Separate --models with commas"),
        (",", "horizon=12", "name the models"),
    ],
)
def test_invalid_benchmark_is_rejected_before_any_run(
    overrides, tmp_path, models, override, message
):
    with pytest.raises(UserError, match=re.escape(message)):
        stforecast.benchmark("pems08", *overrides, override, models=models)
    assert not list(tmp_path.glob("results/**/*.parquet"))
