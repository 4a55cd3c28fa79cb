"""Plug-ins in whole jobs: a plain module, and the full model of docs/plugins.md."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import stforecast
from stforecast import backends
from stforecast.config import load_config
from stforecast.errors import ConfigError, CorruptFileError, IncompatibleVersionError, UserError
from stforecast.models.registry import import_model_settings
from stforecast.runs.run import PreparedData
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store
from stforecast.studies.search import SEARCH_FORMAT, Search, SearchState
from stforecast.training.gradients import GradientAccumulator
from stforecast.training.settings import TrainingSettings
from tests.support import (
    REPOSITORY,
    build_fitted_model,
    build_panel,
    generate_readings,
    run_command,
)
from tests.support.nights import FIRST_DAY, City
from tests.support.plugins import EXAMPLE, IRREGULAR_MODEL, KIND, format_model

IMPORT_MARKER = "import pathlib; pathlib.Path('imported').touch()\n"


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Return a function that installs the example, with `suffix` appended to its source."""
    page = (REPOSITORY / "docs" / "plugins.md").read_text()
    (source,) = re.findall(r"```python\n(# drift\.py.*?)```", page, re.DOTALL)
    metadata_directory = tmp_path / "site" / "drift-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: drift\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path / "site")

    def install(entry_point="drift = drift:DriftSettings", suffix=""):
        (tmp_path / "site" / "drift.py").write_text(source + suffix)
        (metadata_directory / "entry_points.txt").write_text(f"[stforecast.models]\n{entry_point}")
        sys.modules.pop("drift", None)

    yield install
    sys.modules.pop("drift", None)


def test_plugin_is_trained_stored_and_loaded(install_plugin, config):
    install_plugin()
    config["model"] = {"kind": "drift", "history": 6}
    result = stforecast.train(config, "training.epochs=5")
    assert result["test"]["mae"] < 0.8 * result["baselines"]["last_value"]["test"]["mae"]
    assert stforecast.forecast(config)["sources"] == {"model": 5}
    assert stforecast.list_models()["models"][-1] == {
        "kind": "drift",
        "source": "plug-in",
        "requires": None,
        "description": "drift:DriftSettings",
    }
    install_plugin(entry_point="")
    with pytest.raises(IncompatibleVersionError, match=r"no kind 'drift'.*plug-in"):
        stforecast.load(config["output"], result["run"])


def test_editing_a_plugin_changes_its_run_id(install_plugin, config):
    config["model"], run_ids = {"kind": "drift"}, []
    for suffix in ("", "", "# edited"):
        install_plugin(suffix=suffix)
        run_ids.append(stforecast.study(config, dry_run=True)["runs"][0]["run"])
    assert run_ids[0] == run_ids[1] != run_ids[2]


def test_editing_any_module_of_a_plugin_package_changes_its_run_id(
    install_plugin, config, tmp_path
):
    config["model"], package, run_ids = {"kind": "drift"}, tmp_path / "site" / "drift", []
    package.mkdir()
    for text in ("WIDTH = 1", "WIDTH = 2"):
        install_plugin()
        package.with_suffix(".py").replace(package / "__init__.py")
        (package / "network.py").write_text(text)
        run_ids.append(stforecast.study(config, dry_run=True)["runs"][0]["run"])
    assert run_ids[0] != run_ids[1]


def test_plugin_settings_may_be_lists_and_sets(install_plugin, config):
    suffix = (
        "class Extended(DriftSettings):\n    widths: list[int] = []\n    tags: set[str] = set()"
    )
    install_plugin("drift = drift:Extended", suffix)
    config["model"] = {"kind": "drift", "widths": [2, 1], "tags": list("fedcba")}
    assert stforecast.train(config)["status"] == "finished"
    assert load_config(config).model.dump_non_defaults() == {
        "widths": [2, 1],
        "tags": list("abcdef"),
    }


@pytest.mark.parametrize(
    ("entry_point", "message"),
    [
        ("other = drift:DriftSettings", "`kind` defaults to 'other'"),
        ("other = drift:Drift", "must be a subclass of ModelSettings"),
        ("other = absent:Settings", "cannot import the plug-in absent:Settings"),
        ("drift = drift:DriftSettings", "no kind 'other'; choose from .*drift"),
    ],
)
def test_invalid_plugin_is_a_config_error(install_plugin, config, entry_point, message):
    install_plugin(entry_point)
    with pytest.raises(ConfigError, match=message):
        stforecast.train(config, "model={kind: other}")


def test_stored_module_is_served_only_while_its_source_gives_the_same_forecasts(
    write_module, config
):
    write_module(EXAMPLE)
    config |= {"model": {"kind": KIND}, "training": {"epochs": 4, "learning_rate": 0.01}}
    result = stforecast.train(config)
    assert result["test"]["mae"] < 0.8 * result["baselines"]["last_value"]["test"]["mae"]

    write_module(EXAMPLE + "# edited")
    assert stforecast.study(config, dry_run=True)["runs"][0]["run"] != result["run"]
    assert stforecast.forecast(config)["run"] == result["run"]
    for old, new, cause in [
        ("relu", "tanh", "the same weights give different forecasts"),
        ("self.head", "self.output", "Missing key"),
        ("width", "size", "no parameter 'width'"),
    ]:
        write_module(EXAMPLE.replace(old, new))
        with pytest.raises(IncompatibleVersionError, match=f"has changed since run .*{cause}"):
            stforecast.load(config["output"], result["run"], plugin=KIND)


def test_stored_files_cannot_cause_an_import(write_module, config):
    write_module(EXAMPLE)
    write_module(IMPORT_MARKER + EXAMPLE, "other.py")
    config |= {"model": {"kind": KIND}, "training": {"max_steps": 1}}
    run_id = stforecast.train(config)["run"]
    path = Path(config["output"], "models", run_id, "model.json")
    path.write_text(path.read_text().replace(KIND, "other:MyModel"))
    for read_model in (
        lambda: stforecast.load(config["output"], run_id),
        lambda: stforecast.forecast(config),
        lambda: stforecast.evaluate(config),
    ):
        with pytest.raises(IncompatibleVersionError, match="needs the plug-in 'other:MyModel'"):
            read_model()

    config["study"] = {"search": {"model.width": [4, 8]}}
    settings = load_config(config)
    search = Search(settings, PreparedData(settings), store := open_store(settings.output), set())
    trial = {"changes": {"model.kind": "other:MyModel"}, "verdict": None}
    state = SEARCH_FORMAT.serialise_metadata(SearchState(trials=[trial]))
    store.write(f"searches/{search.key}.json", state)
    with pytest.raises(CorruptFileError, match=r"outside study\.search"):
        stforecast.study(config, dry_run=True)
    assert not Path("imported").exists()

    assert stforecast.load(config["output"], run_id, plugin="other:MyModel").run == run_id
    assert Path("imported").exists()


def test_wrong_shape_is_refused_before_an_executor_starts(write_module, config, monkeypatch):
    write_module(format_model(result="y[:, :1]"))
    monkeypatch.setattr(backends, "select_executor", lambda runs: pytest.fail("it started"))
    config["study"] = {"variants": {"mine": {"model.kind": KIND}}}
    with pytest.raises(UserError, match=r"returned \[4, 1, 5, 1\].* = \[4, 3, 5, 1\]"):
        stforecast.study(config)


def test_irregular_module_is_trained_refitted_and_backtested(write_module, config):
    write_module(IRREGULAR_MODEL)
    config["model"] = {"kind": KIND, "dropout": 0.1}
    # The last batch of an epoch has one sample.
    config["training"] |= {"epoch_size": 33, "optimiser": "muon", "refit": 1}
    result = stforecast.train(config)
    assert result["status"] == "finished"
    assert stforecast.forecast(config, run=result["run"])["sources"] == {"model": 5}
    assert stforecast.backtest(config, "backtest.windows=2")["count"] > 0


def test_night_starts_warm_unless_the_module_was_edited(write_module, tmp_path):
    write_module(EXAMPLE)
    city = City(tmp_path, tmp_path / "out")
    city.config |= {"model": {"kind": KIND, "history": 24}}
    city.config["training"] |= {"epochs": 8, "batch_size": 16}
    first, second = (city.run_night(day) for day in (FIRST_DAY, FIRST_DAY + 1))
    assert first["parent"] is None and second["parent"] == first["run"]
    write_module(EXAMPLE + "# edited")
    third = city.run_night(FIRST_DAY + 1)
    assert third["outcome"] == "published" and third["parent"] is None


def compute_irregular_state(runtime, directory):
    """Return the gradients and the buffers after a batch in which only rank 0 has a Sunday."""
    panel, store = build_panel(generate_readings()), open_store(str(directory))
    model = build_fitted_model(import_model_settings(KIND)(), panel, store)
    settings = TrainingSettings(precision="float32")
    accumulator = GradientAccumulator(model, model.create_loader(panel), settings, runtime)
    for _ in range(2):  # DDP reports a missing gradient in the next pass
        accumulator.add_batch(np.array([150, 20, 40, 60, 80]))
    gradients = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    return gradients | dict(model.named_buffers())


def run_rank(rank, directory):
    torch.set_num_threads(1)
    rendezvous = (directory / "rendezvous").as_uri()
    torch.distributed.init_process_group("gloo", rendezvous, world_size=2, rank=rank)
    state = compute_irregular_state(Runtime(torch.device("cpu"), rank, 2), directory)
    torch.save(state, directory / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_irregular_module_has_the_same_gradients_with_ddp(write_module, tmp_path):
    write_module(IRREGULAR_MODEL)
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    expected = compute_irregular_state(Runtime(torch.device("cpu")), tmp_path)
    assert expected["network.rare.weight"].any() and not expected["network.unused.weight"].any()
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-4
        )


def test_models_command_does_not_import_torch():
    code = (
        "import sys; sys.modules['torch'] = None; from stforecast.cli.commands import app; "
        "app(['models', '--json'])"
    )
    result = run_command(sys.executable, "-c", code)
    assert json.loads(result.stdout) == stforecast.list_models(), result.stderr
