"""The Ray executor: it allocates resources, validates the nodes, and executes runs and searches."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from stforecast.backends.ray.capacity import (
    Allocation,
    compute_allocation,
    get_free_capacity,
    get_max_capacity,
    get_running_capacity,
)
from stforecast.backends.ray.connection import connect_to_ray
from stforecast.backends.ray.preflight import validate_nodes, wait_for_resources
from stforecast.backends.ray.search import run_search
from stforecast.backends.ray.trials import run_trials
from stforecast.config import Config
from stforecast.models.plugins.loading import PluginReference, get_plugin_references
from stforecast.runs.executor import OutcomeCallback, SearchDriver
from stforecast.runs.run import Run
from stforecast.storage import open_store

logger = logging.getLogger(__name__)


@contextmanager
def open_ray_executor(
    config: Config, run_count: int, plugins: Collection[PluginReference] = ()
) -> Iterator["RayExecutor"]:
    """Connect to Ray, and yield an executor with resources for `run_count` runs of `config`."""
    with connect_to_ray() as is_private:
        yield RayExecutor(config, run_count, is_private, plugins)


class RayExecutor:
    """Executes runs and searches on the connected Ray.

    A run that crashes on a shared GPU resumes at the end, on a dedicated GPU.

    Args:
        config: Supplies `resources` and `output`.
        run_count: The number of runs among which resources are divided.
        is_private: Whether this job started Ray for itself.
        plugins: Those of the runs. Every node must have the same source.

    Raises:
        UserError: The resources are not available, or a node fails validation.
    """

    def __init__(
        self, config: Config, run_count: int, is_private: bool, plugins: Collection[PluginReference]
    ) -> None:
        self._config, self._is_private, self._plugins = config, is_private, plugins
        self._allocation = self._allocate_resources(run_count)

    def execute_runs(self, runs: Sequence[Run], on_outcome: OutcomeCallback) -> None:
        self._log_allocation(f"{len(runs)} run(s)")
        if len(runs) == 1 and self._allocation.workers > 1:
            from stforecast.backends.ray.ddp import train_distributed

            on_outcome(train_distributed(runs[0], self._allocation, self._is_private))
        elif requeued := run_trials(runs, self._allocation, self._is_private, on_outcome):
            self._allocate_dedicated_gpus(len(requeued)).execute_runs(requeued, on_outcome)

    def execute_search(self, search: SearchDriver) -> None:
        self._log_allocation(f"Up to {search.count_remaining_trials()} trial(s)")
        if requeued := run_search(search, self._allocation, self._is_private):
            self._allocate_dedicated_gpus(len(requeued)).execute_search(search)

    def reuse_connection(self, runs: Sequence[Run]) -> AbstractContextManager["RayExecutor"]:
        plugins = get_plugin_references(run.config.model for run in runs)
        return nullcontext(RayExecutor(runs[0].config, len(runs), self._is_private, plugins))

    def _allocate_resources(self, run_count: int) -> Allocation:
        resources = self._config.resources
        capacity = get_running_capacity() if self._is_private else get_max_capacity()
        allocation = compute_allocation(resources, run_count, capacity, get_free_capacity())
        if not self._is_private:
            wait_for_resources(allocation, resources.wait)
            validate_nodes(open_store(self._config.output), allocation, self._plugins)
        return allocation

    def _allocate_dedicated_gpus(self, run_count: int) -> "RayExecutor":
        resources = self._config.resources.model_copy(update={"runs_per_gpu": 1})
        config = self._config.model_copy(update={"resources": resources})
        return RayExecutor(config, run_count, self._is_private, self._plugins)

    def _log_allocation(self, subject: str) -> None:
        allocation = self._allocation
        fraction = f"1/{allocation.runs_per_gpu} of " * (allocation.runs_per_gpu > 1)
        logger.info(
            f"{subject} on {'a private local Ray' if self._is_private else 'the cluster'}, "
            f"{allocation.concurrency} at a time, each on {allocation.workers} worker(s) with "
            f"{allocation.cpus} CPU(s){f' and {fraction}a GPU' if allocation.use_gpu else ''}"
        )
