"""The message for an optional dependency that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from stforecast.errors import UserError


class MissingExtraError(UserError):
    """A setting needs an optional dependency that cannot be imported."""


@contextmanager
def require_extra(extra: str, setting: str) -> Iterator[None]:
    """Convert an ImportError to a MissingExtraError that names `setting` and installs `extra`."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{setting} needs the extra `{extra}` ({error}). In a clone of stforecast, run: "
            f'pip install ".[{extra}]"'
        ) from error
