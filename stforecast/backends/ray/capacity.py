"""A cluster's maximum capacity, and the resources that are allocated to each run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
import yaml

from stforecast.backends.ray.private_api import list_available_resources
from stforecast.errors import UserError
from stforecast.runtime.settings import ResourceSettings
from stforecast.runtime.threads import is_thread_count_fixed


@dataclass(frozen=True)
class NodeGroup:
    """`count` nodes, each with `cpus` CPUs and `gpus` GPUs."""

    count: int
    cpus: int
    gpus: int

    @classmethod
    def from_resources(cls, resources: dict[str, float], count: int = 1) -> "NodeGroup":
        return cls(count, int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))


@dataclass(frozen=True)
class Allocation:
    workers: int  # per run
    cpus: int  # per worker
    use_gpu: bool
    concurrency: int  # of runs
    runs_per_gpu: int = 1
    # Whether a worker uses `cpus` threads at any load. Ray sets OMP_NUM_THREADS in each worker,
    # so the driver's environment decides.
    has_fixed_threads: bool = field(default=False, compare=False)

    @property
    def device_type(self) -> str:
        return "cuda" if self.use_gpu else "cpu"

    @property
    def bundle(self) -> dict[str, float]:
        """One worker's resources, as a bundle of a placement group."""
        fraction = 10_000 // self.runs_per_gpu / 10_000  # Ray counts in ten-thousandths
        return {"CPU": self.cpus, "GPU": fraction} if self.use_gpu else {"CPU": self.cpus}


def compute_allocation(
    requested: ResourceSettings, run_count: int, cluster: list[NodeGroup], free: list[NodeGroup]
) -> Allocation:
    """Maximise the number of concurrent runs, and then the CPUs per worker.

    Args:
        requested: The config's `resources`.
        run_count: The number of runs to execute.
        cluster: The nodes at the cluster's maximum size. They limit the concurrency.
        free: The resources that are unreserved now. They limit the CPUs per worker.

    Raises:
        UserError: Not even one run fits on `cluster`.
    """
    has_gpus = any(group.count * group.gpus for group in cluster)
    use_gpu = requested.device == "cuda" or (requested.device == "auto" and has_gpus)
    cpus, workers = requested.cpus or 1, requested.workers
    max_runs_per_gpu = requested.runs_per_gpu if use_gpu and workers == 1 else 1  # NCCL needs 1

    def count_slots(groups: list[NodeGroup], cpus: int, runs_per_gpu: int) -> int:
        """Return how many workers of this size fit on `groups`."""
        return sum(
            g.count * min(g.cpus // cpus, g.gpus * runs_per_gpu if use_gpu else g.cpus)
            for g in groups
        )

    concurrency = min(run_count, count_slots(cluster, cpus, max_runs_per_gpu) // workers)
    if not concurrency:
        raise UserError(
            f"resources: a run needs {workers} worker(s), each with {cpus} CPU(s)"
            f"{' and a GPU' if use_gpu else ''}, but there can never be more than "
            f"{count_slots(cluster, cpus, 1)} such worker(s) on "
            f"{sum(g.count * g.cpus for g in cluster)} CPUs and "
            f"{sum(g.count * g.gpus for g in cluster)} GPUs. "
            "Change resources.workers, resources.cpus or resources.device."
        )
    total_workers = concurrency * workers
    # Ray fills one GPU before the next, so use the largest fraction that keeps the concurrency.
    runs_per_gpu = next(
        n for n in range(1, max_runs_per_gpu + 1) if count_slots(cluster, cpus, n) >= total_workers
    )
    startable_workers = min(total_workers, count_slots(free, cpus, runs_per_gpu))
    while (
        not requested.cpus
        and count_slots(cluster, cpus + 1, runs_per_gpu) >= total_workers
        and count_slots(free, cpus + 1, runs_per_gpu) >= startable_workers
    ):
        cpus += 1
    is_fixed = is_thread_count_fixed(requested.cpus)
    return Allocation(workers, cpus, use_gpu, concurrency, runs_per_gpu, has_fixed_threads=is_fixed)


def get_running_capacity() -> list[NodeGroup]:
    return [NodeGroup.from_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def get_free_capacity() -> list[NodeGroup]:
    return [NodeGroup.from_resources(resources) for resources in list_available_resources()]


def get_max_capacity() -> list[NodeGroup]:
    """Return the autoscaler's limit, or else the running nodes.

    Ray has no API for that limit, but `ray up` copies its config to the head.
    """
    path = Path.home() / "ray_bootstrap_config.yaml"
    cluster_config = yaml.safe_load(path.read_text()) if path.exists() else None
    return _parse_node_types(cluster_config or {}) or get_running_capacity()


def _parse_node_types(cluster_config: dict[str, Any]) -> list[NodeGroup]:
    groups, limit = [], cluster_config.get("max_workers", 0)
    for name, node_type in cluster_config.get("available_node_types", {}).items():
        is_head = name == cluster_config["head_node_type"]
        count = is_head + min(limit, node_type.get("max_workers", 0 if is_head else limit))
        groups.append(NodeGroup.from_resources(node_type.get("resources", {}), count))
    return groups
