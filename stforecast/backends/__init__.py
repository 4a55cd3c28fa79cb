"""Executors, in this process and on Ray. Ray is imported only when it is needed."""

import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from stforecast.backends.in_process import open_in_process_executor
from stforecast.config import Config
from stforecast.errors import UserError
from stforecast.models.plugins.loading import get_plugin_references
from stforecast.runs.executor import SearchExecutor
from stforecast.runs.run import Run


def get_cluster_address() -> str | None:
    """Return the address of this job's cluster, which `ray job submit` sets."""
    address = os.getenv("RAY_ADDRESS")
    return None if address == "local" else address


def select_executor(runs: Sequence[Run]) -> AbstractContextManager[SearchExecutor]:
    """Select this process for one run, or for runs that can share its GPU. Else select Ray."""
    return _select_backend(runs, len(runs), needs_scheduler=len(runs) > 1)


def select_search_executor(base_run: Run) -> AbstractContextManager[SearchExecutor]:
    """Select this process if the trials of `study.search` can share its GPU. Else select Ray."""
    return _select_backend([base_run], base_run.config.study.trials, needs_scheduler=True)


def _select_backend(
    runs: Sequence[Run], run_count: int, needs_scheduler: bool
) -> AbstractContextManager[SearchExecutor]:
    config = runs[0].config
    is_local = config.resources.workers == 1 and not get_cluster_address()
    if is_local and (not needs_scheduler or _can_share_local_gpu(config)):
        return open_in_process_executor(runs)
    from stforecast.backends.ray.executor import open_ray_executor

    plugins = get_plugin_references(run.config.model for run in runs)
    return open_ray_executor(config, run_count, plugins)


def _can_share_local_gpu(config: Config) -> bool:
    return (
        config.resources.device != "cpu"
        and not ((ray := sys.modules.get("ray")) and ray.is_initialized())
        and torch.cuda.is_available()  # last, because it initialises the driver
        and torch.cuda.device_count() == 1
    )


def validate_output_location(output: str) -> None:
    """Raise UserError if `output` is inside the directory that `--working-dir` uploads."""
    is_path = "://" not in output
    if is_path and "/runtime_resources/working_dir_files/" in str(Path(output).resolve()):
        raise UserError(
            f"output: {output} is in Ray's upload cache, which is deleted after the job. "
            "Pass output=s3://bucket/prefix, or the absolute path of a shared directory."
        )
