"""The `model` section of a plain module, derived from its constructor's signature."""

import copy
import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import JsonValue, PositiveInt, TypeAdapter, create_model, model_validator
from torch import nn

from stforecast.data.batches import Task
from stforecast.errors import UserError
from stforecast.models.base import ModelSettings
from stforecast.models.plugins.adapter import ModuleForecaster, ModuleTask, get_named_inputs

DEFAULT_HISTORY = 12
# Arbitrary code may branch on values, which a CUDA graph cannot, or need float32, as FFTs do.
TRAINING_DEFAULTS = {"cuda_graphs": False, "precision": "float32"}
CLASS_ATTRIBUTES = ("model_version", "needs_graph", "needs_grid")  # copied to the settings
# For a parameter without an annotation. `dropout=0` must accept 0.1.
TYPES_BY_DEFAULT = {bool: bool, int: int | float, float: float, str: str, tuple: tuple}


class ModuleSettings(ModelSettings):
    """The base of the settings that `create_module_settings` derives.

    Attributes:
        module_type: The user's class.
        takes_history: Whether its constructor has a parameter `history`.
    """

    history: PositiveInt = DEFAULT_HISTORY

    module_type: ClassVar[type[nn.Module]]
    takes_history: ClassVar[bool]

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or cls.model_config.get("extra") == "allow":
            return values
        keys = [key for key in cls.model_fields if key != "kind"]
        for key in (str(key) for key in values if key not in cls.model_fields):
            problem = f"has no parameter {key!r}"
            remedy = ". To drop another model's keys, replace the section with model={kind: NAME}"
            if key in inspect.signature(cls.module_type.__init__).parameters:
                problem = f"has a parameter {key!r} that a config cannot set"
                remedy = ""
            elif suggestions := get_close_matches(key, keys, n=1):
                problem += f" (did you mean model.{suggestions[0]}?)"
                remedy = ""
            raise ValueError(
                f"{cls.module_type.__name__} {problem}. Its keys are {', '.join(keys)}{remedy}"
            )
        return values

    def build_model(self, task: Task) -> ModuleForecaster:
        module_task = ModuleTask(**vars(task), history=self.history)
        omitted = {"kind"} if self.takes_history else {"kind", "history"}
        arguments = copy.deepcopy({key: value for key, value in self if key not in omitted})
        with _seed_other_generators():
            network = self.module_type(task=module_task, **arguments)
        return ModuleForecaster(task, self.history, network)


def create_module_settings(module_type: type[nn.Module]) -> type[ModuleSettings]:
    """Return settings with a key for each constructor parameter whose values JSON can store.

    Raises:
        UserError: The signature of the constructor or of `forward` cannot be used.
    """
    name, constructor = module_type.__name__, module_type.__init__
    parameters = dict(list(inspect.signature(constructor).parameters.items())[1:])
    if (task := parameters.pop("task", None)) is None or task.kind is task.POSITIONAL_ONLY:
        raise UserError(
            f"the constructor of {name} must have a parameter `task`: def __init__(self, task, ...)"
        )
    fields: dict[str, Any] = {}
    for key, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        is_required = parameter.default is parameter.empty
        if key == "history":
            default = parameter.default if isinstance(parameter.default, int) else DEFAULT_HISTORY
            fields[key] = PositiveInt, default
        elif key.startswith("_") or key in _list_reserved_names():
            if is_required:
                raise UserError(f"the name of {name}'s parameter `{key}` is reserved. Rename it")
        elif field_type := _select_field_type(parameter, constructor):
            fields[key] = field_type, ... if is_required else parameter.default
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    settings_type = create_model(
        name,
        __base__=ModuleSettings,
        __cls_kwargs__={"extra": "allow" if has_kwargs else "forbid", "protected_namespaces": ()},
        **fields,
    )
    settings_type.module_type, settings_type.takes_history = module_type, "history" in parameters
    settings_type.needs_graph = get_named_inputs(module_type).get("adjacency", False)
    own_defaults = getattr(module_type, "training_defaults", {})
    settings_type.training_defaults = TRAINING_DEFAULTS | own_defaults
    for attribute in CLASS_ATTRIBUTES:
        if hasattr(module_type, attribute):
            setattr(settings_type, attribute, getattr(module_type, attribute))
    return settings_type


@contextmanager
def _seed_other_generators() -> Iterator[None]:
    """Give torch's seed to the generators of Python and numpy, which a constructor may use."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed := torch.initial_seed() % 2**32)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _list_reserved_names() -> set[str]:
    return {"kind", *dir(ModuleSettings), *ModuleSettings.__class_vars__}


def _select_field_type(parameter: inspect.Parameter, constructor: Any) -> Any:
    """Return the annotation, or else a type that suits the default. None if JSON has none."""
    default, annotation = parameter.default, parameter.annotation
    if isinstance(annotation, str):  # one at a time: `task: Task` may be for type checkers only
        try:
            annotation = eval(annotation, inspect.unwrap(constructor).__globals__)
        except Exception:
            annotation = parameter.empty
    candidates = [] if annotation in (parameter.empty, Any) else [annotation]
    for candidate in (*candidates, TYPES_BY_DEFAULT.get(type(default), JsonValue), JsonValue):
        with suppress(Exception):  # pydantic has no schema for it, or the default does not fit
            field_type: Any = candidate | None if default is None else candidate
            adapter: TypeAdapter = TypeAdapter(field_type)
            adapter.json_schema()
            if default is parameter.empty:
                return field_type
            if adapter.validate_json(adapter.dump_json(default, warnings="error")) == default:
                return field_type
    return None
