"""Validation of a cluster's nodes, on a real Ray node that declares a GPU. CUDA is simulated."""

import json
import os
from unittest import mock

import psutil
import pytest
import ray
import torch

from stforecast import UserError
from stforecast.backends.ray.capacity import Allocation
from stforecast.backends.ray.preflight import _diagnose_cuda, validate_nodes
from stforecast.storage import open_store
from tests.support import wait_until
from tests.support.ray_head import start_head

OLD_DRIVER_MESSAGE = "The NVIDIA driver on your system is too old (found version 11040)."
ONE_GPU = Allocation(workers=1, cpus=1, use_gpu=True, concurrency=1)


def test_cuda_check_sees_node_gpus_and_its_process_exits(tmp_path):
    record_path = tmp_path / "record.json"

    def simulate_old_driver(message=OLD_DRIVER_MESSAGE):
        import torch  # cloudpickle cannot serialise a reference to torch.backends

        def initialise_cuda():
            record_path.write_text(json.dumps([os.getpid(), os.getenv("CUDA_VISIBLE_DEVICES")]))
            raise RuntimeError(message)

        torch.backends.cuda.is_built = lambda: True
        torch.cuda._lazy_init = initialise_cuda

    environment = {"CUDA_VISIBLE_DEVICES": "3", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
    with start_head() as cluster:
        with mock.patch.dict(os.environ, environment):
            cluster.add_node(num_cpus=1, num_gpus=1)
        ray.init(cluster.address, runtime_env={"worker_process_setup_hook": simulate_old_driver})
        with pytest.raises(UserError, match=r"cannot initialise CUDA .* too old .*580 or newer"):
            validate_nodes(open_store(str(tmp_path / "out")), ONE_GPU)
        process_id, visible_devices = json.loads(record_path.read_text())
        assert visible_devices == "3"
        wait_until(lambda: not psutil.pid_exists(process_id), 30)


def test_node_loss_during_validation_is_not_an_error(tmp_path):
    with start_head() as cluster:
        node = cluster.add_node(num_cpus=1, num_gpus=1)
        ray.init(cluster.address)
        cluster.remove_node(node, allow_graceful=False)
        assert all(node["Alive"] for node in ray.nodes())
        validate_nodes(open_store(str(tmp_path / "out")), ONE_GPU)


def test_torch_without_cuda_is_reported(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert "a torch without CUDA" in _diagnose_cuda()


def test_gpu_out_of_memory_passes_validation(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(
        torch, "ones", mock.Mock(side_effect=RuntimeError("CUDA error: out of memory"))
    )
    assert _diagnose_cuda() is None
