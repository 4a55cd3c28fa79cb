"""Finding, hashing and importing `module:Class`, and the settings that its signature gives."""

import os
import pickle
import sys
from importlib import import_module

import pytest
import yaml

from stforecast.config import load_config
from stforecast.data.batches import Task
from stforecast.errors import ConfigError, UserError
from stforecast.models.plugins import loading
from tests.support.plugins import EXAMPLE, KIND, format_model

TASK = Task(5, 2, (1,), horizon=3, slots_per_day=24, weather=0, grid=None)


def load_model_settings(kind=KIND, **keys):
    return load_config(None, [f"model={yaml.safe_dump({'kind': kind} | keys)}"]).model


def test_constructor_receives_the_task_and_typed_keys(write_module):
    parameters = (
        ", width: 'int' = 4, dropout=0, sizes=(1, 2), rate: float = None, activation=nn.ReLU, "
        "limit=float('inf'), copy=True, *, history=6, mode: 'Undefined' = 'a'"
    )
    constructor = "self.received = width, dropout, sizes, rate, activation, history, mode"
    write_module(format_model(parameters, constructor))
    settings = load_model_settings(width="8", dropout=0.5, sizes=[3], mode="b")
    network = settings.build_model(TASK).network
    assert network.received == (8, 0.5, (3,), None, sys.modules["torch"].nn.ReLU, 6, "b")
    assert (network.task.history, network.task.horizon, network.task.locations) == (6, 3, 5)
    assert settings.dump_non_defaults() == {"width": 8, "dropout": 0.5, "sizes": [3], "mode": "b"}


def test_further_keys_reach_kwargs(write_module):
    write_module(format_model(", **options", "self.options = options"))
    assert load_model_settings(depth=2, history=4).build_model(TASK).network.options == {"depth": 2}


def test_plain_module_is_not_captured_compiled_or_autocast_by_default(write_module):
    write_module(EXAMPLE + "\n    training_defaults = {'learning_rate': 0.05}")
    training = load_config({"data": {"simulated": {}}, "model": {"kind": KIND}}).training
    assert (training.cuda_graphs, training.compile, training.precision) == (False, False, "float32")
    assert training.learning_rate == 0.05


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        (EXAMPLE, {"widht": 3}, r"no parameter 'widht' \(did you mean model.width\?\)"),
        (EXAMPLE, {"width": "wide"}, "model.width: should be a valid integer"),
        (EXAMPLE, {"history": 0}, "model.history: should be greater than 0"),
        (format_model(", depth"), {}, "model.depth: is required"),
        (format_model(", layer=nn.ReLU"), {"layer": "x"}, "'layer' that a config cannot set"),
        (format_model(", json"), {}, "`json` is reserved"),
        (format_model(inputs=", edge_index"), {}, "requires `edge_index`.*mask, time_of_day"),
        (EXAMPLE.replace("self, task,", "self, t,"), {}, "must have a parameter `task`"),
        (EXAMPLE.replace("def forward", "def call"), {}, "must define forward"),
        (EXAMPLE, {"kind": "my_model:Other"}, "has no class Other; it defines MyModel"),
        (EXAMPLE, {"kind": "absent:MyModel"}, r"there is no absent\.py in .*sys\.path"),
        (EXAMPLE, {"kind": "my_model.py:MyModel"}, "is not module:Class"),
        (EXAMPLE, {"kind": "__main__:MyModel"}, "%%writefile my_model.py"),
        ("class MyModel: ...", {}, "or a plain torch.nn.Module"),
        ("def f(:", {}, r"SyntaxError.*my_model\.py, line 1"),
        ("\nimport absent_library", {}, r"No module named 'absent_library', at .*my_model\.py:2"),
        ("raise SystemExit(2)", {}, "cannot import my_model: SystemExit"),
        (f"import stforecast\nstforecast.train(None, 'model.kind={KIND}')", {}, "__main__"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_invalid_plugin_or_key_is_a_config_error(write_module, source, keys, message):
    write_module(source)
    with pytest.raises(ConfigError, match=message):
        load_model_settings(**keys)


def test_local_module_cannot_replace_an_installed_one(write_module):
    write_module(EXAMPLE, "json.py")
    with pytest.raises(ConfigError, match="name of an installed one"):
        load_model_settings("json:MyModel")


@pytest.mark.parametrize(
    ("statement", "helper"),
    [
        ("import helper", "helper.py"),
        ("from layers import helper", "layers/helper.py"),
        ("from . import helper", "nets/helper.py"),
        ("import importlib; helper = importlib.import_module('helper')", "helper.py"),
        ("import sys; sys.path.append('lib'); import helper", "lib/helper.py"),
    ],
)
def test_edited_helper_changes_the_hash_and_the_code_in_memory(write_module, statement, helper):
    """The edit keeps the size and the mtime, by which Python validates its cached bytecode."""
    write_module(f"{statement}\n{format_model(constructor='self.n = helper.N')}", "nets/net.py")
    hashes = []
    for number in (1, 2, 1):
        os.utime(write_module(f"N = {number}", helper), (1e9, 1e9))
        write_module(f"{len(hashes)}", "nets/not_imported.py")
        settings = load_model_settings("nets.net:MyModel")
        assert settings.build_model(TASK).network.n == number
        hashes.append(settings.plugin_hash)
    assert hashes[0] == hashes[2] != hashes[1]


def test_class_that_was_imported_before_an_edit_gets_the_edited_code(write_module, tmp_path):
    write_module(format_model(constructor="self.n = 1"))
    sys.path.insert(0, str(tmp_path))
    stale_class = import_module("my_model").MyModel
    write_module(format_model(constructor="self.n = 2"))
    settings = load_config({"data": {"simulated": {}}, "model": {"kind": stale_class}}).model
    assert settings.kind == KIND and settings.build_model(TASK).network.n == 2


def test_edit_during_a_job_does_not_reach_its_later_variants(write_module):
    write_module(EXAMPLE)
    config = load_config(None, [f"model.kind={KIND}"])
    write_module(EXAMPLE + "# edited")
    assert config.with_changes({"model.width": 3}).model.plugin_hash == config.model.plugin_hash


def test_module_is_found_beside_the_config_unless_that_is_ambiguous(write_module):
    write_module(EXAMPLE, "project/my_model.py")
    path = write_module(
        f"{{data: {{simulated: {{}}}}, model: {{kind: '{KIND}'}}}}", "project/a.yaml"
    )
    assert load_config(path).model.width == 32
    write_module(EXAMPLE + "# another version")
    with pytest.raises(ConfigError, match="have different modules named my_model"):
        load_config(path)


def test_unpickled_settings_refuse_a_different_source(write_module, monkeypatch):
    write_module(EXAMPLE)
    content = pickle.dumps(load_model_settings(width=3))
    monkeypatch.setattr(loading, "_settings_types", {})  # as in a new worker
    write_module(EXAMPLE + "# edited")
    refused = pickle.loads(content)
    with pytest.raises(UserError, match=f"worker has different source code of {KIND}"):
        refused.build_model(TASK)
    write_module(EXAMPLE)
    assert pickle.loads(pickle.dumps(refused)).build_model(TASK).network.hidden.out_features == 3
