"""The config's schema, composed of each package's own settings."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    PositiveInt,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from stforecast.config.backtest import BacktestSettings
from stforecast.config.nightly import NightlySettings
from stforecast.config.serve import ServeSettings
from stforecast.config.study import StudySettings
from stforecast.data.splits import SplitSettings
from stforecast.datasets import expand_dataset, is_same_dataset
from stforecast.errors import ConfigError, UserError
from stforecast.faults.settings import FaultSettings
from stforecast.forecasting.display import DisplaySettings
from stforecast.ingest.settings import DataSettings
from stforecast.models.base import GRID_REQUIRED_MESSAGE, ModelSettings
from stforecast.models.registry import BUILT_IN_MODELS, get_model_settings, parse_model_settings
from stforecast.runtime.settings import ResourceSettings
from stforecast.settings import Location, Settings, apply_overrides, flatten_keys, strip_credentials
from stforecast.tracking import TrackingSettings
from stforecast.training.settings import TrainingSettings

DEFAULT_MODEL = "mixer"
PROTOCOL_SECTIONS = ("horizon", "split", "faults")  # that a data set sets, besides `data`

# pydantic puts the name of a union's member in an error's path, although it is not a key.
UNION_TAGS = ("bool", "literal['auto']", "int", "float", "str", "list", "range")


class Config(Settings):
    """All settings of a job. docs/configuration.md describes each key."""

    name: str = Field("default", min_length=1)
    output: Annotated[Location, Field(min_length=1)]
    data: DataSettings
    faults: FaultSettings = FaultSettings()
    split: SplitSettings = SplitSettings()
    horizon: PositiveInt = 12
    model: SerializeAsAny[ModelSettings] = get_model_settings(DEFAULT_MODEL).model_validate({})
    training: TrainingSettings = Field(TrainingSettings(), validate_default=True)
    resources: ResourceSettings = ResourceSettings()
    study: StudySettings = StudySettings()
    backtest: BacktestSettings = BacktestSettings()
    nightly: NightlySettings = NightlySettings()
    tracking: TrackingSettings = Field(TrackingSettings(), exclude=True)  # from stored configs
    display: DisplaySettings = Field(DisplaySettings(), exclude=True)
    serve: ServeSettings = Field(ServeSettings(), exclude=True)

    _dataset_keys: frozenset[str] = PrivateAttr(frozenset())  # set by data.dataset, not the user

    @field_validator("model", mode="before")
    @classmethod
    def _parse_model_settings(cls, model: object) -> ModelSettings:
        if isinstance(model, Mapping):
            model = {"kind": DEFAULT_MODEL, **model}
        elif not isinstance(model, ModelSettings):
            raise ValueError("must be a mapping such as {kind: NAME}")
        try:
            return parse_model_settings(model)
        except UserError as error:
            raise ValueError(str(error)) from error

    @field_validator("model")
    @classmethod
    def _validate_grid_requirement(
        cls, model: ModelSettings, info: ValidationInfo
    ) -> ModelSettings:
        if model.needs_grid and "data" in info.data and not info.data["data"].may_be_grid:
            raise ValueError(f"{model.kind} {GRID_REQUIRED_MESSAGE}")
        return model

    @field_validator("training")
    @classmethod
    def _apply_model_defaults(cls, training: TrainingSettings, info: ValidationInfo) -> Any:
        """Mark only the user's keys as set, so that a variant's model applies its own defaults."""
        defaults = info.data["model"].training_defaults if "model" in info.data else {}
        explicit = training.model_dump(exclude_unset=True)
        return TrainingSettings.model_construct(set(explicit), **defaults | explicit)

    @classmethod
    def parse(cls, tree: Mapping[str, Any], need_files: bool = True) -> Self:
        """Expand `data.dataset`, validate the settings, and raise all errors as one ConfigError."""
        try:
            expanded = expand_dataset(tree)
            config = cls.model_validate(expanded, context={"need_files": need_files})
        except ValidationError as error:
            raise ConfigError([_format_error(details) for details in error.errors()]) from None
        except UserError as error:
            raise ConfigError([str(error)]) from None
        config._dataset_keys = frozenset(flatten_keys(expanded).keys() - flatten_keys(tree).keys())
        return config

    @property
    def has_explicit_horizon(self) -> bool:
        return "horizon" in self.model_fields_set

    def with_changes(self, changes: Mapping[str, Any]) -> Self:
        """Return a validated copy with `changes` to dotted keys. Their paths must be absolute.

        Another `model.kind` replaces the `model` section. Another `data.dataset` replaces `data`,
        and the keys that the previous data set supplied. Input files are checked only if a key of
        `data` changes.
        """
        same_kind = changes.get("model.kind", self.model.kind) == self.model.kind
        tree = dict(self) | {
            "model": self.model.model_dump() if same_kind else {},
            "training": self.training.model_dump(exclude_unset=True),
        }
        if not is_same_dataset(changes.get("data.dataset", self.data.dataset), self.data.dataset):
            tree = self._reset_dataset(tree)
        for section in tree.keys() & {key.partition(".")[0] for key in changes}:
            tree[section] = _get_set_values(tree[section])
        return self.parse(apply_overrides(tree, changes))

    def _reset_dataset(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Return `tree` without `data`, and with only the user's keys of PROTOCOL_SECTIONS."""
        explicit = flatten_keys(_get_set_values(self))
        protocol = {
            key: value
            for key, value in explicit.items()
            if key.partition(".")[0] in PROTOCOL_SECTIONS and key not in self._dataset_keys
        }
        others = {key: tree[key] for key in tree if key not in ("data", *PROTOCOL_SECTIONS)}
        return apply_overrides(others, protocol)

    def dump_for_training(self) -> dict[str, Any]:
        """Return the settings that reproduce this run, without `study` and URL credentials."""
        # With data.dataset, a reload would replace the omitted defaults with its protocol's values.
        excluded: dict[str, Any] = {"study": True, "data": {"dataset"}}
        non_defaults = self.model_dump(mode="json", exclude_defaults=True, exclude=excluded)
        complete_sections = self.model_dump(
            mode="json", exclude={"data", "resources", "study", "backtest", "nightly"}
        )
        tree = non_defaults | complete_sections
        return {key: tree[key] for key in type(self).model_fields if key in tree}


def _get_set_values(value: Any) -> Any:
    """Convert settings to nested dicts. Unlike a dump, they keep frames and URL credentials."""
    if not isinstance(value, Settings):
        return value
    return {k: _get_set_values(v) for k, v in value if k in value.model_fields_set}


def _format_error(error: Mapping[str, Any]) -> str:
    path = list(map(str, error["loc"]))
    key = ".".join(part for part in path if part not in UNION_TAGS)
    match error["type"]:
        case "extra_forbidden":
            key = ".".join(path)
            suggestions = get_close_matches(key, _list_known_keys(), n=1, cutoff=0.7)
            remedy = f"did you mean {suggestions[0]}?" if suggestions else "remove it"
            reason = f"unknown key; {remedy}"
            if suggestions == [key]:
                reason = (
                    "belongs to another kind of model; replace the section with model={kind: NAME}"
                )
        case "missing":
            reason = "is required"
        case "value_error":
            reason = str(error["ctx"]["error"])
        case "model_type":
            reason = f"must be a mapping of keys to values, not {error['input']!r}"
        case _:
            reason = f"{error['msg'].removeprefix('Input ')}, not {error['input']!r}"
    return strip_credentials(f"{key}: {reason}")


def _list_known_keys(settings_type: type[Settings] = Config, prefix: str = "") -> list[str]:
    keys = []
    for name, field in settings_type.model_fields.items():
        keys.append(prefix + name)
        for field_type in BUILT_IN_MODELS.values() if name == "model" else [field.annotation]:
            if isinstance(field_type, type) and issubclass(field_type, Settings):
                keys += _list_known_keys(field_type, f"{prefix}{name}.")
    return keys
