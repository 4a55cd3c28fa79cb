"""Passes unfinished runs to an executor, and records their failures."""

import logging
from collections.abc import Mapping, Sequence

from stforecast.runs.executor import ExecutorFactory, RunOutcome
from stforecast.runs.record import is_finished, record_failure
from stforecast.runs.run import PreparedData, Run
from stforecast.settings import compute_hash
from stforecast.storage import Store
from stforecast.storage.array_cache import ArrayCache
from stforecast.tracking import track_runs

logger = logging.getLogger(__name__)


def dispatch_runs(
    runs: Sequence[Run], dataset: PreparedData, store: Store, open_executor: ExecutorFactory
) -> dict[str, Exception]:
    """Call `dispatch_runs_by_dataset` for `runs` that were all created on `dataset`."""
    return dispatch_runs_by_dataset({dataset: runs}, store, open_executor)


def dispatch_runs_by_dataset(
    runs_by_dataset: Mapping[PreparedData, Sequence[Run]],
    store: Store,
    open_executor: ExecutorFactory,
) -> dict[str, Exception]:
    """Execute the unfinished runs, all on one executor.

    Args:
        runs_by_dataset: The data is stored once resources are allocated, if it has an unfinished
            run. Runs with equal ids are executed once.
        store: Their output.
        open_executor: Called only if a run is unfinished. It receives the finished runs too, so
            that a resumed run gets the same thread count as before.

    Returns:
        The error of each run that did not finish, by run id.

    Raises:
        UserError: The resources or the output are not available.
    """
    distinct = list({run.id: run for runs in runs_by_dataset.values() for run in runs}.values())
    pending = {run.id: run for run in distinct if not is_finished(store, run)}
    if len(pending) < len(distinct):
        logger.info(f"Reusing {len(distinct) - len(pending)} finished run(s) of {len(distinct)}")
    failures: dict[str, Exception] = {}

    def record_outcome(outcome: RunOutcome) -> None:
        if outcome.error:
            failures[outcome.run.id] = outcome.error
            record_failure(store, outcome.run, outcome.error)

    config, labels = distinct[0].config, {run.id: run.label for run in distinct}
    with track_runs(config.tracking, store, config.name, labels.copy):
        if pending:
            with open_executor(distinct) as executor:
                for dataset, runs in runs_by_dataset.items():
                    _store_inputs(dataset, [run for run in runs if run.id in pending], store)
                executor.execute_runs(list(pending.values()), record_outcome)
    return failures


def _store_inputs(dataset: PreparedData, runs: list[Run], store: Store) -> None:
    """Store the snapshot and the cached arrays that `runs` read."""
    if runs:
        dataset.write(store)
    for model in {compute_hash(run.config.model): run.config.model for run in runs}.values():
        model.warm_cache(dataset.panel, ArrayCache(store))
