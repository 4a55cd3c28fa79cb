"""The model `chronos`, against the pipelines of chronos-forecasting."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from chronos import BaseChronosPipeline, Chronos2Pipeline

import stforecast
from stforecast.config import load_config
from stforecast.errors import CorruptFileError, StorageError, UserError
from stforecast.models import chronos
from stforecast.models.chronos import ChronosSettings
from stforecast.models.chronos.network import PretrainedNetwork
from stforecast.runs.run import PreparedData
from stforecast.storage import open_store
from stforecast.storage.array_cache import ArrayCache
from tests.support import (
    build_fitted_model,
    build_panel,
    generate_readings,
    load_batch,
    write_config,
)
from tests.support.chronos import DECILES, write_checkpoint
from tests.support.nights import FIRST_DAY, City


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    families = ("chronos-2", "bolt")
    return {
        family: write_checkpoint(tmp_path_factory.mktemp(family), family) for family in families
    }


@pytest.fixture
def checkpoint(checkpoints, tmp_path):
    """Return a copy that the test may change."""
    return Path(shutil.copytree(checkpoints["chronos-2"], tmp_path / "checkpoint"))


@pytest.fixture
def config(config, checkpoint):
    return config | {"model": {"kind": "chronos", "checkpoint": str(checkpoint), "history": 64}}


@pytest.fixture(autouse=True)
def unload_network():
    chronos._networks.clear()


@pytest.fixture
def predicted_contexts(monkeypatch):
    contexts, run_pipeline = [], PretrainedNetwork._run_pipeline

    def record_context(network, context, *arguments):
        contexts.append(context.numpy().tobytes())
        return run_pipeline(network, context, *arguments)

    monkeypatch.setattr(PretrainedNetwork, "_run_pipeline", record_context)
    return contexts


def create_run(config, *overrides):
    settings = load_config(config, overrides)
    return PreparedData(settings).create_run(settings, "label")


def build_daily_cycles(hour_count):
    hours = np.arange(hour_count)[:, None]
    means = (200 + 120 * np.sin(hours * np.pi / 12)) * [1, 2, 3]
    counts = pd.DataFrame(np.random.default_rng(0).poisson(means), columns=[*"abc"])
    return counts.assign(time=pd.date_range("2024-01-01", periods=hour_count, freq="h"))


def assert_equal_to_pipeline(directory, store_directory, cross_learning=True, horizon=20):
    readings = generate_readings(nodes=3, channels=3)
    panel, targets, origins = build_panel(readings), (2, 0), [40, 230]
    settings = ChronosSettings(checkpoint=directory, history=96, cross_learning=cross_learning)
    model = build_fitted_model(settings, panel, open_store(str(store_directory)), targets, horizon)
    actual = model(load_batch(model, panel, origins))
    assert (actual.diff(dim=-1) >= 0).all()
    pipeline = BaseChronosPipeline.from_pretrained(directory)
    for origin, forecast in zip(origins, actual, strict=True):
        window = readings[: origin + 1][-96:, :, targets]
        context = torch.tensor(window.reshape(len(window), -1).T).float()
        if isinstance(pipeline, Chronos2Pipeline):
            parts, _ = pipeline.predict_quantiles(
                context[:, None], horizon, DECILES, cross_learning=cross_learning
            )
            expected = torch.cat(parts)
        else:
            expected, _ = pipeline.predict_quantiles(context, horizon, DECILES)
        expected = expected.sort().values.transpose(0, 1).reshape(horizon, 3, 2, 9)
        torch.testing.assert_close(forecast[..., 2:-2], expected, rtol=1e-4, atol=1e-2)


@pytest.mark.filterwarnings("ignore:We recommend keeping")
@pytest.mark.parametrize(
    ("family", "cross_learning"), [("chronos-2", True), ("chronos-2", False), ("bolt", True)]
)
def test_deciles_equal_the_library_pipeline(checkpoints, tmp_path, family, cross_learning):
    assert_equal_to_pipeline(checkpoints[family], tmp_path, cross_learning)


def test_real_bolt_checkpoint_equals_the_pipeline_and_beats_last_value(tmp_path):
    if not (directory := os.getenv("STFORECAST_TEST_CHRONOS")):
        pytest.skip("set STFORECAST_TEST_CHRONOS to a copy of amazon/chronos-bolt-tiny")
    assert_equal_to_pipeline(directory, tmp_path / "store")
    model = {"kind": "chronos", "checkpoint": directory}
    data = {"readings": build_daily_cycles(5 * 24)}
    result = stforecast.train({"output": str(tmp_path / "out"), "data": data, "model": model})
    assert result["test"]["mae"] < 0.5 * result["baselines"]["last_value"]["test"]["mae"]


def test_three_days_suffice_and_the_output_alone_serves(checkpoint, tmp_path):
    readings, output = build_daily_cycles(3 * 24), tmp_path / "out"
    readings.to_csv(tmp_path / "counts.csv", index=False)
    model = {"kind": "chronos", "checkpoint": "checkpoint"}  # relative to the config
    tree = {"output": "out", "data": {"readings": "counts.csv"}, "model": model}
    result = stforecast.train(path := write_config(tree, tmp_path))
    assert result["current"] and result["test"]["crps"] > 0
    expected = (
        stforecast.load(output, name="config").forecast(readings, quantiles=[0.1, 0.9]).to_pandas()
    )
    assert len(expected) == 3 * 12 and set(expected["source"]) == {"model"}
    assert (expected[["lower", "q10", "value", "q90", "upper"]].diff(axis=1).min() >= 0)[1:].all()
    weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
    parameter_counts = stforecast.results(output, "runs")["parameters"].to_pylist()
    assert parameter_counts == [sum(tensor.numel() for tensor in weights.values())]

    shutil.rmtree(checkpoint)
    chronos._networks.clear()
    stforecast.forecast(path, to=str(tmp_path / "forecast.csv"))
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "forecast.csv")["value"], expected["value"], 1e-4, 1e-2
    )

    (stored,) = (output / "pretrained").iterdir()
    content = stored.read_bytes()
    stored.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    chronos._networks.clear()
    with pytest.raises(CorruptFileError, match="does not match its hash"):
        stforecast.load(output, name="config")
    stored.unlink()
    with pytest.raises(CorruptFileError, match="is missing"):
        stforecast.load(output, name="config")
    write_checkpoint(checkpoint)
    shutil.rmtree(output / "models" / result["run"])
    assert stforecast.train(path)["run"] == result["run"]
    assert stforecast.load(output, name="config").forecast(readings).num_rows == len(expected)


def test_only_held_out_origins_are_predicted_and_each_once(config, predicted_contexts):
    stforecast.train(config, "split={validation: 12h, test: 1d}", "faults.enabled=false")
    assert len(predicted_contexts) == len(set(predicted_contexts)) == 12 + 24 - 3 + 1


def test_backtest_and_nights(config, tmp_path, predicted_contexts):
    result = stforecast.backtest(config, "backtest.windows=2", "split.validation=8h")
    assert result["count"] > 0 and result["crps"] > 0
    city = City(tmp_path, tmp_path / "nights")
    city.config |= {"model": config["model"], "nightly": {"validation": "8h", "gate": "8h"}}
    predicted_contexts.clear()
    for day in (FIRST_DAY, FIRST_DAY + 1):
        night = city.run_night(day)
        assert night["outcome"] == "published" and night["candidate_error"] > 0
    assert len(predicted_contexts) == len(set(predicted_contexts))
    assert len([*(tmp_path / "nights" / "pretrained").iterdir()]) == 1


def test_run_id_follows_the_weights_and_not_their_path(config, checkpoints, checkpoint):
    run_id = create_run(config).id
    assert create_run(config, f"model.checkpoint={checkpoints['chronos-2']}").id == run_id
    write_checkpoint(checkpoint, seed=1)
    assert create_run(config).id != run_id


def test_worker_needs_only_the_output(config, checkpoint, tmp_path):
    run, store = create_run(config), open_store(str(tmp_path / "store"))
    panel = build_panel(generate_readings())
    run.config.model.warm_cache(panel, ArrayCache(store))
    shutil.rmtree(checkpoint)
    chronos._networks.clear()
    received = pickle.loads(pickle.dumps(run))
    model = build_fitted_model(received.config.model, panel, store)
    assert received.id == run.id and model.predict(load_batch(model, panel, [99])).isfinite().all()


def test_hub_name_and_revision_resolve_in_the_hub_cache(config, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--owner--tiny"
    shutil.copytree(checkpoint, repository / "snapshots" / ("a" * 40))
    write_checkpoint(repository / "snapshots" / ("b" * 40), seed=1)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    run_id, name = create_run(config).id, "model.checkpoint=owner/tiny"
    assert create_run(config, name).id == run_id
    assert create_run(config, name, f"model.revision={'b' * 40}").id != run_id
    with pytest.raises(StorageError, match="no directory owner/other, and the Hugging Face hub"):
        create_run(config, "model.checkpoint=owner/other")


def test_config_file_cannot_select_code(config, checkpoint):
    path, marker = checkpoint / "config.json", checkpoint / "imported"
    (checkpoint / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    fields = {"auto_map": {"AutoConfig": "custom.Config"}, "attn_implementation": "owner/kernel"}
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    create_run(config)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("pickle", "has no model.safetensors"),
        ("architecture", "its architecture is T5ForConditionalGeneration"),
        ("tensor", "Missing key.*shared.weight"),
        ("truncated", "is not an intact checkpoint"),
        ("absent", "is neither a directory nor the name"),
    ],
)
def test_unusable_checkpoint_is_one_message(config, checkpoint, defect, message):
    weights, config_path = checkpoint / "model.safetensors", checkpoint / "config.json"
    match defect:
        case "pickle":
            weights.rename(checkpoint / "pytorch_model.bin")
        case "architecture":
            config_path.write_text('{"architectures": ["T5ForConditionalGeneration"]}')
        case "tensor":
            tensors = safetensors.torch.load(weights.read_bytes())
            del tensors["shared.weight"]
            safetensors.torch.save_file(tensors, weights)
        case "truncated":
            weights.write_bytes(weights.read_bytes()[:-100])
        case "absent":
            shutil.rmtree(checkpoint)
    with pytest.raises(UserError, match=f"model.checkpoint.*{message}"):
        stforecast.train(config)


def test_missing_extra_names_the_install_step(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "chronos", None)
    monkeypatch.delitem(sys.modules, "stforecast.models.chronos.network")
    with pytest.raises(UserError, match=r'run: pip install "\.\[chronos\]"$'):
        stforecast.train(config)
