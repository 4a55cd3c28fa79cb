"""The commands that list models and check a plug-in."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from stforecast.cli.arguments import JsonOption
from stforecast.cli.printing import Result, run_and_print


def models(as_json: JsonOption = False) -> None:
    """List the built-in and the installed models."""
    from stforecast.models.registry import describe_models  # the API would import torch

    run_and_print(lambda: {"models": describe_models()}, _format_models, as_json)


def check_model(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="Such as my_model:MyModel.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[model.key=value ...]", help="Its settings.", show_default=False),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a model's shapes, determinism, storage and gradients on simulated data."""
    from stforecast.api import models as api
    from stforecast.config.loading import parse_override
    from stforecast.settings import apply_overrides

    def check_with_overrides() -> Result:
        settings: dict[str, Any] = {}
        for override in overrides or ():
            settings = apply_overrides(settings, parse_override(override.removeprefix("model.")))
        return api.check_model(kind, **settings)

    run_and_print(check_with_overrides, _format_checks, as_json)


def _format_models(result: Result) -> Iterator[Any]:
    from stforecast.reports.text import format_rows

    yield format_rows([row | {"requires": row["requires"] or ""} for row in result["models"]])
    yield "Select one as model.kind, or your own as model.kind=my_model:MyModel."


def _format_checks(result: Result) -> Iterator[str]:
    yield f"{result['kind']} passes, on simulated data: {', '.join(result['checks'])}."
