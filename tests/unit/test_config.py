"""Loading and validation of configs."""

import json
from datetime import timedelta
from pathlib import Path

import pytest

from stforecast import UserError
from stforecast.config import load_config
from stforecast.runs.run import PreparedData
from stforecast.settings import strip_credentials
from tests.support import REPOSITORY, write_config


def test_fractional_duration_is_rejected(config):
    config["resources"] = {"wait": timedelta(seconds=0.5)}
    with pytest.raises(UserError, match=r"resources\.wait: .* not a whole number of seconds"):
        load_config(config)


def test_all_errors_are_reported_together(config):
    invalid_overrides = [
        "training.epoch=3",
        "model.width=9",
        "model.depth=2",
        "data.graph=x.csv",
        "horizon=0",
    ]
    with pytest.raises(UserError) as error:
        load_config(config, invalid_overrides)
    lines = [line.strip() for line in str(error.value).splitlines()]
    assert [line.partition(":")[0] for line in lines[1:]] == [
        *("data.graph", "horizon", "model.width", "model.depth", "training.epoch")
    ]
    assert lines[-1].endswith("did you mean training.epochs?")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs", "not an override"),
        ("output=s3:/bucket/x", "not a URL"),
        ("output=''", "output: .*at least 1"),
        ("model.kind=last_value", "model.width: belongs to another kind"),
        (
            "study.search={model.width: {low: 8}}",
            "^study.search.model.width.high: is required$",
        ),
        ("horizon=[", "not valid YAML"),
        ("model.kind=lstm", "choose from mixer, dstgcn"),
        ("model={kind: dstgcn, spatial: false, temporal: false}", "at least one branch"),
        ("model={kind: stresnet}", "model: stresnet needs a grid"),
        ("data.holidays=NO", "'NO' for Norway"),
        ("data.encoding=klingon", "unknown"),
        ("data.interval=5", "not a duration"),
        ("data.interval=7min", "divide a day"),
        ("data.start=20160701", "as a date"),
        ("data.timezone=Pacific", "not a time zone"),
        ("split.test=0.9", "nothing to train on"),
        ("split.test=20", "between 0 and 1"),
        ("training.learning_rate=.nan", "finite"),
        ("study.sweep={output: [a, b]}", "output cannot vary"),
        ("study.variants={base: {model.width: 16}}", "another name"),
    ],
)
def test_invalid_override_is_rejected(config, override, message):
    with pytest.raises(UserError, match=message):
        load_config(config, [override])


def test_duplicate_key_is_rejected(tmp_path):
    (tmp_path / "twice.yaml").write_text("training: {epochs: 1}\ntraining: {seed: 1}\n")
    with pytest.raises(UserError, match="line 2: training is set twice"):
        load_config(tmp_path / "twice.yaml")


def test_paths_are_relative_to_config_file_or_working_directory(config, tmp_path, monkeypatch):
    config["data"]["readings"] = "counts.npz"
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    loaded = load_config(
        write_config(config, tmp_path), ["output=out", "training.learning_rate=1e-3"]
    )
    assert loaded.data.readings == (str(tmp_path / "counts.npz"),)
    assert loaded.output == str(tmp_path / "elsewhere" / "out")
    assert loaded.training.learning_rate == 0.001


def test_defaults_come_from_the_environment(config, tmp_path, monkeypatch):
    assert load_config().data.simulated and load_config().output == str(Path.cwd() / "results")
    del config["output"]
    monkeypatch.setenv("STFORECAST_CONFIG", write_config(config, tmp_path))
    monkeypatch.setenv("STFORECAST_OUTPUT", "s3://bucket/prefix")
    assert (load_config().horizon, load_config().output) == (3, "s3://bucket/prefix")


def test_training_defaults_depend_on_model_kind(config):
    loaded = load_config(config)
    assert (loaded.training.batch_size, loaded.training.learning_rate) == (32, 0.01)
    changed = loaded.with_changes({"model.width": 4}).with_changes({"model.kind": "last_value"})
    assert (changed.training.batch_size, changed.training.learning_rate) == (32, 0.001)


def test_run_id_depends_only_on_settings_that_affect_the_result(config, tmp_path):
    def compute_run_id(*overrides):
        loaded = load_config(config, overrides)
        return PreparedData(loaded).create_run(loaded, "").id

    copy = tmp_path / "copy.npz"
    copy.write_bytes(Path(config["data"]["readings"]).read_bytes())
    neutral = [
        "name=x",
        "output=y",
        "resources.workers=2",
        "model.layers=1",
        f"data.readings={copy}",
    ]
    assert compute_run_id(*neutral) == compute_run_id()
    significant = [
        "training.seed=1",
        "model.width=4",
        "horizon=2",
        "split.test=0.1",
        "data.missing=1",
    ]
    assert len({compute_run_id(), *map(compute_run_id, significant)}) == 6


def test_serialised_config_has_no_credentials(config):
    loaded = load_config(config, ["data.readings=https://me:secret@example.org/a.npz?key=secret"])
    assert "secret" in loaded.data.readings[0]
    assert "secret" not in json.dumps(loaded.model_dump(mode="json"))
    assert strip_credentials(loaded.data.readings[0]) == "https://example.org/a.npz"


def test_pems08_preset_has_the_patent_settings():
    preset = load_config(REPOSITORY / "jobs" / "configs" / "pems08.yaml")
    assert not (preset.model.recency_bias or preset.model.predict_change)
    assert (preset.training.learning_rate, preset.training.batch_size) == (0.01, 64)
    assert (preset.training.schedule, preset.training.clip) == ("one_cycle", 5)
    assert preset.training.weight_decay == 0
    assert preset.model.self_term and preset.data.graph_completion == "shortest_paths"
    assert preset.data.readings == ("dataset://pems08/PEMS08.npz",)
    assert (preset.data.inputs, preset.data.graph_values) == ("all", None)
    assert preset.faults.enabled and preset.split.validation == 0.1
