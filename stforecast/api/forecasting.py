"""The API functions that use a stored model."""

import logging
import os
from collections import Counter
from collections.abc import Iterable
from itertools import compress
from typing import Any

import pyarrow.compute as pc

from stforecast.api.export_path import validate_export_file
from stforecast.config import Config, ConfigSource, load_config
from stforecast.data.groups import drop_group_members
from stforecast.data.snapshot import compute_snapshot_id
from stforecast.errors import UserError
from stforecast.evaluation.levels import DEFAULT_LEVEL, format_quantile_column, validate_quantiles
from stforecast.forecasting.alignment import apply_bundle_defaults
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.evaluate import evaluate_bundle
from stforecast.forecasting.export import (
    STORED_QUANTILES,
    build_forecast_partition,
    export_forecast,
)
from stforecast.forecasting.forecast import select_horizon
from stforecast.forecasting.groups import GROUP_SOURCES
from stforecast.forecasting.model import Model, Origin
from stforecast.forecasting.recalibration import read_served_bundle
from stforecast.ingest import read_data
from stforecast.ingest.groups import read_groups
from stforecast.ingest.names import format_names, match_ids
from stforecast.models.registry import format_kind, import_model_settings
from stforecast.reports.scores import group_scores_by_model
from stforecast.runtime.process import Runtime
from stforecast.runtime.threads import limit_threads
from stforecast.storage import Store, open_store
from stforecast.storage.tables import write_rows, write_table

logger = logging.getLogger(__name__)

# A bundle has its own graph, so these files need not exist.
WITHOUT_GRAPH = ("data.graph=null", "data.locations=null")


def load(
    output: str | os.PathLike[str],
    run: str | None = None,
    *,
    name: str | None = None,
    plugin: str | type | None = None,
) -> Model:
    """Load a stored model. A published one has the calibration of its latest night.

    Args:
        output: The directory or s3:// URL that the run wrote to.
        run: Its id. By default, the current model of `name`.
        name: A config's `name`. By default, that of `run`.
        plugin: The `module:Class` that trained it, or that class. A stored model cannot cause an
            import, so this is required unless the module is imported already.

    Raises:
        UserError: There is no such model, it needs a newer release, or its plug-in is unavailable.
    """
    if run is None and name is None:
        raise UserError("load: pass `run`, a run id, or `name`, for the current model of a config.")
    if plugin:
        import_model_settings(format_kind(plugin))
    return Model(read_served_bundle(open_store(os.fspath(output)), name, run))


def forecast(
    config: ConfigSource = None,
    *overrides: str,
    run: str | None = None,
    origin: Origin = None,
    level: int = DEFAULT_LEVEL,
    to: str | os.PathLike[str] | None = None,
    quantiles: Iterable[float] = (),
) -> dict[str, Any]:
    """Forecast from the config's latest readings, and write to the `forecasts` table.

    An explicit `horizon` below the model's selects the first steps for `to` and the summary.

    Args:
        config: A YAML path or URL, a dict, or None for `$STFORECAST_CONFIG`.
        *overrides: Settings as `key=value`.
        run: A run id. By default, the current model of the config's `name`.
        origin: Forecast from this time instead, ignoring later readings.
        level: The interval's coverage in percent: 50, 80, 90, 95 or 99.
        to: A .csv or .parquet file to write as well.
        quantiles: Levels from 0.005 to 0.995. Each adds a column to `to`, such as `q10` for 0.1.

    Returns:
        A summary, as `stforecast forecast --json` prints it.

    Raises:
        UserError: There is no model, `horizon` exceeds the model's, or the readings are invalid or
            do not match it.
    """
    settings = load_config(config, [*overrides, *WITHOUT_GRAPH])
    if file := to and os.fspath(to):
        validate_export_file(file, settings.data)
    store = open_store(settings.output)
    model = Model(_read_bundle(settings, store, run), settings.faults)
    quantiles = validate_quantiles(quantiles)
    with limit_threads(settings.resources.cpus):
        table = model.forecast_files(
            settings.data, store, origin, level, quantiles + STORED_QUANTILES
        )
    _warn_of_changed_groups(settings, model.bundle, table["location"].unique().to_pylist())
    write_table(
        store, "forecasts", *build_forecast_partition(table, model.bundle, settings.name, level)
    )
    # After the write, which must not shorten stored rows.
    table = select_horizon(table, settings.horizon, settings.has_explicit_horizon)
    if file:
        unrequested = set(STORED_QUANTILES).difference(quantiles)
        export_forecast(table.drop_columns([*map(format_quantile_column, unrequested)]), file)
    is_group = pc.field("source").isin(GROUP_SOURCES)
    sources = table.group_by(["source", "location"], use_threads=False).aggregate([])
    return {
        "run": model.run,
        "name": settings.name,
        "target": table["channel"].unique().to_pylist(),
        "origin": table["origin"][0].as_py().isoformat(),
        "start": table["time"][0].as_py().isoformat(),
        "end": table["time"][-1].as_py().isoformat(),
        "locations": len(table.filter(~is_group)["location"].unique()),
        "groups": len(table.filter(is_group)["location"].unique()),
        "rows": len(table),
        "sources": dict(Counter(sources["source"].to_pylist())),
        "level": level,
        "in_sample": table["in_sample"][0].as_py(),
        "simulated": model.bundle.panel.simulated,
        "output": store.root,
        "file": file,
    }


def evaluate(
    config: ConfigSource = None, *overrides: str, run: str | None = None
) -> dict[str, Any]:
    """Score a stored model and the baselines on the data after its validation span.

    Args:
        config: A YAML path or URL, a dict, or None for `$STFORECAST_CONFIG`.
        *overrides: Settings as `key=value`.
        run: A run id. By default, the current model of the config's `name`.

    Returns:
        The metrics, as `stforecast evaluate --json` prints them.

    Raises:
        UserError: There is no model, `horizon` exceeds the model's, or no newer data matches it.
    """
    from stforecast.backends.parsing import parse_on_cluster  # `forecast` needs no backend

    settings = load_config(config, [*overrides, *WITHOUT_GRAPH], need_files=False)
    store = open_store(settings.output)
    bundle = _read_bundle(settings, store, run)
    if settings.has_explicit_horizon and settings.horizon < bundle.task.horizon:
        logger.warning(
            f"`horizon` is {settings.horizon}, but the scores cover all {bundle.task.horizon} "
            f"steps of run {bundle.run_id}. The `metrics` table has each step"
        )
    with parse_on_cluster():
        data = read_data(settings.data, store, None, apply_bundle_defaults(settings.data, bundle))
    keys = {
        "run": bundle.run_id,
        "snapshot": compute_snapshot_id(data.panel),
        "simulated": data.panel.simulated or bundle.panel.simulated,
    }
    runtime = Runtime.create_single_process(settings.resources.device)
    with limit_threads(settings.resources.cpus):
        scores = evaluate_bundle(bundle, data, runtime, settings.faults)
        rows = [keys | row | {"split": "evaluation"} for row in scores]
    write_rows(store, "metrics", f"{bundle.run_id}_{keys['snapshot']}", rows)
    is_unknown = match_ids(data.panel.locations, bundle.panel.locations) < 0
    unknown = sorted(compress(data.panel.locations, is_unknown))
    kind = bundle.settings.kind
    return keys | group_scores_by_model(rows, kind) | {"model": kind, "unscored": unknown}


def _warn_of_changed_groups(config: Config, bundle: Bundle, forecast_ids: list[str]) -> None:
    """A model forecasts the groups that it was calibrated on, whatever data.groups has now."""
    if not config.data.groups:
        return
    served = drop_group_members(bundle.latest.model.get_groups(), config.data.retired or ())
    ids = {*bundle.panel.locations, *forecast_ids} - {group.name for group in served}
    configured = read_groups(config.data, sorted(ids), allow_absent=True)
    if names := [group.name for group in configured if group not in served]:
        logger.warning(
            f"data.groups: run {bundle.run_id} is not calibrated for the new or changed groups "
            f"{format_names(names)}, so it forecasts its earlier groups. Run `stforecast train`, "
            "or wait for the next night"
        )


def _read_bundle(config: Config, store: Store, run_id: str | None) -> Bundle:
    """Load `run_id` or the current model. Raise UserError if an explicit `horizon` exceeds its."""
    is_explicit = config.has_explicit_horizon
    bundle = read_served_bundle(store, config.name, run_id, config.horizon, is_explicit)
    if is_explicit and config.horizon > bundle.task.horizon:
        raise UserError(
            f"Run {bundle.run_id} forecasts {bundle.task.horizon} steps, and `horizon` is "
            f"{config.horizon}. Reduce `horizon`, or train a model with it and pass --run."
        )
    return bundle
