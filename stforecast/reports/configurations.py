"""Which runs are seeds of one configuration, and which settings distinguish configurations."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from stforecast.settings import flatten_keys
from stforecast.storage.tables import Row


def add_settings(record: Row) -> Row:
    """Add two keys to a row of `runs`.

    `settings` is the config by dotted key. `hyperparameters` is a JSON string that is equal for
    runs whose model and training settings differ only in the seed.
    """
    settings = flatten_keys(json.loads(record["config"]))
    hyperparameters = json.dumps(_select_hyperparameters(settings), sort_keys=True)
    return record | {"settings": settings, "hyperparameters": hyperparameters}


def select_latest_code_runs(records: Iterable[Row]) -> list[Row]:
    """Keep one run per hyperparameters and seed, so that code versions are never pooled.

    Args:
        records: Results of `add_settings` with one `contest` value, newest first. A running or
            stopped run does not supersede a completed one.
    """
    latest_versions: dict[str, str] = {}
    selected: dict[tuple[str, int], Row] = {}
    for record in sorted(records, key=lambda record: record["status"] in ("running", "stopped")):
        version = record["code"].partition("+")[0]  # without stforecast's own source hash
        if latest_versions.setdefault(record["hyperparameters"], version) == version:
            selected.setdefault((record["hyperparameters"], record["seed"]), record)
    return list(selected.values())


def format_distinctive_settings(records: Iterable[Row]) -> dict[str, str]:
    """Return, by `hyperparameters`, the values shared by at most half of that model's entries."""
    settings_by_model: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for record in records:
        settings_by_model[record["model"]][record["hyperparameters"]] = [
            f"{key}={value}" for key, value in _select_hyperparameters(record["settings"]).items()
        ]
    differences = {}
    for entries in settings_by_model.values():
        counts = Counter(setting for settings in entries.values() for setting in settings)
        for hyperparameters, settings in entries.items():
            rare = [setting for setting in settings if counts[setting] <= len(entries) / 2]
            differences[hyperparameters] = " ".join(setting.partition(".")[2] for setting in rare)
    return differences


def _select_hyperparameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    keys = (key for key in settings if key.startswith(("model.", "training.")))
    return {key: settings[key] for key in keys if key != "training.seed"}
