"""The schema of datasets.yaml and files.yaml, and the expansion of `data.dataset`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from pydantic import Field, TypeAdapter

from stforecast.errors import UserError
from stforecast.settings import Settings

DATASET_SCHEME = "dataset://"  # followed by a key of files.yaml


class Dataset(Settings):
    """An entry of datasets.yaml.

    Attributes:
        history: The input steps of every model in a benchmark. None if each paper chooses its own.
        models: The kinds that a benchmark compares by default.
        protocol: The sections of a config that published scores use.
    """

    name: str
    description: str
    credit: str
    history: int | None = None
    models: tuple[str, ...]
    protocol: dict[str, Any]


class SourceFile(Settings):
    """A file as its publisher distributes it.

    Attributes:
        url: A direct link, pinned to a commit.
        page: Where a user can get the file, if it has no direct link.
        checksum: `ALGORITHM:HEX`, if it is known.
    """

    url: str | None = None
    page: str | None = None
    checksum: str | None = Field(None, pattern=r"^(sha256:[0-9a-f]{64}|md5:[0-9a-f]{32})$")


class DerivedFile(Settings):
    """A conversion of source files to a format that the readers accept.

    Attributes:
        conversion: The name of the function, which receives the inputs' paths and `arguments`.
        inputs: The keys of the source files.
    """

    conversion: str
    inputs: tuple[str, ...]
    arguments: dict[str, Any] = Field(default_factory=dict)


@cache
def read_datasets() -> dict[str, Dataset]:
    return {name: Dataset(name=name, **entry) for name, entry in _read_yaml("datasets").items()}


@cache
def read_file_entries() -> dict[str, SourceFile | DerivedFile]:
    return TypeAdapter(dict[str, SourceFile | DerivedFile]).validate_python(_read_yaml("files"))


def _read_yaml(stem: str) -> dict[str, Any]:
    return yaml.safe_load((files("stforecast.datasets") / f"{stem}.yaml").read_bytes())


def _normalise_name(name: object) -> str:
    return re.sub("[-_]", "", str(name).lower())


def is_same_dataset(first: object, second: object) -> bool:
    """Compare two values of `data.dataset`, which may be None, as `get_dataset` does."""
    return _normalise_name(first) == _normalise_name(second)


def get_dataset(name: str) -> Dataset:
    """Return the data set `name`, ignoring case, hyphens and underscores, or raise UserError."""
    datasets = {_normalise_name(key): dataset for key, dataset in read_datasets().items()}
    if dataset := datasets.get(_normalise_name(name)):
        return dataset
    matches = get_close_matches(_normalise_name(name), datasets, n=1)
    suggestion = f"Did you mean {datasets[matches[0]].name}? " if matches else ""
    raise UserError(
        f"data.dataset: there is no data set {name!r}. {suggestion}"
        f"Choose from {', '.join(read_datasets())}."
    )


def expand_dataset(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config `tree` with the protocol of its `data.dataset` as defaults.

    The function reads no data, and is idempotent. A key of `tree` has priority even if it is None.

    Raises:
        UserError: `data.dataset` is not in the catalogue.
    """
    data = tree.get("data")
    if not isinstance(data, Mapping) or data.get("dataset") is None:
        return dict(tree)
    dataset = get_dataset(str(data["dataset"]))
    expanded = {"name": dataset.name, **dataset.protocol, **tree}
    for section, defaults in dataset.protocol.items():
        if isinstance(defaults, Mapping) and isinstance(expanded[section], Mapping):
            expanded[section] = {**defaults, **expanded[section]}
    expanded["data"]["dataset"] = dataset.name
    return expanded


def find_file_keys(values: Iterable[Any]) -> Iterator[str]:
    """Yield the key of each dataset:// URL among `values`, and in the lists among them."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from find_file_keys(value)
        elif isinstance(value, str) and value.startswith(DATASET_SCHEME):
            yield value.removeprefix(DATASET_SCHEME)


def get_source_files(keys: Iterable[str]) -> dict[str, SourceFile]:
    """Return the source files that the files `keys` are, or are derived from, by key.

    Raises:
        UserError: A key is not in the catalogue.
    """
    sources = {}
    for key in keys:
        match read_file_entries().get(key):
            case SourceFile() as source:
                sources[key] = source
            case DerivedFile(inputs=inputs):
                sources |= get_source_files(inputs)
            case None:
                raise UserError(
                    f"{DATASET_SCHEME}{key} is not a file of a named data set. "
                    "Give a path, or set data.dataset."
                )
    return sources
