"""From the name of a plug-in to its settings class, in the driver and in a worker."""

import inspect
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, cast

from pydantic import create_model
from torch import nn

from stforecast.data.batches import Task
from stforecast.errors import UserError
from stforecast.models.base import Forecaster, ModelSettings
from stforecast.models.plugins.importing import import_current_source
from stforecast.models.plugins.signature import create_module_settings
from stforecast.models.plugins.source import find_importable_root, find_root, read_source

UNKNOWN_HASH = "unknown"  # of a module that the user imported, possibly before an edit


@dataclass(frozen=True)
class PluginReference:
    """What another process needs to import the same plug-in.

    Attributes:
        kind: The value of `model.kind`. It equals `target` unless it names an entry point.
        target: `module:Class`.
        directory: Where the driver found the module.
        relative_directory: The same, from the working directory, which Ray may have uploaded.
        hash: Of its source.
    """

    kind: str
    target: str
    directory: str
    relative_directory: str
    hash: str


class PluginSettings(ModelSettings):
    """A base of every plug-in's settings. They are pickled without their class."""

    plugin_reference: ClassVar[PluginReference]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_settings, (self.plugin_reference, self.model_dump(mode="json"))


class UnavailableSettings(ModelSettings):
    """The result of unpickling a plug-in's settings where its source is missing or different.

    An exception during unpickling would reach the user as a crash of Ray.
    """

    reference: PluginReference
    values: dict[str, Any]
    problem: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_settings, (self.reference, self.values)

    def build_model(self, task: Task) -> Forecaster:
        raise UserError(f"A worker {self.problem}")


_settings_types: dict[PluginReference, type[PluginSettings]] = {}
_latest_types: dict[str, type[PluginSettings]] = {}  # by kind


def load_plugin(kind: str, target: str, directories: list[Path]) -> type[PluginSettings]:
    """Import the current source of a plug-in, and return its settings class.

    Args:
        kind: The value of `model.kind`.
        target: `module:Class`.
        directories: Searched before `sys.path`.

    Raises:
        UserError: The module is missing, ambiguous or invalid.
    """
    module_name, _, class_name = target.partition(":")
    _validate_names(module_name, class_name)
    roots = [root for path in directories if (root := find_root(module_name, [path]))]
    if len({read_source(module_name, root).hash for root in roots}) > 1:
        raise UserError(
            f"{' and '.join(str(root.parent) for root in roots)} have different modules named "
            f"{module_name}. Rename one, or run the command in the config's directory"
        )
    if not (root := roots[0] if roots else find_importable_root(module_name)):
        searched = "".join(f"{path} or " for path in dict.fromkeys(directories))
        raise UserError(
            f"cannot import the plug-in {target}: there is no {module_name.replace('.', '/')}.py "
            f"in {searched}sys.path"
        )
    module, source = import_current_source(module_name, root, whole_package=kind != target)
    relative_directory = os.path.relpath(root.parent) if root.anchor == Path.cwd().anchor else ""
    reference = PluginReference(kind, target, str(root.parent), relative_directory, source.hash)
    if reference not in _settings_types:
        _settings_types[reference] = _create_settings_type(reference, module)
    _latest_types[kind] = _settings_types[reference]
    return _latest_types[kind]


def get_imported_plugin(kind: str) -> type[PluginSettings] | None:
    """Return the settings class of `module:Class` if the module is imported already."""
    if kind in _latest_types:
        return _latest_types[kind]
    if module := sys.modules.get(kind.partition(":")[0]):
        return _create_settings_type(PluginReference(kind, kind, "", "", UNKNOWN_HASH), module)
    return None


def get_plugin_references(models: Iterable[ModelSettings]) -> set[PluginReference]:
    return {model.plugin_reference for model in models if isinstance(model, PluginSettings)}


def diagnose_plugin(reference: PluginReference) -> str | None:
    """Import the driver's plug-in in a worker. Return any problem, as a sentence's predicate."""
    if reference in _settings_types:
        return None
    module_name = reference.target.partition(":")[0]
    uploads = (Path(entry, reference.relative_directory).resolve() for entry in sys.path)
    root = find_root(module_name, [reference.directory, *uploads])
    remedy = "use `ray job submit --working-dir`, or install the same code on every node."
    try:
        settings_type = load_plugin(reference.kind, reference.target, [root.parent] if root else [])
    except UserError as error:
        return f"cannot load model.kind {reference.kind} ({error}). On a cluster, {remedy}"
    if settings_type.plugin_hash != reference.hash:
        return (
            f"has different source code of {reference.target} from this job, in "
            f"{settings_type.plugin_reference.directory}. If it was edited during the job, run "
            f"the job again. Otherwise, {remedy}"
        )
    _settings_types[reference] = settings_type
    return None


def _restore_settings(reference: PluginReference, values: dict[str, Any]) -> ModelSettings:
    if problem := diagnose_plugin(reference):
        return UnavailableSettings(
            kind=reference.kind, reference=reference, values=values, problem=problem
        )
    return _settings_types[reference].model_validate(values)


def _validate_names(module_name: str, class_name: str) -> None:
    if module_name == "__main__":
        raise UserError(
            f"{class_name} is defined in a notebook or in the running script, from which workers "
            "and later forecasts cannot import it. Move it to a file such as my_model.py (in a "
            f"notebook, with %%writefile my_model.py), and set model.kind to my_model:{class_name}"
        )
    if "<locals>" in class_name:
        raise UserError(f"{class_name} is defined in a function. Move it to the module's top level")
    names = [*module_name.split("."), *class_name.split(".")]
    if module_name.endswith(".py") or not all(map(str.isidentifier, names)):
        raise UserError(
            f"{module_name}:{class_name} is not module:Class. For the class MyModel in "
            "models/my_model.py, write models.my_model:MyModel"
        )


def _create_settings_type(reference: PluginReference, module: ModuleType) -> type[PluginSettings]:
    kind, target = reference.kind, reference.target
    user_type = _get_class(module, target.partition(":")[2])
    base: type[ModelSettings]
    if issubclass(user_type, ModelSettings):
        base = user_type
        if kind != target and base.model_fields["kind"].default != kind:
            raise UserError(
                f"the plug-in {target} must be settings whose `kind` defaults to {kind!r}"
            )
        if inspect.isabstract(base):
            raise UserError(f"the plug-in {target} must define build_model(self, task)")
    elif issubclass(user_type, nn.Module) and not issubclass(user_type, Forecaster):
        base = create_module_settings(user_type)
    else:
        raise UserError(
            f"the plug-in {target} must be a subclass of ModelSettings, or a plain torch.nn.Module"
        )
    bases: Any = (PluginSettings, base)
    settings_type = cast(Any, create_model(base.__name__, __base__=bases, kind=(str, kind)))
    settings_type.plugin_reference, settings_type.plugin_hash = reference, reference.hash
    return settings_type


def _get_class(module: ModuleType, class_name: str) -> type:
    """Bypass a module's `__getattr__`, which may import other modules."""
    value: Any = module
    for name in class_name.split("."):
        value = inspect.getattr_static(value, name, None)
    if inspect.isclass(value):
        return value
    names = [
        name
        for name, x in vars(module).items()
        if inspect.isclass(x) and issubclass(x, nn.Module) and x.__module__ == module.__name__
    ]
    raise UserError(
        f"{getattr(module, '__file__', module.__name__)} has no class {class_name}"
        + (f"; it defines {', '.join(names)}" if names else "")
    )
