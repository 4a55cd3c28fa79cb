"""Runs in threads of one process. benchmarks/gpu.py checks their streams and graphs on a GPU."""

import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import stforecast
from stforecast import backends
from stforecast.backends import shared_device
from stforecast.backends.compilation import _compile_in_subprocess
from stforecast.config import load_config
from stforecast.runs.execute import execute_run
from stforecast.runs.run import PreparedData
from stforecast.runtime.device_slot import DeviceSlot
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store
from tests.support import assert_identical, read_weights


@pytest.fixture(autouse=True)
def use_threads(config, monkeypatch):
    """The executor is selected as on a machine with one GPU, and then runs on the CPU."""
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
    monkeypatch.setattr(backends, "torch", Mock(wraps=torch, cuda=cuda))
    config |= {"model": {"kind": "mixer", "width": 8}, "resources": {"runs_per_gpu": 3}}


def test_interleaved_runs_match_separate_runs(config, monkeypatch, tmp_path):
    barrier = threading.Barrier(3, timeout=60)

    lock_global_state = DeviceSlot.lock_global_state

    def lock_in_turn(slot):
        """The three runs alternate at every step."""
        barrier.wait()
        return lock_global_state(slot)

    with monkeypatch.context() as patch:
        patch.setattr(DeviceSlot, "lock_global_state", lock_in_turn)
        runs = stforecast.study(config)["runs"]
    assert [run["status"] for run in runs] == ["finished"] * 3
    for run in runs:
        stforecast.train(config, f"training.seed={run['seed']}", f"output={tmp_path / 'separate'}")
        assert_identical(
            read_weights(config["output"], run["run"]),
            read_weights(tmp_path / "separate", run["run"]),
        )


def test_failure_is_isolated_and_out_of_memory_run_resumes_alone(config, monkeypatch, capsys):
    errors = {0: [ValueError("broken")], 1: [torch.OutOfMemoryError()], 2: []}

    def execute_with_errors(run, runtime, on_epoch):
        def raise_next_error(epoch):
            if pending := errors[run.config.training.seed]:
                raise pending.pop()

        execute_run(run, runtime, raise_next_error)

    monkeypatch.setattr(shared_device, "execute_run", execute_with_errors)
    outcomes = [(run["status"], run["error"]) for run in stforecast.study(config)["runs"]]
    assert outcomes == [("failed", "broken"), ("finished", None), ("finished", None)]
    assert "seed 1: resuming after epoch 1" in capsys.readouterr().err.partition("1 at a time")[2]


def test_interrupt_starts_no_further_run(config, monkeypatch):
    def raise_interrupt(message):
        if "(1/" in message:
            raise KeyboardInterrupt

    monkeypatch.setattr(shared_device.logger, "info", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        stforecast.study(config, "study.seeds=8")
    statuses = stforecast.results(config["output"], "runs")["status"].to_pylist()
    assert "finished" in statuses and "failed" not in statuses and len(statuses) < 8


def test_subprocess_computes_a_gradient_and_stores_nothing(config, monkeypatch):
    """Without a C++ compiler, so that it takes seconds. A failure raises CalledProcessError."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    settings, store = load_config(config, ["training.compile=true"]), open_store(config["output"])
    dataset = PreparedData(settings)
    dataset.write(store)
    _compile_in_subprocess(dataset.create_run(settings, "run"), Runtime(torch.device("cpu")), 1)
    assert store.list_names("tables/runs") == store.list_names("checkpoints") == []
