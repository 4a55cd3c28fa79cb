"""The text that `stforecast datasets` prints."""

from collections.abc import Iterator

import yaml
from rich.console import RenderableType

from stforecast.cli.printing import Result
from stforecast.reports.text import format_rows


def format_dataset_list(listing: Result) -> Iterator[RenderableType]:
    columns = ("name", "status", "description")
    yield format_rows([{key: dataset[key] for key in columns} for dataset in listing["datasets"]])
    yield f"Files are cached in {listing['directory']}"
    yield "`stforecast datasets NAME` shows the protocol and the files of one data set."


def format_dataset_details(listing: Result) -> Iterator[str]:
    (dataset,) = listing["datasets"]
    yield f"{dataset['name']}: {dataset['description']}\nCredit: {dataset['credit']}\n"
    yield yaml.safe_dump(dataset["protocol"], sort_keys=False)
    history = f", each with {dataset['history']} input steps" if dataset["history"] else ""
    yield f"A benchmark compares {', '.join(dataset['models'])} by default{history}.\n"
    for file in dataset["files"]:
        status = "cached" if file["cached"] else "downloadable" if file["url"] else "manual"
        yield f"{file['path']} ({status})\n  from {file['url'] or file['page']}"
