"""References to rows of input files, for error messages."""

from collections.abc import Callable
from typing import NamedTuple

from stforecast.errors import InputFileError


class RowReference(NamedTuple):
    """The subject of an error message, such as "data.readings: a.csv, row 7,"."""

    file_name: str  # the setting and the file
    row_number: int | None = None  # as an editor shows it
    column_name: str | None = None

    def __str__(self) -> str:
        row = "" if self.row_number is None else f", row {self.row_number},"
        column = "" if self.column_name is None else f" column {self.column_name!r},"
        return f"{self.file_name}{row}{column}"

    def create_error(self, problem: str) -> InputFileError:
        return InputFileError(self.file_name, f"{self} {problem}")


RowLocator = Callable[[int], RowReference]  # finds the first row that has the value at an index
