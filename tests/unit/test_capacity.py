"""Resource allocation, and the capacity that ray_cluster.yaml declares."""

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config

from stforecast import UserError
from stforecast.backends.ray.capacity import (
    Allocation,
    NodeGroup,
    compute_allocation,
    get_max_capacity,
)
from stforecast.runtime.settings import ResourceSettings
from tests.support import REPOSITORY

CPU_NODE = [NodeGroup(count=1, cpus=8, gpus=0)]
GPU_CLUSTER = [NodeGroup(count=1, cpus=4, gpus=0), NodeGroup(count=2, cpus=16, gpus=4)]


@pytest.mark.parametrize(
    ("requested", "run_count", "cluster", "expected"),
    [
        ({}, 33, CPU_NODE, Allocation(workers=1, cpus=1, use_gpu=False, concurrency=8)),
        ({}, 3, CPU_NODE, Allocation(workers=1, cpus=2, use_gpu=False, concurrency=3)),
        ({"workers": 2}, 1, CPU_NODE, Allocation(workers=2, cpus=4, use_gpu=False, concurrency=1)),
        ({"cpus": 3}, 33, CPU_NODE, Allocation(workers=1, cpus=3, use_gpu=False, concurrency=2)),
        (
            {"workers": 4},
            33,
            GPU_CLUSTER,
            Allocation(workers=4, cpus=4, use_gpu=True, concurrency=2),
        ),
        (
            {"device": "cpu"},
            99,
            GPU_CLUSTER,
            Allocation(workers=1, cpus=1, use_gpu=False, concurrency=36),
        ),
    ],
)
def test_cluster_is_divided_evenly_among_runs(requested, run_count, cluster, expected):
    assert (
        compute_allocation(ResourceSettings(**requested), run_count, cluster, cluster) == expected
    )


@pytest.mark.parametrize(
    ("requested", "run_count", "gpu_fraction", "concurrency", "cpus"),
    [
        ({}, 33, 0.25, 32, 1),  # limited by CPUs
        ({"runs_per_gpu": 2}, 33, 0.5, 16, 2),
        ({}, 8, 1, 8, 4),  # a dedicated GPU per run
        ({"runs_per_gpu": 1}, 33, 1, 8, 4),
        ({"runs_per_gpu": 8}, 20, 0.3333, 20, 1),
        ({"runs_per_gpu": 8, "cpus": 4}, 33, 1, 8, 4),  # limited by CPUs
        ({"runs_per_gpu": 8, "workers": 2}, 33, 1, 4, 4),
    ],
)
def test_gpu_fraction_is_the_largest_that_keeps_concurrency(
    requested, run_count, gpu_fraction, concurrency, cpus
):
    allocation = compute_allocation(
        ResourceSettings(**requested), run_count, GPU_CLUSTER, GPU_CLUSTER
    )
    assert (allocation.bundle, allocation.concurrency) == (
        {"CPU": cpus, "GPU": gpu_fraction},
        concurrency,
    )


def test_worker_cpus_are_limited_to_free_cpus():
    assert (
        compute_allocation(
            ResourceSettings(), 1, CPU_NODE, [NodeGroup(count=1, cpus=5, gpus=0)]
        ).cpus
        == 5
    )


@pytest.mark.parametrize(
    ("requested", "cluster"),
    [
        ({"workers": 9}, CPU_NODE),
        ({"device": "cuda"}, CPU_NODE),
        ({"workers": 9}, GPU_CLUSTER),
        ({"cpus": 17}, GPU_CLUSTER),
    ],
)
def test_request_above_max_capacity_is_rejected(requested, cluster):
    with pytest.raises(UserError, match="can never be"):
        compute_allocation(ResourceSettings(**requested), 1, cluster, cluster)


def test_max_capacity_includes_nodes_not_yet_started(tmp_path, monkeypatch):
    cluster = prepare_config(yaml.safe_load((REPOSITORY / "ray_cluster.yaml").read_text()))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(cluster))
    monkeypatch.setenv("HOME", str(tmp_path))
    allocation = compute_allocation(ResourceSettings(workers=2), 33, get_max_capacity(), free=[])
    assert allocation == Allocation(workers=2, cpus=4, use_gpu=True, concurrency=4)
