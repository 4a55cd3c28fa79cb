"""Exceptions in a plug-in's code, as one line that points to that code."""

import traceback
from pathlib import Path

from stforecast.errors import UserError
from stforecast.models.plugins.source import is_installed

_PACKAGE_DIRECTORY = Path(__file__).parents[2]


def describe_exception(error: BaseException) -> str:
    """Return the exception's type and message, and the innermost line of the user's own code."""
    if isinstance(error, UserError):
        return str(error)
    message = f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(".")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path.is_file() and not (is_installed(path) or path.is_relative_to(_PACKAGE_DIRECTORY)):
            return f"{message}, at {path}:{frame.lineno} (`{frame.line}`)"
    return message
