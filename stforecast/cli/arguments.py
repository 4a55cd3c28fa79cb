"""The Typer application factory, and the arguments and options that commands share."""

import atexit
import gc
import re
from typing import Annotated

import typer

ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [key=value ...]",
        help="A YAML file, local or on S3 (default: $STFORECAST_CONFIG, or else simulated data), "
        "and overrides such as training.epochs=5.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only one JSON object.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="List the runs without training.")]
RunIdOption = Annotated[
    str | None,
    typer.Option(
        "--run", metavar="ID", help="The run id. Default: the current model of the config's name."
    ),
]


def create_app() -> typer.Typer:
    atexit.register(gc.freeze)  # skips most of a second of garbage collection of torch's modules
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def split_config_arguments(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Return the config path, if there is one, and the `key=value` overrides."""
    if arguments and not re.match(r"[\w.-]*=", arguments[0]):
        return arguments[0], arguments[1:]
    return None, arguments or []
