"""A search on Ray Tune: its driver samples the trials, and ASHA stops the worst ones early."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from ray import cloudpickle, tune
from ray.tune.schedulers import ASHAScheduler

from stforecast.backends.ray.capacity import Allocation
from stforecast.backends.ray.trials import (
    RUNG_METRIC,
    OutcomeReporter,
    create_rung_result,
    run_tuner,
)
from stforecast.errors import UserError
from stforecast.runs.executor import SearchDriver
from stforecast.runs.run import Run


def run_search(search: SearchDriver, allocation: Allocation, is_private: bool) -> list[Run]:
    """Execute the remaining trials, and return the runs that need a dedicated GPU."""
    reporter = OutcomeReporter({}, search.count_remaining_trials(), search.record_outcome)
    return run_tuner(
        partial(_derive_run, search.base_run),
        reporter,
        allocation,
        is_private,
        search_alg=_DriverSearcher(search, reporter),
        scheduler=_create_scheduler(search),
        num_samples=-1,
    )


def _derive_run(base_run: Run, trial_config: dict[str, Any]) -> Run:
    """Unpickle the driver's settings. Parsing them here would accept an edited plug-in."""
    model, training = cloudpickle.loads(trial_config["settings"])
    config = base_run.config.model_copy(update={"model": model, "training": training})
    return replace(base_run, config=config, label=trial_config["label"])


def _create_scheduler(search: SearchDriver) -> ASHAScheduler:
    """Replay earlier jobs' trials into ASHA, so that new ones are compared with those too."""
    scheduler: Any = ASHAScheduler(
        time_attr="epoch",
        metric=RUNG_METRIC,
        mode="min",
        grace_period=search.first_rung,
        reduction_factor=search.reduction_factor,
        max_t=search.first_rung * 2**30,  # a run ends by its own settings
    )
    for run_id, errors in search.get_rung_errors().items():
        trial = SimpleNamespace(trial_id=run_id)
        scheduler.on_trial_add(None, trial)
        for rung, error in errors.items():
            scheduler.on_trial_result(None, trial, create_rung_result(rung, error))
    return scheduler


class _DriverSearcher(tune.search.Searcher):
    """Replaces OptunaSearch, which would start a trial for a repeated, invalid or finished run."""

    def __init__(self, search: SearchDriver, reporter: OutcomeReporter) -> None:
        super().__init__(RUNG_METRIC, "min")
        self._reporter, self._trial_configs = reporter, self._iter_trial_configs(search)

    def __getstate__(self) -> None:
        """Pickle nothing: `Tuner.restore` is not used, because the driver stores the trials."""

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "") -> None:
        """Save nothing, for the same reason."""

    def suggest(self, trial_id: str) -> Any:
        return next(self._trial_configs, self.FINISHED)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: the reporter passes the outcome to the driver."""

    def _iter_trial_configs(self, search: SearchDriver) -> Iterator[dict[str, Any]]:
        try:
            for request in search.iter_trial_requests():
                run = request.run
                self._reporter.runs[run.id] = replace(run, label=request.name)
                yield {
                    "run_id": run.id,
                    "label": run.label,
                    "settings": cloudpickle.dumps((run.config.model, run.config.training)),
                    "rungs": request.rungs,
                }
        except UserError as error:
            self._reporter.driver_error = error
