"""One table of data.covariates, as rows with a start, a stop, a location and values."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from stforecast.data.timeline import Timeline
from stforecast.errors import InputFileError
from stforecast.ingest.columns.kinds import (
    LATITUDE_PATTERN,
    LOCATION_NAME_PATTERNS,
    LONGITUDE_PATTERN,
    split_words,
)
from stforecast.ingest.columns.times import (
    END_PATTERN,
    SERIAL_PATTERN,
    START_WORDS,
    find_time_columns,
    join_timestamp_columns,
)
from stforecast.ingest.covariates.periods import build_periods
from stforecast.ingest.frames import Frame
from stforecast.ingest.names import format_names, normalise_location_id, normalise_name
from stforecast.ingest.row_reference import RowLocator
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.tables import open_table
from stforecast.ingest.tables.base import DictionaryColumn, Table
from stforecast.ingest.tables.numbers import is_number
from stforecast.ingest.times.parsing import looks_like_timestamp
from stforecast.ingest.weather import MISSING_MARKERS, ROW_NUMBER_PATTERN
from stforecast.settings import strip_credentials

LABEL_PATTERN = (  # of columns that describe a row
    r"(.* )?(id|name|title|description|details?|comments?|notes?|remarks?|url|source)"
    rf"|{LATITUDE_PATTERN}|{LONGITUDE_PATTERN}|{ROW_NUMBER_PATTERN}"
)
BOOLEANS = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}
TIME_CELL_PATTERN = rf"\d\d?:\d\d|{SERIAL_PATTERN}"  # other than a date


class CovariateRows(NamedTuple):
    """The rows of one file.

    Attributes:
        periods: Has `start` and `stop` in the seconds of `Timeline.get_seconds`, `has_end`, and
            `location`, which is blank for the whole network. Its index is the table's.
        values: Float or text columns, with the same index.
        has_columns: False if `values` is only an indicator that is named after the file.
        locate_row: Maps that index to a row of the file.
    """

    periods: pd.DataFrame
    values: pd.DataFrame
    has_columns: bool
    locate_row: RowLocator


def read_covariate_rows(
    file: str, settings: DataSettings, timeline: Timeline, zone: str | None, ids: Sequence[str]
) -> CovariateRows:
    """Read `file` for readings that have `timeline`, `zone` and the location `ids`.

    Raises:
        InputFileError: The file has no times, or a row is invalid.
    """
    table = open_table(file, f"data.covariates: {strip_credentials(file)}", settings)
    if not table.head or not any(map(looks_like_timestamp, table.header)):
        table.set_has_header(True)
    start_columns, end_columns = _find_period_columns(table)
    other_columns = sorted(set(range(len(table.header))) - {*start_columns, *end_columns})
    location_columns = _find_location_columns(table, other_columns, ids)
    excluded = {*location_columns, *table.find_columns_by_content(looks_like_timestamp)}
    value_columns = [
        column
        for column in other_columns
        if column not in excluded
        and not re.fullmatch(LABEL_PATTERN, split_words(table.header[column]))
    ]
    starts = _read_timestamps(table, start_columns)
    ends = _read_timestamps(table, end_columns) if end_columns else None
    rows = _read_values(table, value_columns, len(starts.codes))
    locations = np.full(len(rows), "")
    for text in _read_texts(table, location_columns[:1]):
        locations = text.map_values(normalise_location_id)
    has_time = starts.map_values(bool)
    has_content = (rows.notna() & (rows != "")).any(axis=1).to_numpy() | (locations != "")
    has_end = ends.map_values(bool) if ends else has_time
    if (is_incomplete := (has_content | has_time | has_end) & ~(has_time & has_end)).any():
        raise table.locate_row(int(is_incomplete.argmax())).create_error(
            f"needs {'a start and an end' if ends else 'a time'}. Complete or remove that row."
        )
    index = np.flatnonzero(has_time)
    periods = build_periods(table, index, starts, ends, settings.date_order, timeline, zone)
    if not value_columns:
        rows[_get_event_name(file)] = np.float32(1)
    periods = periods.assign(location=locations[index])
    return CovariateRows(periods, rows.loc[index], bool(value_columns), table.locate_row)


def _get_event_name(file: str) -> str:
    """Return the words of the file's name, so that closures-2024.csv gives `closures`."""
    stem = "" if isinstance(file, Frame) else PurePosixPath(strip_credentials(file)).name
    return normalise_name(re.sub(r"\d|\..*", " ", stem)) or "event"


def _find_period_columns(table: Table) -> tuple[list[int], list[int]]:
    """Return the columns of a row's time or start, and those of its end if it has one."""

    def find_named_times(pattern: str) -> list[int]:
        return [
            column
            for column, name in enumerate(table.header)
            if re.fullmatch(pattern, split_words(name))
            and is_time(next(table.iter_sample_cells(column), "0:00"))
        ]

    def is_time(cell: str) -> bool:
        return looks_like_timestamp(cell, allow_numeric=True) or bool(
            re.match(TIME_CELL_PATTERN, cell)
        )

    ends = find_named_times(f"{END_PATTERN}|stop( time| date)?|enddate")
    named_starts = find_named_times(f".*{START_WORDS}.*|start(time|date)")
    dates = table.find_columns_by_content(looks_like_timestamp)
    ignored = [*ends, *({*dates} - {*named_starts} if {*dates} & {*named_starts} else ())]
    starts = find_time_columns(table, ignored, "Keep one, and call it `time`.") or named_starts
    if not (starts and table.has_header):
        raise InputFileError(
            table.name,
            f"{table.name} needs a header with `time`, or with `start` and `end`. "
            f"It has {format_names(table.header)}.",
        )
    if ends and starts[1:] and not {*ends} & {*dates}:  # a date, and two times of day
        return starts, [*starts[:-1], *ends]
    return starts, sorted(ends, key=lambda column: column not in dates)


def _find_location_columns(table: Table, columns: list[int], ids: Sequence[str]) -> list[int]:
    """Return those of `columns` that hold known ids as text or are named so, the best first."""
    id_set = set(ids)

    def lacks_ids(column: int) -> bool:
        return id_set.isdisjoint(table.iter_sample_cells(column))

    patterns = LOCATION_NAME_PATTERNS[:-1]  # `id` and `name` are usually an event's
    named = [column for pattern in patterns for column in table.match_columns(pattern)]
    unnamed = [column for column in columns if not (table.is_numeric(column) or lacks_ids(column))]
    return sorted((column for column in named + unnamed if column in columns), key=lacks_ids)


def _read_texts(table: Table, columns: list[int]) -> list[DictionaryColumn]:
    if not (table.head and columns):  # a list of events may be empty
        return [DictionaryColumn(pa.array([""]), np.zeros(0, int)) for _ in columns]
    return table.read_columns(columns, [])[0]


def _read_timestamps(table: Table, columns: list[int]) -> DictionaryColumn:
    parts = _read_texts(table, columns)
    return join_timestamp_columns(table, columns, parts)[0] if table.head else parts[0]


def _read_values(table: Table, columns: list[int], row_count: int) -> pd.DataFrame:
    """Return numbers and booleans as floats, and all else as normalised text."""

    def is_numeric(cells: Iterable[str]) -> bool:
        flags = [is_number(cell) for cell in cells if cell.lower() not in table.null_tokens]
        return bool(flags) and 2 * sum(flags) >= len(flags)

    def normalise_category(cell: str) -> str:
        return "" if cell.lower() in table.null_tokens else normalise_name(cell) or cell

    names = {column: normalise_name(table.header[column]) for column in columns}
    if repeated := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise InputFileError(
            table.name, f"{table.name} has two columns {repeated[0]!r}. Rename one."
        )
    numeric_columns = [column for column in columns if is_numeric(table.iter_sample_cells(column))]
    other_columns = [column for column in columns if column not in numeric_columns]
    values = pd.DataFrame(index=range(row_count))
    for column, text in zip(other_columns, _read_texts(table, other_columns), strict=True):
        distinct = set(map(normalise_category, text.dictionary.to_pylist())) - {""}
        if is_numeric(text.dictionary.to_pylist()):  # below blank first rows
            numeric_columns.append(column)
        elif distinct and distinct <= BOOLEANS.keys():
            values[names[column]] = text.map_values(lambda cell: BOOLEANS.get(cell.lower(), np.nan))
        else:
            values[names[column]] = text.map_values(normalise_category)
    if numeric_columns:
        _, numbers = table.read_columns([], numeric_columns)
        is_valid = np.isfinite(numbers) & ~np.isin(numbers, MISSING_MARKERS)
        values[[names[column] for column in numeric_columns]] = np.where(is_valid, numbers, np.nan)
    return values
