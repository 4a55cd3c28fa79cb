"""The `study` section: the variants, sweeps and searches that a study compares."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PositiveInt,
    Tag,
    model_validator,
)
from pydantic_core import to_jsonable_python

from stforecast.models.registry import format_kind
from stforecast.settings import Settings, flatten_keys
from stforecast.storage.tables import BASE_VARIANT

MODEL_PREFIXES = ("model.", "training.")  # of the keys that never change the targets
DATA_PREFIXES = ("data.", "split.", "faults.")


def _validate_keys(changes: dict[str, Any]) -> dict[str, Any]:
    for key in changes:
        if key == "training.seed":
            raise ValueError(f"{key} cannot vary: all variants share their seeds; set study.seeds")
        if key != "horizon" and not key.startswith(MODEL_PREFIXES + DATA_PREFIXES):
            raise ValueError(
                f"{key} cannot vary; name horizon, or keys under model, training, data, split or "
                "faults"
            )
    return changes


def _validate_search_keys(space: dict[str, Any]) -> dict[str, Any]:
    for key in _validate_keys(space):
        if not key.startswith(MODEL_PREFIXES):
            raise ValueError(
                f"{key} cannot be searched: a search ranks its trials, so they must share their "
                "data and targets. Vary it in study.sweep or study.variants"
            )
    return space


def _format_class(value: object) -> str:
    """Convert a value that JSON lacks. Only a model's class has a JSON form, `module:Class`."""
    if not isinstance(value, type):
        raise ValueError(
            f"a study stores its values as JSON, so give a path or a literal, not this "
            f"{type(value).__name__}"
        )
    return format_kind(value)


def _convert_to_json(value: Any) -> Any:
    return to_jsonable_python(value, fallback=_format_class)


def _validate_json(value: Any) -> Any:
    """Keep dates and durations as they are, since their JSON form may not be a valid setting."""
    converted = _convert_to_json(value)
    return converted if isinstance(value, type) else value


def _flatten_changes(changes: object) -> object:
    return flatten_keys(changes) if isinstance(changes, Mapping) else changes or {}


def map_varied_values(
    study: Mapping[str, Any], convert_value: Callable[[str, Any], Any]
) -> dict[str, Any]:
    """Apply `convert_value(dotted_key, value)` to the values of variants and of the sweep.

    Args:
        study: The section before validation. Its malformed parts are returned unchanged.
        convert_value: Called for each of a swept key's values separately.
    """

    def convert_changes(changes: object, convert: Callable[[str, Any], Any]) -> object:
        if not isinstance(changes, Mapping):
            return changes
        return {key: convert(key, value) for key, value in flatten_keys(changes).items()}

    def convert_choices(key: str, values: object) -> object:
        if not isinstance(values, list | tuple):
            return values
        return [convert_value(key, value) for value in values]

    converted = dict(study)
    if "sweep" in study:
        converted["sweep"] = convert_changes(study["sweep"], convert_choices)
    if isinstance(variants := study.get("variants"), Mapping):
        converted["variants"] = {
            name: convert_changes(changes, convert_value) for name, changes in variants.items()
        }
    return converted


class Range(Settings):
    """An interval that includes both bounds. An integer setting is sampled as integers."""

    low: int | float
    high: int | float
    log: bool = False
    step: PositiveInt | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 on a log scale")
        if self.step and (self.log or self.low % 1 or (self.high - self.low) % self.step):
            raise ValueError("step needs an integer low, must divide high - low, and excludes log")
        return self


def _flatten_space(space: object) -> object:
    """Flatten a search space to dotted keys, but keep each Range's fields nested."""
    if not isinstance(space, Mapping):
        return space
    flat: dict[str, Any] = {}
    for key, value in flatten_keys(space).items():
        setting, _, part = key.rpartition(".")
        if part in Range.model_fields:
            flat.setdefault(setting, {})[part] = value
        else:
            flat[key] = value
    return flat


Choices = Annotated[list[Any], BeforeValidator(_convert_to_json), Field(min_length=1)]
Changes = Annotated[
    dict[str, Annotated[Any, AfterValidator(_validate_json)]],
    BeforeValidator(_flatten_changes),
    AfterValidator(_validate_keys),
]
Sweep = Annotated[
    dict[str, Choices], BeforeValidator(_flatten_changes), AfterValidator(_validate_keys)
]
Dimension = Annotated[
    Annotated[Range, Tag("range")] | Annotated[Choices, Tag("list")],
    Discriminator(lambda values: "range" if isinstance(values, Mapping | Range) else "list"),
]
Space = Annotated[
    dict[str, Dimension], BeforeValidator(_flatten_space), AfterValidator(_validate_search_keys)
]


class StudySettings(Settings):
    seeds: PositiveInt = Field(3, le=1000)  # counted up from training.seed
    base_name: str = Field(BASE_VARIANT, min_length=1)  # of the variant that changes no setting
    variants: dict[str, Changes] = Field(default_factory=dict)  # by name
    sweep: Sweep = Field(default_factory=dict)  # one setting at a time
    search: Space = Field(default_factory=dict)  # all settings at once, sampled by Optuna
    trials: PositiveInt = Field(20, le=1000)  # of the search
    min_epochs: PositiveInt | None = None  # before a trial may be stopped; default: a fifth
    metric: Literal["mae", "rmse"] = "mae"  # ranks trials and variants on validation data

    @model_validator(mode="after")
    def _validate_base_variant(self) -> Self:
        if self.variants.get(self.base_name):
            raise ValueError(
                f"{self.base_name!r} names the unchanged config; give that variant another name"
            )
        return self

    @property
    def is_empty(self) -> bool:
        return not (self.variants or self.sweep or self.search)
