"""The catalogue as `stforecast datasets` and `stforecast.list_datasets` return it."""

from typing import Any

from pydantic_core import to_jsonable_python

from stforecast.datasets.cache import get_dataset_directory
from stforecast.datasets.catalogue import (
    Dataset,
    find_file_keys,
    get_dataset,
    get_source_files,
    read_datasets,
)


def list_datasets(name: str | None = None) -> dict[str, Any]:
    """List the named data sets, without reading or downloading any.

    Args:
        name: List only this one.

    Returns:
        The cache's `directory`, and `datasets`, as `stforecast datasets --json` prints them. Each
        has its `name`, `description`, `credit`, `history`, default `models`, `protocol`, source
        `files` and `status`: `cached`, `downloadable`, or `manual` if you must provide a file.

    Raises:
        UserError: `name` is not in the catalogue.
    """
    datasets = [get_dataset(name)] if name else read_datasets().values()
    descriptions = [_describe_dataset(dataset) for dataset in datasets]
    return {"directory": str(get_dataset_directory()), "datasets": descriptions}


def _describe_dataset(dataset: Dataset) -> dict[str, Any]:
    directory = get_dataset_directory()
    sources = get_source_files(find_file_keys(dataset.protocol["data"].values()))
    files = [
        {"path": str(directory / key), "cached": (directory / key).is_file()} | source.model_dump()
        for key, source in sources.items()
    ]
    missing_urls = [file["url"] for file in files if not file["cached"]]
    status = "cached" if not missing_urls else "downloadable" if all(missing_urls) else "manual"
    return to_jsonable_python(dataset) | {"status": status, "files": files}
