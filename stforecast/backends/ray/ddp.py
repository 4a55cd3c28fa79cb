"""One run on several workers, with Ray Train: gloo on CPUs, NCCL on GPUs."""

import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train.torch
import torch
from ray import train
from ray.train.torch import TorchConfig, TorchTrainer

from stforecast.backends.ray.capacity import Allocation
from stforecast.backends.ray.private_api import import_torch_backend
from stforecast.backends.ray.retries import RetryBudget
from stforecast.backends.ray.worker import create_crash_error, execute_on_worker
from stforecast.errors import UserError
from stforecast.runs.executor import RunOutcome, StopRun
from stforecast.runs.run import Run
from stforecast.runtime.process import Runtime
from stforecast.training.checkpoint import EpochRecord

_TorchBackend: Any = import_torch_backend()


def train_distributed(
    run: Run, allocation: Allocation, is_private: bool, stop_epoch: int | None = None
) -> RunOutcome:
    """Execute `run` on `allocation.workers` workers, with retries.

    Args:
        run: Its snapshot must be stored already.
        allocation: The resources of each worker.
        is_private: Whether Ray is private, so that all workers are on this machine.
        stop_epoch: The epoch after which to stop the run, if any.

    Returns:
        The outcome. After the last retry, its error is a worker's UserError or RunCrashedError.
    """

    def stop_if_due(epoch: EpochRecord) -> None:
        if epoch.epoch == stop_epoch:
            raise StopRun

    def execute_rank() -> Any:
        context = train.get_context()
        device = ray.train.torch.get_device()
        runtime = Runtime(device, context.get_world_rank(), context.get_world_size())
        return execute_on_worker(run, runtime, allocation, stop_if_due)

    retries, failure_count = RetryBudget(), 0
    while True:
        try:
            return RunOutcome(run, _fit_once(execute_rank, run.id, allocation, is_private))
        except train.TrainingFailedError as error:
            failure_count += 1
            if not retries.allows_retry(failure_count):
                causes = getattr(error, "worker_failures", {}).values()
                user_error = next((c for c in causes if isinstance(c, UserError)), None)
                return RunOutcome(run, user_error or create_crash_error(str(error)))


def _fit_once(
    function: Callable[[], Any], name: str, allocation: Allocation, is_private: bool
) -> Any:
    """Return rank 0's result of `function`, or raise `TrainingFailedError` if any worker fails."""
    backend = "nccl" if allocation.use_gpu else "gloo"
    # After a node's loss it continues with fewer workers, which compute the same gradients.
    num_workers: Any = allocation.workers if is_private else (1, allocation.workers)
    # The run keeps its own checkpoints on the output store, so Ray's files are temporary.
    with tempfile.TemporaryDirectory(prefix="stforecast-") as directory:
        torch_config = (
            _FileRendezvous(backend, directory=directory) if is_private else TorchConfig(backend)
        )
        trainer: Any = TorchTrainer(
            function,
            torch_config=torch_config,
            scaling_config=train.ScalingConfig(
                num_workers=num_workers,
                use_gpu=allocation.use_gpu,
                resources_per_worker=allocation.bundle,
            ),
            run_config=train.RunConfig(name=name, storage_path=directory),
        )
        return trainer.fit().return_value


@dataclass
class _FileRendezvous(TorchConfig):
    """A rendezvous through a file, because torch's TCP store listens on every interface."""

    directory: str = ""

    @property
    def backend_cls(self) -> type:
        return _FileBackend


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        url, size = Path(backend_config.directory, uuid.uuid4().hex).as_uri(), len(worker_group)

        def join_group(rank: int, backend: str = backend_config.backend) -> None:
            torch.distributed.init_process_group(backend, url, world_size=size, rank=rank)

        ray.get([worker_group.execute_single_async(r, join_group, r) for r in range(size)])
