"""Model kinds: built in, in the entry point group `stforecast.models`, or named as `module:Class`.

Importing this module imports no model, and not torch.
"""

import inspect
from collections import UserDict
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from stforecast.errors import UserError

if TYPE_CHECKING:
    from stforecast.models.base import ModelSettings

ENTRY_POINT_GROUP = "stforecast.models"


class ModelEntry(NamedTuple):
    target: str  # `module:Class` of its settings, within stforecast.models
    description: str
    requires: str | None = None  # "graph" or "grid", as its settings declare


_OWN_MODELS = {
    "mixer": ModelEntry("mixer:MixerSettings", "The default, for minutes to a month ahead"),
    "dstgcn": ModelEntry("dstgcn:DSTGCNSettings", "Dynamic spatio-temporal GCN", "graph"),
    "stresnet": ModelEntry("stresnet:STResNetSettings", "ST-ResNet; Zhang et al., 2017", "grid"),
    "stid": ModelEntry("stid:STIDSettings", "STID; Shao et al., 2022"),
    "chronos": ModelEntry(
        "chronos:ChronosSettings", "Pretrained Chronos; needs the extra `chronos`"
    ),
    "var": ModelEntry("linear:VARSettings", "Vector autoregression"),
    "svr": ModelEntry("linear:SVRSettings", "Support vector regression"),
    "last_value": ModelEntry("naive:LastValueSettings", "The latest reading"),
    "last_day": ModelEntry("naive:LastDaySettings", "The reading a day earlier"),
    "last_week": ModelEntry("naive:LastWeekSettings", "The reading a week earlier"),
    "weekly_median": ModelEntry("naive:WeeklyMedianSettings", "The median of earlier weeks"),
    "historical_average": ModelEntry(
        "naive:HistoricalAverageSettings", "The training mean by weekday and time of day"
    ),
}
PUBLISHED_MODELS = {
    kind: ModelEntry(f"published.{kind}:{name}Settings", f"{name}; {paper}", requires)
    for kind, name, paper, requires in [
        ("gwnet", "GraphWaveNet", "Wu et al., 2019", "graph"),
        ("mtgnn", "MTGNN", "Wu et al., 2020", None),
        ("agcrn", "AGCRN", "Bai et al., 2020", None),
        ("staeformer", "STAEformer", "Liu et al., 2023", None),
        ("dcrnn", "DCRNN", "Li et al., 2018", "graph"),
        ("dgcrn", "DGCRN", "Li et al., 2023", "graph"),
        ("stjgcn", "STJGCN", "Zheng et al., 2024", "graph"),
        ("dmstgcn", "DMSTGCN", "Han et al., 2021", None),
        ("astgnn", "ASTGNN", "Guo et al., 2022", "graph"),
        ("stmetanet", "STMetaNet", "Pan et al., 2019", "graph"),
        ("convlstm", "ConvLSTM", "Shi et al., 2015", "grid"),
        ("st3dnet", "ST3DNet", "Guo et al., 2019", "grid"),
    ]
}
_ENTRIES = _OWN_MODELS | PUBLISHED_MODELS


class _LazySettingsTypes(UserDict[str, Any]):
    """Settings classes by kind. A model is imported when its kind is looked up."""

    def __getitem__(self, kind: str) -> type["ModelSettings"]:
        entry = self.data[kind]
        is_entry = isinstance(entry, ModelEntry)
        return resolve_name(f"stforecast.models.{entry.target}") if is_entry else entry


BUILT_IN_MODELS = _LazySettingsTypes(_ENTRIES)


@dataclass(frozen=True)
class _PluginScope:
    directories: list[Path]
    settings_types: dict[str, type["ModelSettings"]] = field(default_factory=dict)


_scope: ContextVar[_PluginScope] = ContextVar("plugin_scope")


def refresh_plugins(config_directory: str | None = None) -> None:
    """Start a job. It reads each plug-in's source once, so all of its runs have the same code.

    Args:
        config_directory: Searched for `module:Class`, like the working directory, unless a URL.
    """
    is_local = config_directory and "://" not in config_directory
    _scope.set(_PluginScope([Path(str(config_directory)).absolute()] if is_local else []))


def describe_models() -> list[dict[str, Any]]:
    """Return the `kind`, `source`, `requires` and `description` of each model, importing none."""
    rows = [(kind, "built-in", x.requires, x.description) for kind, x in _ENTRIES.items()]
    rows += [(kind, "plug-in", None, target) for kind, target in _list_entry_points().items()]
    keys = "kind", "source", "requires", "description"
    return [dict(zip(keys, row, strict=True)) for row in rows]


def list_model_kinds() -> list[str]:
    """Return the built-in and the installed kinds, without importing a plug-in."""
    return [*BUILT_IN_MODELS, *_list_entry_points()]


def get_model_settings(kind: str) -> type["ModelSettings"]:
    """Like `import_model_settings`, but a plug-in is as it was when this job first used it."""
    if kind in BUILT_IN_MODELS or not (scope := _scope.get(None)):
        return import_model_settings(kind)
    if kind not in scope.settings_types:
        scope.settings_types[kind] = import_model_settings(kind, scope.directories)
    return scope.settings_types[kind]


def import_model_settings(kind: str, directories: Sequence[Path] = ()) -> type["ModelSettings"]:
    """Return the settings class of `kind`, importing the current source of a plug-in.

    Args:
        kind: From the user's config or arguments, because `module:Class` runs that module.
        directories: Searched for `module:Class` like the working directory, before `sys.path`.

    Raises:
        UserError: `kind` is unknown, or its plug-in is invalid.
    """
    if kind in BUILT_IN_MODELS:
        return BUILT_IN_MODELS[kind]
    from stforecast.models.plugins.loading import load_plugin

    if ":" in kind:
        return load_plugin(kind, kind, [Path.cwd(), *directories])
    if target := _list_entry_points().get(kind):
        return load_plugin(kind, target, [])
    raise UserError(
        f"there is no kind {kind!r}; choose from {', '.join(list_model_kinds())}, or name your "
        "own as module:Class"
    )


def get_stored_model_settings(kind: str) -> type["ModelSettings"] | None:
    """Return the settings class of a `kind` from a stored file. Only an entry point is imported.

    Returns:
        None for a `module:Class` whose module the user has neither named nor imported.
    """
    if ":" not in kind:
        return import_model_settings(kind)
    from stforecast.models.plugins.loading import get_imported_plugin

    return get_imported_plugin(kind)


def format_kind(kind: object) -> str:
    """Return `module:Class` for a class, which Python callers may give as a kind."""
    return f"{kind.__module__}:{kind.__qualname__}" if inspect.isclass(kind) else str(kind)


def parse_model_settings(model: "Mapping[str, Any] | ModelSettings") -> "ModelSettings":
    """Validate a config's `model` section, which has a `kind`.

    Raises:
        UserError: The kind is unknown, or its plug-in is invalid.
        ValidationError: Another key is invalid.
    """
    if not isinstance(model, Mapping):
        if model.plugin_hash or model.kind in BUILT_IN_MODELS:
            return model
        model = model.model_dump()  # an instance of the user's own class has no source hash
    kind = format_kind(model["kind"])
    return get_model_settings(kind).model_validate({**model, "kind": kind})


def _list_entry_points() -> dict[str, str]:
    """Return `module:Class` by kind. A built-in kind cannot be replaced."""
    targets = {x.name: f"{x.module}:{x.attr}" for x in entry_points(group=ENTRY_POINT_GROUP)}
    return {kind: targets[kind] for kind in sorted(targets) if kind not in BUILT_IN_MODELS}
