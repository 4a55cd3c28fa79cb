"""The API functions that read data and train on it."""

import logging
from contextlib import ExitStack
from typing import Any

import yaml

from stforecast import backends
from stforecast.backends.parsing import parse_on_cluster
from stforecast.config import Config, ConfigSource, load_config
from stforecast.errors import StorageError, UserError
from stforecast.faults.episodes import build_alerts
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.pointer import VersionedPointer, read_last_trained, record_last_trained
from stforecast.ingest import IngestedData, read_data
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.summary import summarise_panel
from stforecast.reports.scores import (
    get_best_config_key,
    read_best_config,
    read_run_scores,
    read_study_scores,
)
from stforecast.retraining.screening import detect_input_faults, record_alerts
from stforecast.runs.dispatch import dispatch_runs
from stforecast.runs.executor import ExecutorFactory
from stforecast.runs.run import PreparedData
from stforecast.storage import Store, open_store
from stforecast.storage.alerts import list_open_alerts, select_open_alerts, serialise_alerts
from stforecast.studies.planning import plan_variants
from stforecast.studies.study import Study
from stforecast.studies.variants import expand_variants
from stforecast.tracking import track_runs

logger = logging.getLogger(__name__)

MAX_REPLACEMENT_ERROR_RATIO = 3  # to any baseline's validation error, to replace a current model
MAX_BASELINE_ERROR_RATIO = 1.5  # of a current model's validation error to last_value's


@parse_on_cluster()
def ingest(config: ConfigSource = None, *overrides: str) -> dict[str, Any]:
    """Store the data as a snapshot, and check its quality.

    Args:
        config: A YAML path or URL, a dict, or None for `$STFORECAST_CONFIG`.
        *overrides: Settings as `key=value`.

    Returns:
        The snapshot's id and a summary, as `stforecast ingest --json` prints them.

    Raises:
        UserError: The config or an input file is invalid.
    """
    settings = load_config(config, overrides)
    store = open_writable_store(settings)
    dataset = PreparedData(settings, data := read_data(settings.data, store))
    quality = dataset.write(store)
    summary = {"snapshot": dataset.snapshot_id, **summarise_panel(dataset.panel, quality)}
    summary["interpretation"] = data.provenance.interpretation
    if not settings.faults.enabled:
        return summary | {"withheld": {}, "alerts": []}
    faults = detect_input_faults(settings, dataset.panel)
    if VersionedPointer.read(store, settings.name).pointer:  # then the nights maintain the table
        alerts = serialise_alerts(select_open_alerts(build_alerts(faults)))
    else:
        record_alerts(store, settings.name, faults, None)
        alerts = list_open_alerts(store, settings.name)
    return summary | {"withheld": faults.count_withheld(), "alerts": alerts}


@parse_on_cluster()
def train(config: ConfigSource = None, *overrides: str) -> dict[str, Any]:
    """Train, resume or reuse one run, and score it beside the naive baselines.

    Args:
        config: A YAML path or URL, a dict, or None for `$STFORECAST_CONFIG`.
        *overrides: Settings as `key=value`.

    Returns:
        The run's id and metrics, as `stforecast train --json` prints them. `current` is false if
        the run diverged or is far worse than a baseline, or if another run is published.

    Raises:
        UserError: The config or the data is invalid, or training diverged.
    """
    settings = load_config(config, overrides)
    store = open_writable_store(settings)
    dataset = PreparedData(settings, read_data(settings.data, store))
    run = dataset.create_run(settings, settings.name)
    if failures := dispatch_runs([run], dataset, store, backends.select_executor):
        raise failures[run.id]
    scores = read_run_scores(store, run.id)
    if problem := _describe_unusable_run(store, scores, settings):
        logger.warning(
            f"Run {run.id} does not become the current model: {problem}. Check "
            "training.learning_rate and training.epochs, or select it with --run"
        )
        return scores | {"output": store.root, "current": False}
    record_last_trained(store, settings.name, run.id, settings.horizon)
    published, _ = VersionedPointer.read(store, settings.name)
    return scores | {"output": store.root, "current": not published or published.run_id == run.id}


def _describe_unusable_run(store: Store, scores: dict[str, Any], config: Config) -> str | None:
    """Return why the run with these `scores` must not become the current model, or None."""
    if scores["status"] == "diverged":
        return "its training diverged"
    metric, baselines = config.training.metric, scores["baselines"]
    error = scores["validation"][metric]
    ratios = {"last_value": MAX_BASELINE_ERROR_RATIO}  # a weak model is better than none
    if _read_current_run_id(store, config) not in (None, scores["run"]):
        ratios = dict.fromkeys(baselines, MAX_REPLACEMENT_ERROR_RATIO) | ratios
    for kind, ratio in ratios.items():
        baseline_error = baselines.get(kind, {}).get("validation", {}).get(metric, error)
        is_poor = error > ratio * baseline_error
        if is_poor and Bundle.read(store, scores["run"]).primary.model.is_trainable:
            return (
                f"its validation {metric.upper()} is {error:.5g}, over {ratio} times that of "
                f"{kind} ({baseline_error:.5g})"
            )
    return None


def _read_current_run_id(store: Store, config: Config) -> str | None:
    """Return the last trained run's id, or None if its pointer is missing or unreadable."""
    try:
        return read_last_trained(store, config.name, config.horizon)
    except StorageError:
        raise
    except UserError:
        return None


def study(config: ConfigSource = None, *overrides: str, dry_run: bool = False) -> dict[str, Any]:
    """Run the search, if there is one, and then every variant with every seed.

    Args:
        config: A YAML path or URL, a dict, or None for `$STFORECAST_CONFIG`.
        *overrides: Settings as `key=value`.
        dry_run: Return the planned runs, and write nothing.

    Returns:
        Each variant's metrics and the failed runs, as `stforecast study --json` prints them.
        `groups` lists the variants by their test targets. `best`, `target` and `baselines` are
        those of the base's group.

    Raises:
        UserError: The config or the data is invalid. A failed run raises nothing.
    """
    return run_study(load_config(config, overrides), dry_run)


@parse_on_cluster()
def run_study(settings: Config, dry_run: bool) -> dict[str, Any]:
    """Implement `study` for a validated config."""
    variants = expand_variants(settings)
    store = open_store(settings.output) if dry_run else open_writable_store(settings)

    def read_inputs(data: DataSettings) -> IngestedData:
        return read_data(data, None if dry_run and not data.snapshot else store)

    planned_variants = plan_variants(settings, variants, read_inputs)
    plan = Study(settings, planned_variants, store)
    if dry_run:
        return plan.describe_plan()
    logger.info(f"Study {plan.id}: {len(variants)} variant(s) x {settings.study.seeds} seed(s)")
    with ExitStack() as stack:
        open_executor: ExecutorFactory = backends.select_executor
        if search := plan.search:
            search.load_state()
            with track_runs(settings.tracking, store, settings.name, search.get_trial_names):
                if any(search.iter_pending_trials()):
                    executor = stack.enter_context(backends.select_search_executor(search.base_run))
                    plan.record_start()
                    planned_variants[0].dataset.write(store)
                    executor.execute_search(search)
                    open_executor = executor.reuse_connection
        plan.execute_variants(open_executor)
    scores = read_study_scores(store, plan.key)
    if plan.search and scores["best"]:
        best = plan.get_variant_config(scores["best"]).dump_for_training()
        store.write(get_best_config_key(plan.key), yaml.safe_dump(best, sort_keys=False).encode())
        scores |= read_best_config(store, plan.key)
    return scores | {"output": store.root}


def open_writable_store(config: Config) -> Store:
    """Open `config.output`, or raise UserError if results cannot be kept there."""
    backends.validate_output_location(config.output)
    store = open_store(config.output)
    with store.create_probe_file():
        return store
