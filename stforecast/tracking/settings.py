"""The `tracking` section of a config."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr

from stforecast.settings import Settings

SQLITE_PREFIX = "sqlite:///"
MLFLOW_URI_PATTERN = re.compile(
    rf"{SQLITE_PREFIX}[^:].*|(https?|databricks|(postgresql|mysql|mssql)(\+\w+)?)://\S+|databricks"
)


def _parse_directory(value: object) -> str | None:
    if value in (None, ""):
        return None
    if not isinstance(value, str | Path) or "://" in str(value):
        raise ValueError("must be the path of a local directory, such as runs/")
    return str(Path(value).expanduser().absolute())


def _parse_mlflow_uri(value: object) -> str | None:
    uri = value.get_secret_value() if isinstance(value, SecretStr) else value
    if uri in (None, ""):
        return None
    if not (isinstance(uri, str) and MLFLOW_URI_PATTERN.fullmatch(uri)):
        raise ValueError(  # without the value, which may contain a password
            "must be the URI of a server or a database, such as http://localhost:5000 or "
            "sqlite:///mlflow.db"
        )
    if uri.startswith(SQLITE_PREFIX):
        return SQLITE_PREFIX + str(Path(uri.removeprefix(SQLITE_PREFIX)).expanduser().absolute())
    return uri


class TrackingSettings(Settings):
    """Where curves are copied to. It decides no result, and is part of no stored config."""

    tensorboard: Annotated[str | None, BeforeValidator(_parse_directory)] = None
    mlflow: Annotated[SecretStr | None, BeforeValidator(_parse_mlflow_uri)] = Field(
        None, exclude=True
    )
