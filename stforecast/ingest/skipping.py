"""Skipping of files whose errors appear only when the files are combined."""

from collections.abc import Callable
from typing import TypeVar

from stforecast.errors import InputFileError
from stforecast.ingest.assembly.conflicts import ConflictingReadingsError

Result = TypeVar("Result")


def retry_without_invalid_files(
    combine: Callable[[], Result], skip_file: Callable[[InputFileError], bool]
) -> Result:
    """Call `combine` until it succeeds. A conflict is always raised: either file may be wrong.

    Args:
        combine: Combines the files that have not been skipped.
        skip_file: Skips the file of an error, or returns false to have the error raised.
    """
    while True:
        try:
            return combine()
        except ConflictingReadingsError:
            raise
        except InputFileError as error:
            if not skip_file(error):
                raise
