"""Concurrent runs, as Ray Tune trials."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ray import tune
from ray.tune.experiment import Trial

from stforecast.backends.ray.capacity import Allocation
from stforecast.backends.ray.gpu_actors import (
    SharedGpuError,
    execute_on_shared_gpu,
    start_gpu_registry,
)
from stforecast.backends.ray.private_api import HEAD_NODE_RESOURCE, patch_trial_retries
from stforecast.backends.ray.retries import RetryBudget
from stforecast.backends.ray.worker import create_crash_error, execute_on_worker
from stforecast.backends.shared_device import log_outcome
from stforecast.console import create_progress_bar
from stforecast.errors import UserError
from stforecast.runs.executor import OutcomeCallback, RunOutcome, StopRun
from stforecast.runs.record import read_study_curve
from stforecast.runs.run import Run
from stforecast.runtime.process import Runtime
from stforecast.training.checkpoint import EpochRecord

logger = logging.getLogger(__name__)

# A trial that only coordinates DDP workers takes no CPU from them, and avoids Spot nodes.
COORDINATOR_BUNDLE = {HEAD_NODE_RESOURCE: 0.001}
RUNG_METRIC = "validation_error"

RunResolver = Callable[[dict[str, Any]], Run]  # from a trial's config


def run_trials(
    runs: Sequence[Run], allocation: Allocation, is_private: bool, on_outcome: OutcomeCallback
) -> list[Run]:
    """Execute `runs` without early stopping, and return those that need a dedicated GPU."""
    runs_by_id = {run.id: run for run in runs}
    return run_tuner(
        lambda trial_config: runs_by_id[trial_config["run_id"]],
        OutcomeReporter(runs_by_id, len(runs), on_outcome),
        allocation,
        is_private,
        param_space={"run_id": tune.grid_search(list(runs_by_id))},
    )


def run_tuner(
    resolve_run: RunResolver,
    reporter: "OutcomeReporter",
    allocation: Allocation,
    is_private: bool,
    param_space: dict[str, Any] | None = None,
    **tune_options: Any,
) -> list[Run]:
    """Execute one trial for each config from `param_space`, or from a searcher.

    Args:
        resolve_run: Called in the trial. Each config has `run_id`, and may have `rungs`.
        reporter: Receives the trials' results.
        allocation: The resources of each trial.
        is_private: Whether this job started Ray for itself.
        param_space: Passed to `Tuner`.
        **tune_options: Passed to `TuneConfig`.

    Returns:
        The runs that crashed on a shared GPU. They have no outcome yet.

    Raises:
        UserError: The driver could not sample or record a trial, or Tune stopped early.
    """
    bundle = allocation.bundle if allocation.workers == 1 else COORDINATOR_BUNDLE
    retries = _TrialRetries()
    with (
        # Runs keep their own checkpoints on the output store, so Ray's files are temporary.
        tempfile.TemporaryDirectory(prefix="stforecast-") as directory,
        patch_trial_retries(retries.allows_retry),
        start_gpu_registry(allocation) as gpu_registry,
        reporter.progress_bar,
    ):
        trainable = tune.with_parameters(
            _execute_trial,
            resolve_run=resolve_run,
            allocation=allocation,
            is_private=is_private,
            gpu_registry=gpu_registry,
        )
        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([bundle])),
            param_space=param_space,
            tune_config=tune.TuneConfig(
                max_concurrent_trials=allocation.concurrency,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
                **tune_options,
            ),
            run_config=tune.RunConfig(
                storage_path=directory,
                verbose=0,
                callbacks=[reporter, retries],
                stop=reporter,
            ),
        ).fit()
    if reporter.driver_error:
        raise reporter.driver_error
    if reporter.ended_count < len(reporter.runs):
        raise UserError("Ray Tune stopped early. Run the job again to resume it.")
    return reporter.requeued_runs


def create_rung_result(rung: int, lowest_error: float) -> dict[str, float]:
    """Return the result that the scheduler compares after the epoch `rung`."""
    return {"epoch": rung, RUNG_METRIC: lowest_error}


def _execute_trial(
    trial_config: dict[str, Any],
    resolve_run: RunResolver,
    allocation: Allocation,
    is_private: bool,
    gpu_registry: Any,
) -> dict[str, Any]:
    """Return the error as the final result: Tune would retry a raised one, and wrap its type."""
    run, rungs = resolve_run(trial_config), trial_config.get("rungs", [])

    def report_if_rung(epoch: EpochRecord) -> None:
        if epoch.epoch in rungs:
            _report_rung(run, epoch.epoch)

    if gpu_registry:
        error = _delegate_run(run, rungs, partial(execute_on_shared_gpu, run, gpu_registry))
    elif allocation.workers == 1:  # without Ray Train, which takes seconds to start
        runtime = Runtime(torch.device(allocation.device_type))
        error = execute_on_worker(run, runtime, allocation, report_if_rung)
    else:
        from stforecast.backends.ray.ddp import train_distributed

        error = _delegate_run(
            run, rungs, lambda epoch: train_distributed(run, allocation, is_private, epoch).error
        )
    # Tune prints a result whose values are all None.
    return {"exception": error, "run_id": trial_config["run_id"]}


def _delegate_run(
    run: Run, rungs: list[int], execute_until: Callable[[int | None], Exception | None]
) -> Exception | None:
    """Let other processes execute `run`, and return its error.

    They stop before each report, because a trial that the scheduler stops could not stop them.
    """
    try:
        for rung in rungs:
            if len(read_study_curve(run)) < rung:
                error = execute_until(rung)
                if not isinstance(error, StopRun):
                    return error
            _report_rung(run, rung)
        return execute_until(None)
    except UserError as user_error:
        return user_error


def _report_rung(run: Run, rung: int) -> None:
    """Report to the scheduler. The call does not return if the scheduler stops the trial."""
    tune.report(create_rung_result(rung, min(read_study_curve(run)[:rung])))


class _TrialRetries(tune.Callback):
    """Gives each trial a retry budget from the time it is queued."""

    def __init__(self) -> None:
        self._budgets: dict[str, RetryBudget] = defaultdict(RetryBudget)

    def on_step_begin(self, iteration: int, trials: list, **info: Any) -> None:
        for trial_id in {trial.trial_id for trial in trials} - self._budgets.keys():
            self._budgets[trial_id] = RetryBudget()

    def allows_retry(self, trial_id: str, failure_count: int) -> bool:
        return self._budgets[trial_id].allows_retry(failure_count)


class OutcomeReporter(tune.Callback, tune.Stopper):
    """Passes each trial's outcome to `on_outcome`, and logs it.

    Attributes:
        runs: The runs of the trials so far, by id.
        requeued_runs: Those that need a dedicated GPU.
        driver_error: An error in the driver, such as a lost output. It stops all trials.
    """

    def __init__(self, runs: dict[str, Run], total: int, on_outcome: OutcomeCallback) -> None:
        self.runs, self.ended_count, self.progress_bar = runs, 0, create_progress_bar()
        self.requeued_runs: list[Run] = []
        self.driver_error: UserError | None = None
        self._total, self._on_outcome = total, on_outcome
        self._task_id = self.progress_bar.add_task("Runs", total=total)

    def __getstate__(self) -> None:
        """Pickle nothing: `Tuner.restore` is not used, because runs keep their own checkpoints."""

    def __call__(self, trial_id: str, result: dict) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.driver_error is not None

    def on_trial_complete(self, iteration: int, trials: list, trial: Trial, **info: Any) -> None:
        result = trial.last_result  # a rung's result, if the scheduler stopped the trial
        stop = StopRun(f"stopped after epoch {result.get('epoch')}")
        self._report_outcome(trial, result.get("exception", stop))

    def on_trial_error(self, iteration: int, trials: list, trial: Trial, **info: Any) -> None:
        # The driver's own copy: `trial.get_error` reads one that is synchronised later.
        self._report_outcome(trial, create_crash_error(Path(trial.error_file).read_text()))

    def _report_outcome(self, trial: Trial, error: Exception | None) -> None:
        if self.driver_error:
            return
        run = self.runs[trial.config["run_id"]]
        self.ended_count += 1
        self.progress_bar.advance(self._task_id)
        if isinstance(error, SharedGpuError):
            self.requeued_runs.append(run)
            logger.warning(f"{run.label}: {error}")
            return
        try:
            self._on_outcome(RunOutcome(run, error))
        except UserError as driver_error:
            self.driver_error = driver_error
        log_outcome(RunOutcome(run, error), self.ended_count, self._total)
