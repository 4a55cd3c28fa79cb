"""When `training.compile: auto` compiles, and which variants are compiled in subprocesses."""

import json

import pytest
import torch

from stforecast.backends import compilation
from stforecast.config import load_config
from stforecast.runs.record import dump_run_config, matches_record
from stforecast.runs.run import PreparedData
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store

GPU = Runtime(torch.device("cuda"))


@pytest.fixture
def create_runs(config, monkeypatch):
    """Return a function from overrides to runs. Each run trains on 64 samples of 5 locations."""
    monkeypatch.setattr(compilation, "BREAK_EVEN_WORK", 2 * 64 * 5)
    base = load_config(config, ["training.max_steps=2"])
    dataset = PreparedData(base)
    dataset.write(open_store(base.output))
    return lambda *changes: [dataset.create_run(base.with_changes(c), "run") for c in changes]


@pytest.mark.parametrize(
    ("changes", "runtime", "compiler_count", "expected"),
    [
        ([{}], GPU, 1, False),
        ([{}, {"training.seed": 1}], GPU, 1, True),
        ([{}, {"training.seed": 1}], Runtime(torch.device("cpu")), 1, False),
        ([{}, {"training.compile": False}], GPU, 1, False),
        ([{}, {"model.width": 8}], GPU, 1, False),
        ([{}, {"model.width": 8}], GPU, 2, True),
    ],
)
def test_auto_compiles_on_a_gpu_if_the_runs_repay_it(
    create_runs, monkeypatch, changes, runtime, compiler_count, expected
):
    monkeypatch.setattr(compilation, "_count_compilers", lambda: compiler_count)
    resolved = compilation.resolve_auto_compilation(create_runs(*changes), runtime)
    assert resolved.compiles_auto is expected


def test_auto_changes_no_run_id_and_matches_earlier_records(create_runs):
    auto, off, on = create_runs(*({"training.compile": value} for value in ("auto", False, True)))
    record = {"contest": off.comparison_id, "config": json.dumps(dump_run_config(off))}
    assert auto.id == off.id != on.id
    assert matches_record(auto, record) and not matches_record(on, record)


def test_each_variant_is_precompiled_once_and_a_failure_is_ignored(create_runs, monkeypatch):
    widths = []

    def record_and_fail(run, runtime, thread_count):
        widths.append(run.config.model.width)
        raise OSError

    monkeypatch.setattr(compilation, "_count_compilers", lambda: 2)
    monkeypatch.setattr(compilation, "_compile_in_subprocess", record_and_fail)
    uncompiled = {"model.width": 4, "training.compile": False}
    runs = create_runs({}, {"training.learning_rate": 0.1}, {"model.width": 8}, uncompiled)
    with compilation.precompile_variants(runs, Runtime(GPU.device, compiles_auto=True)) as wait:
        for run in runs:
            wait(run)
        assert sorted(widths) == [8, 16]
