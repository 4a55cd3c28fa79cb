"""A study's variants: the base, the named ones and the sweep's."""

import json
import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from stforecast.config import Config
from stforecast.config.loading import PATH_KEYS
from stforecast.config.study import MODEL_PREFIXES
from stforecast.errors import ConfigError
from stforecast.settings import strip_credentials
from stforecast.studies.space import Changes, find_space_errors


@dataclass(frozen=True)
class Variant:
    name: str
    kind: Literal["base", "variant", "sweep", "search"]
    changes: Changes

    def serialise_changes(self) -> str:
        """Return `changes` as JSON, without URL credentials."""
        return strip_credentials(json.dumps(self.changes, default=str))


def expand_variants(base: Config) -> list[Variant]:
    """Return the variants, the base first. A swept value that equals the base's is omitted.

    Raises:
        ConfigError: With the errors of all variants and of the search space.
    """
    study = base.study
    candidates = [
        Variant(study.base_name, "base", {}),
        *(variant for item in study.sweep.items() for variant in _iter_swept_variants(*item)),
        *(
            Variant(name, "variant", changes)
            for name, changes in study.variants.items()
            if name != study.base_name
        ),
    ]
    variants, errors = [], []
    if any(variant.name == study.base_name for variant in candidates[1:]):
        errors.append(f"study.base_name: {study.base_name!r} names a swept value; choose another")
    for variant in {variant.name: variant for variant in candidates}.values():
        try:
            config = base.with_changes(variant.changes)
        except ConfigError as error:
            errors += [f"variant {variant.name}: {message}" for message in error.messages]
            continue
        # A dump omits the queries of URLs, which may select different files.
        is_changed = config.model_dump() != base.model_dump() or config.data != base.data
        if is_changed or variant.kind != "sweep":
            variants.append(variant)
    if errors := errors + find_space_errors(base, base.with_changes):
        raise ConfigError(errors)
    return variants


def format_changes(changes: Changes) -> str:
    """Omit the sections `model` and `training` from the keys, and keep any other."""
    return " ".join(
        f"{key.partition('.')[2] if key.startswith(MODEL_PREFIXES) else key}={value}"
        for key, value in changes.items()
    )


def _iter_swept_variants(key: str, values: list[Any]) -> Iterator[Variant]:
    """Name a path by its file name, so that a study's id does not depend on its directory."""
    if key not in (*PATH_KEYS, "model.checkpoint"):
        yield from (Variant(format_changes({key: v}), "sweep", {key: v}) for v in values)
        return
    name_counts = Counter[str]()
    for index, value in enumerate(values):
        if value not in values[:index]:
            paths = value if isinstance(value, list) else [value]
            file_names = (posixpath.basename(strip_credentials(str(path))) for path in paths)
            name_counts[name := format_changes({key: ",".join(file_names)})] += 1
            suffix = f" ({name_counts[name]})" * (name_counts[name] > 1)
            yield Variant(name + suffix, "sweep", {key: value})
