"""A benchmark as a study: one variant for each model, under a data set's protocol."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from stforecast.config import Config
from stforecast.datasets import get_dataset
from stforecast.errors import ConfigError, UserError
from stforecast.models.registry import get_model_settings
from stforecast.settings import apply_overrides, flatten_keys
from stforecast.studies.space import Changes

# The settings with which a model reads only its latest `history` steps, and no stored averages.
RECENT_STEPS_ONLY: dict[str, Changes] = {
    "mixer": {"model.days": 0, "model.weeks": 0, "model.averages": False}
}


def plan_benchmark(
    tree: Mapping[str, Any], kinds: Sequence[str], changes: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the overrides that make the config `tree` a study of `kinds`, by dotted key.

    The first kind is the study's base. A `model` section in `tree` applies to its own kind only.

    Args:
        tree: The nested settings of the config.
        kinds: Distinct model kinds, which also name the variants.
        changes: `model.KEY` applies to every model that has KEY. `KIND.model.KEY` and
            `KIND.training.KEY` apply to one model, with priority.

    Raises:
        UserError: A kind or a change is invalid, or `tree` defines a study of its own.
    """
    config = Config.parse(tree)
    if not config.study.is_empty:
        raise UserError(
            "study: a benchmark has one variant for each of --models. Remove study.variants, "
            "study.sweep and study.search, or use `stforecast study`."
        )
    history = get_dataset(config.data.dataset).history if config.data.dataset else None
    shared = {key: value for key, value in changes.items() if key.startswith("model.")}
    variants, configs, errors, used_keys = {}, {}, [], set[str]()
    for kind in kinds:
        keys = _list_model_keys(kind)
        used_keys |= keys
        variant: Changes = {"model.kind": kind}
        if history and "model.history" in keys:
            variant |= {"model.history": history, **RECENT_STEPS_ONLY.get(kind, {})}
        if config.model.kind == kind:
            variant |= flatten_keys(config.model.model_dump(exclude_unset=True), "model.")
        variant |= {key: value for key, value in shared.items() if key in keys}
        variants[kind] = variant | _select_own_changes(kind, changes)
        try:
            configs[kind] = config.with_changes(variants[kind])
        except ConfigError as error:
            errors += [f"model {kind}: {message}" for message in error.messages]
    errors += [f"{key}: none of the models has this setting" for key in shared.keys() - used_keys]
    if errors:
        raise ConfigError(errors)

    base_changes = variants.pop(kinds[0])
    base_training = {k: v for k, v in base_changes.items() if k.startswith("training.")}
    for kind, variant in variants.items():  # which would otherwise inherit `base_training`
        training = flatten_keys(configs[kind].training.model_dump(), "training.")
        variant |= {key: training[key] for key in base_training}
    return base_training | {
        "model": apply_overrides({}, base_changes)["model"],
        "study.base_name": kinds[0],
        "study.variants": variants,
    }


def is_model_change(key: str, kinds: Sequence[str]) -> bool:
    """Return whether the override `key` belongs in the `changes` of `plan_benchmark`.

    Raises:
        UserError: `key` is a setting of a model that is not among `kinds`.
    """
    section = key.partition(".")[0]
    if section == "model" or any(f"{key}.".startswith(f"{kind}.") for kind in kinds):
        return True
    match = re.match(r"(.+?)\.(model|training)\b", key)
    if match and section not in Config.model_fields:
        raise UserError(f"{key}: {match[1]} is not among --models, which are {', '.join(kinds)}.")
    return False


def _list_model_keys(kind: str) -> set[str]:
    try:
        return {f"model.{name}" for name in get_model_settings(kind).model_fields}
    except UserError as error:
        raise UserError(f"--models: {error}") from error


def _select_own_changes(kind: str, changes: Mapping[str, Any]) -> Changes:
    own_changes = {}
    for key, value in changes.items():
        setting = key.removeprefix(f"{kind}.")
        if setting in ("model.kind", "training.seed"):
            raise UserError(
                f"{key}: choose the models with --models, and the seeds of all of them with "
                "study.seeds and training.seed."
            )
        if setting != key or key == kind:
            if not setting.startswith(("model.", "training.")):
                raise UserError(
                    f"{key}: all models share the data and the protocol. Write "
                    f"{kind}.model.KEY or {kind}.training.KEY."
                )
            own_changes[setting] = value
    return own_changes
