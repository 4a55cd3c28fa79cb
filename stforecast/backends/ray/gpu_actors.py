"""One process for each shared GPU, to which Tune's trials pass their runs.

Kernels of different processes take turns on a GPU, while the streams of one process overlap.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stforecast.backends.ray.capacity import Allocation
from stforecast.backends.ray.private_api import HEAD_NODE_RESOURCE
from stforecast.backends.ray.worker import execute_on_worker
from stforecast.runs.executor import StopRun
from stforecast.runs.run import Run
from stforecast.runtime.process import Runtime
from stforecast.runtime.slot_pool import MAX_SLOTS, SlotPool
from stforecast.training.checkpoint import EpochRecord


class SharedGpuError(Exception):
    """A run crashed on a shared GPU, possibly because of another run, as by lack of memory."""


@contextmanager
def start_gpu_registry(allocation: Allocation) -> Iterator[Any]:
    """Yield the actor that `execute_on_shared_gpu` needs, or None if no GPU is shared."""
    if allocation.runs_per_gpu == 1:
        yield None
        return
    actor_class: Any = ray.remote(num_cpus=0, resources={HEAD_NODE_RESOURCE: 0.001})(_GpuRegistry)
    registry = actor_class.remote(allocation)
    try:
        yield registry
    finally:
        ray.kill(registry)  # and with it the actors that it owns


def execute_on_shared_gpu(
    run: Run, registry: Any, stop_epoch: int | None = None
) -> Exception | None:
    """Execute `run` on the GPU of which the calling trial has a fraction, and return its error.

    Args:
        run: Its snapshot must be stored already.
        registry: From `start_gpu_registry`.
        stop_epoch: The epoch after which to stop the run, if any.
    """
    node_id, (gpu_id,) = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
    actor, attempt = ray.get(registry.start_attempt.remote(run.id, node_id, str(gpu_id)))
    try:
        return ray.get(actor.execute_run.remote(run, stop_epoch, registry, attempt))
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        return SharedGpuError(f"crashed on a shared GPU ({cause}); it will resume on its own GPU")


class _GpuRegistry:
    """Owns the GPUs' actors, so that each outlives the trial that first needs it."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._actors: dict[tuple[str, str], Any] = {}
        self._attempt_counts: Counter[str] = Counter()

    def start_attempt(self, run_id: str, node_id: str, gpu_id: str) -> tuple[Any, int]:
        """Return the actor of that GPU, and the number of this attempt at the run."""
        if (node_id, gpu_id) not in self._actors:
            actor_class: Any = ray.remote(_GpuActor)
            self._actors[node_id, gpu_id] = actor_class.options(
                num_cpus=0,  # the trials hold the CPUs and the GPU
                max_concurrency=MAX_SLOTS,
                max_restarts=-1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            ).remote(self._allocation, gpu_id)
        self._attempt_counts[run_id] += 1
        return self._actors[node_id, gpu_id], self._attempt_counts[run_id]

    def count_attempts(self, run_id: str) -> int:
        return self._attempt_counts[run_id]


class _GpuActor:
    def __init__(self, allocation: Allocation, gpu_id: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id
        self._allocation = allocation
        self._slots = SlotPool(Runtime(torch.device(allocation.device_type)), MAX_SLOTS)

    def execute_run(
        self, run: Run, stop_epoch: int | None, registry: Any, attempt: int
    ) -> Exception | None:
        def stop_if_due(epoch: EpochRecord) -> None:
            # If a trial's process dies, Tune retries it while this thread is still training.
            is_superseded = ray.get(registry.count_attempts.remote(run.id)) > attempt
            if is_superseded or epoch.epoch == stop_epoch:
                raise StopRun

        with self._slots.acquire_slot() as runtime:
            return execute_on_worker(run, runtime, self._allocation, stop_if_due)
