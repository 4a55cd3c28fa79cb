"""Checks, before training, that a cluster can execute the runs and store their results."""

import logging
from collections.abc import Collection
from datetime import timedelta
from functools import partial

import ray
import torch
from ray.util import placement_group, remove_placement_group

from stforecast.backends.ray.capacity import Allocation
from stforecast.backends.ray.nodes import (
    RESPONSE_TIMEOUT_SECONDS,
    detect_dead_nodes,
    submit_to_node,
)
from stforecast.errors import UserError
from stforecast.models.plugins.loading import PluginReference, diagnose_plugin
from stforecast.runs.source_hash import compute_source_hash
from stforecast.settings import format_duration
from stforecast.storage import Store, open_store

logger = logging.getLogger(__name__)

# The check reserves no GPU, so that it need not wait for one. Ray must not hide them from it.
_SHOW_GPUS_ENV = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}


def wait_for_resources(allocation: Allocation, timeout: timedelta) -> None:
    """Wait until one run's workers fit. The request also makes an autoscaler start nodes."""
    group = placement_group([allocation.bundle] * allocation.workers)
    try:
        if not group.wait(min(5, timeout.total_seconds())):
            logger.info(f"Waiting up to {format_duration(timeout)} for cluster resources")
            if not group.wait(timeout.total_seconds()):
                raise UserError(
                    f"resources: timed out after {format_duration(timeout)} waiting for "
                    f"{allocation.workers} worker(s) with {allocation.bundle}. See `ray status`, "
                    "lower resources.cpus, or raise resources.wait."
                )
    finally:
        remove_placement_group(group)


def validate_nodes(
    store: Store, allocation: Allocation, plugins: Collection[PluginReference] = ()
) -> None:
    """Raise UserError if a training node lacks the output, this code, `plugins` or working CUDA."""
    nodes = [
        n for n in ray.nodes() if n["Alive"] and all(map(n["Resources"].get, allocation.bundle))
    ]
    with store.create_probe_file() as key:
        task = partial(
            _diagnose_node, store.root, key, compute_source_hash(), plugins, allocation.use_gpu
        )
        results = [submit_to_node(n["NodeID"], task, runtime_env=_SHOW_GPUS_ENV) for n in nodes]
        for node, result in zip(nodes, results, strict=True):
            try:
                problem = ray.get(result, timeout=RESPONSE_TIMEOUT_SECONDS)
            except ray.exceptions.RayError as error:
                if node["NodeID"] in detect_dead_nodes():
                    continue  # such as a reclaimed Spot instance, which will be replaced
                cause = str(error).strip().splitlines()[-1]
                problem = f"cannot run stforecast ({cause}). Install it on every node."
            if problem:
                raise UserError(f"The cluster's node at {node['NodeManagerAddress']} {problem}")


def _diagnose_cuda() -> str | None:
    """Run one kernel, and describe its failure. The CUDA context lasts until the process exits."""
    if not torch.backends.cuda.is_built():
        return (
            "has a GPU, but a torch without CUDA. Install one with it, or set resources.device=cpu."
        )
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        if "out of memory" in cause:  # the driver works, and another job occupies the GPU
            return None
        return (
            f"cannot initialise CUDA {torch.version.cuda} for torch {torch.__version__} ({cause}). "
            "Install an NVIDIA driver that supports it (580 or newer for CUDA 13) and give the "
            "container its GPUs, or set resources.device=cpu."
        )
    return None


def _diagnose_node(
    output: str,
    probe_key: str,
    source_hash: str,
    plugins: Collection[PluginReference],
    use_gpu: bool,
) -> str | None:
    if use_gpu and (problem := _diagnose_cuda()):
        return problem
    if compute_source_hash() != source_hash:
        return "has different stforecast code from this job. Install the same code on every node."
    if problem := next(filter(None, map(diagnose_plugin, plugins)), None):
        return problem
    try:
        if open_store(output).read(probe_key) is not None:
            return None
    except UserError as error:
        return f"cannot use the output. {error}"
    return (
        f"cannot see {output}, so results would be lost. Pass output=s3://bucket/prefix, "
        "or a directory that all nodes share."
    )
