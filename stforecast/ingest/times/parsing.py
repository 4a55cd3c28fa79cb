"""Parsing of timestamps in common formats to local times and UTC offsets.

A timestamp is split into its date and its time of day. Each has few distinct values, however long
the file is, so only those are parsed.
"""

import re
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stforecast.data.timeline import SECONDS_PER_DAY
from stforecast.errors import UserError
from stforecast.ingest.row_reference import RowLocator, RowReference
from stforecast.ingest.times.dates import DateTable
from stforecast.ingest.times.zones import (
    AMBIGUOUS_ABBREVIATIONS,
    Timestamps,
    get_abbreviation_offsets,
)

DATE_PATTERN = (
    r"(?:[A-Za-z]+\.?,? +)?"  # a weekday
    r"(?:\d{1,4}(?:[-/]\d{1,2}[-/]|\. ?\d{1,2}\. ?|\.?[- /]?[A-Za-z]{3,9}\.?[- /,]*)\d{1,4}"
    r"|[A-Za-z]{3,9}\.? +\d{1,2}(?:st|nd|rd|th)?,? +\d{4})"
)
COMPACT_YEAR_PATTERN = r"(?:19|[2-9]\d)\d\d"
COMPACT_DATE_PATTERN = rf"{COMPACT_YEAR_PATTERN}[01]\d[0-3]\d"
MONTH_PATTERN, DAY_PATTERN = r"(?:0[1-9]|1[0-2])", r"(?:0[1-9]|[12]\d|3[01])"
# Seconds (the group), milliseconds, microseconds or nanoseconds, from 1973 to 2286.
UNIX_TIME_PATTERN = r"([1-9]\d{8,9})(?:\d{3}){0,3}(?:\.\d*)?"
UNIX_TIME_FORMAT = "%s"
TIME_OF_DAY_PATTERN = (
    r"(?i)(?:(\d{1,2})(?:[:.h]?(\d\d)(?:[:.]?(\d\d)(?:[.,]\d+)?)?|h)? *(?:([ap])\.?m\.?)?)?"
    r" *\(?(z|utc|mes?z|[a-z]{2,4}t)?\)?(?:([+-])(\d{1,2}):?(\d\d)?)?"
)
ZONE_PATTERN = r"Z|UTC|MES?Z|[A-Z]{2,4}T|[+-]\d\d:?\d\d"
MAX_OFFSET_COUNT = 4  # more distinct offsets are the ends of ranges, like 08:00-09:00
TIME_FORMAT_REMEDY = "Set data.time_format, as in '%d/%m/%Y %H:%M'."


class ParsedTimes(NamedTuple):
    days: np.ndarray  # since 1970
    day_seconds: np.ndarray  # since midnight; SECONDS_PER_DAY for 24:00
    utc_offsets: np.ndarray  # float seconds ahead of UTC; NaN for a timestamp without an offset

    def to_timestamps(self) -> Timestamps:
        return Timestamps(self.days * SECONDS_PER_DAY + self.day_seconds, self.utc_offsets)


def looks_like_timestamp(cell: str, allow_numeric: bool = False) -> bool:
    """Detect a date. With `allow_numeric`, also a number that may be an id, such as 20240101."""
    numeric_pattern = rf"{COMPACT_DATE_PATTERN}|{UNIX_TIME_PATTERN}$"
    return bool(re.match(DATE_PATTERN, cell) or (allow_numeric and re.match(numeric_pattern, cell)))


def looks_like_recent_timestamp(cell: str) -> bool:
    """Detect a compact date up to 2099 or a Unix time of 2001 to 2033; few ids resemble these."""
    pattern = rf"(19|20)\d\d{MONTH_PATTERN}{DAY_PATTERN}|1\d{{9}}(\d{{3}})?$"
    return bool(re.match(pattern, cell))


def format_timestamps(times: np.ndarray | pd.DatetimeIndex | pa.Array) -> pa.Array:
    return pc.fill_null(pa.array(times).cast(pa.string()), "")


def convert_to_iso(texts: pa.Array, time_format: str, locate_row: RowLocator) -> pa.Array:
    """Convert `texts` from `time_format` to ISO 8601. Blank and ISO values are unchanged.

    A final offset or zone abbreviation and the hour 24 are kept, which pandas would not do.
    """
    local_format, zone_count = re.subn(r" ?%[zZ]$", "", time_format)
    parts = pc.extract_regex(texts, rf"(?s)^(?P<time>.*?) ?(?P<zone>{ZONE_PATTERN * zone_count})$")
    local_texts, zones = (pc.fill_null(part, "") for part in parts.flatten())

    def parse_cells(cell_format: str) -> pa.Array:
        if cell_format == UNIX_TIME_FORMAT:  # which pandas does not support
            return _parse_unix_times(texts).cast(pa.string())
        try:
            times = pd.to_datetime(
                local_texts.to_pandas(),
                format=cell_format,
                errors="coerce",
                utc="%z" in cell_format,
            )
        except (ValueError, re.error) as error:
            raise UserError(f"data.time_format: {error}.") from error
        return pa.array(times).cast(pa.string())

    iso_texts = parse_cells(local_format)
    if "%H" in local_format:  # first, since pandas may read 2400 as 2:40
        end_of_day = pc.replace_substring(
            parse_cells(local_format.replace("%H", "24")), " 00:00:00", " 24:00:00"
        )
        iso_texts = pc.if_else(
            pc.fill_null(pc.match_substring(end_of_day, " 24:"), False), end_of_day, iso_texts
        )
    iso_texts = pc.utf8_rtrim_whitespace(pc.binary_join_element_wise(iso_texts, zones, " "))
    is_unchanged = pc.match_substring_regex(texts, r"^$|^\d{4}-\d\d-\d\d")
    iso_texts = pc.coalesce(iso_texts, pc.if_else(is_unchanged, texts, None))
    if (index := pc.index(iso_texts.is_null(), True).as_py()) >= 0:
        raise locate_row(index).create_error(
            f"has the time {texts[index].as_py()!r}, which does not fit data.time_format "
            f"({time_format})."
        )
    return iso_texts


def parse_timestamps(
    texts: pa.Array,
    locate_row: RowLocator,
    file_indices: np.ndarray | int = 0,
    zone: str | None = None,
    date_order: str | None = None,
    remedy: str | None = None,
) -> ParsedTimes:
    """Parse all timestamps of a source together, since any one may determine the format.

    Args:
        texts: The timestamps, none of them blank.
        locate_row: Maps an index in `texts` to its file and row.
        file_indices: The file of each timestamp.
        zone: Determines the meaning of a zone abbreviation.
        date_order: The value of data.date_order.
        remedy: The advice in an error message, if the settings for readings do not apply.

    Raises:
        InputFileError: A timestamp is invalid, or the order of day, month and year is ambiguous.
    """
    with suppress(pa.ArrowInvalid):
        return _parse_local_iso_times(texts)
    if _are_unix_times(texts):
        texts = format_timestamps(_parse_unix_times(texts))
    dates, times = (pc.fill_null(part, "").dictionary_encode() for part in _split_dates(texts))
    date_count, time_codes = len(dates.dictionary), times.indices.to_numpy()
    date_codes, pairs = pd.factorize(
        np.multiply(file_indices, date_count, dtype=np.int64) + dates.indices.to_numpy()
    )

    def locate_code(codes: np.ndarray, code: int) -> RowReference:
        return locate_row(np.argmax(codes == code).item())

    days = DateTable(
        dates.dictionary.to_numpy(False)[pairs % date_count],
        pairs // date_count,
        partial(locate_code, date_codes),
        remedy,
    ).parse_days(date_order)[date_codes]
    _validate_abbreviations(times.dictionary, zone, partial(locate_code, time_codes))
    seconds, offsets = _parse_times(times.dictionary, zone)
    if len(np.unique(offsets)) > MAX_OFFSET_COUNT:
        seconds[~np.isnan(offsets)] = np.nan
    if len(invalid_indices := np.flatnonzero(np.isnan(days + seconds[time_codes]))):
        index = invalid_indices[0]
        raise locate_row(index).create_error(
            f"has {texts[index].as_py()!r} where a time should be. "
            f"{remedy or TIME_FORMAT_REMEDY} Or correct that row."
        )
    return ParsedTimes(
        days.astype(np.int64), seconds[time_codes].astype(np.int64), offsets[time_codes]
    )


def _parse_local_iso_times(texts: pa.Array) -> ParsedTimes:
    """Parse the most common format in one kernel: ISO 8601 without an offset.

    Raises:
        pa.ArrowInvalid: A text has another format, or is outside the range of pandas.
    """
    texts[:1].cast(pa.timestamp("ns"))  # a failing cast is slow, since it visits every text
    nanoseconds = texts.cast(pa.timestamp("ns")).to_numpy().view(np.int64)
    days, day_seconds = np.divmod(nanoseconds // 10**9, SECONDS_PER_DAY)
    return ParsedTimes(days, day_seconds, np.full(len(texts), np.nan))


def _split_dates(texts: pa.Array) -> list[pa.Array]:
    """Return the dates and the times of day, with null where a text has no date."""
    if pc.all(pc.match_substring_regex(texts, r"^\d{4}-\d\d-\d\d[T ]\d.*$")).as_py():
        slices = (0, 10), (11, 2**31 - 1)  # they are faster than capturing groups
        return [pc.utf8_slice_codeunits(texts, *bounds) for bounds in slices]
    date_pattern = rf"{DATE_PATTERN}|{COMPACT_DATE_PATTERN}|\d{{6}}\b"
    pattern = rf"^(?P<date>{date_pattern})(?:[Tt_, ]|at|- )*(?P<time>.*)$"
    return pc.extract_regex(texts, pattern).flatten()


def _are_unix_times(texts: pa.Array) -> bool:
    """Distinguish Unix times from compact dates such as 2024010112.

    The majority decides, so that an invalid compact date is reported, and does not turn the others
    into Unix times. Regular Unix times over two hours or more never have a majority of dates.
    """
    for sample in (texts[:1], texts):
        if not pc.all(pc.match_substring_regex(sample, rf"^{UNIX_TIME_PATTERN}( Z)?$")).as_py():
            return False
    month_and_day = f"{MONTH_PATTERN}{DAY_PATTERN}|{DAY_PATTERN}{MONTH_PATTERN}"
    is_date = pc.match_substring_regex(texts, f"^{COMPACT_YEAR_PATTERN}({month_and_day})")
    return pc.mean(is_date).as_py() < 0.5


def _parse_unix_times(texts: pa.Array) -> pa.Array:
    """Return UTC timestamps, with null for other text. data.utc adds the suffix Z."""
    pattern = rf"^{UNIX_TIME_PATTERN}( Z)?$"
    seconds = pc.replace_substring_regex(texts, pattern, r"\1")
    seconds = pc.if_else(pc.match_substring_regex(texts, pattern), seconds, None)
    return seconds.cast(pa.int64()).cast(pa.timestamp("s", "UTC"))


def _parse_time(text: str, zone: str | None) -> tuple[float, float]:
    """Return the seconds since midnight (NaN if invalid) and the UTC offset (NaN if absent)."""
    if not (match := re.fullmatch(TIME_OF_DAY_PATTERN, text)):
        return np.nan, np.nan
    hour, minute, second, offset_hours, offset_minutes = (
        int(match[group] or 0) for group in (1, 2, 3, 7, 8)
    )
    if match[4]:
        hour = hour % 12 + 12 * (match[4].lower() == "p")
    seconds = 3600 * hour + 60 * minute + second
    offset: float = (3600 * offset_hours + 60 * offset_minutes) * (-1 if match[6] == "-" else 1)
    is_valid = seconds <= SECONDS_PER_DAY and max(minute, second) < 60 and offset_hours <= 14
    if not match[6]:
        offset = (
            get_abbreviation_offsets(zone).get(match[5].upper(), np.nan) if match[5] else np.nan
        )
        is_valid &= not (match[5] and np.isnan(offset))
    return seconds if is_valid else np.nan, offset


def _parse_times(texts: pa.Array, zone: str | None) -> np.ndarray:
    """Return [2, texts]: the results of `_parse_time`. Arrow splits the most common form."""
    is_plain = pc.match_substring_regex(texts, r"^([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?$")
    result, plain_texts = np.full((2, len(texts)), np.nan), texts.filter(is_plain)
    result[0, is_plain.to_numpy(False)] = sum(
        unit * pc.utf8_slice_codeunits(plain_texts, start, start + 2).cast(pa.int32()).to_numpy()
        for unit, start in ((3600, 0), (60, 3), (1, 6))
    )
    other_texts = texts.filter(pc.invert(is_plain)).to_pylist()
    result[:, ~is_plain.to_numpy(False)] = np.reshape(
        [_parse_time(text, zone) for text in other_texts], (-1, 2)
    ).T
    return result


def _validate_abbreviations(times: pa.Array, zone: str | None, locate_row: RowLocator) -> None:
    """Reject an unknown abbreviation, and one that several zones use unless `zone` is set."""
    names = pc.extract_regex(times, r"\d.* \(?(?P<name>[A-Z]{2,4}T)\)?$").flatten()[0]
    distinct_names = set(names.unique().drop_null().to_pylist())
    for name in sorted(distinct_names):
        is_ambiguous = (
            name in AMBIGUOUS_ABBREVIATIONS and name.replace("S", "D") not in distinct_names
        )
        if name not in get_abbreviation_offsets(zone) or (is_ambiguous and not zone):
            raise locate_row(pc.index(names, name).as_py()).create_error(
                f"has the abbreviation {name}, which does not identify a time zone. "
                "Set data.timezone to a zone that uses it, named like America/Chicago."
            )
