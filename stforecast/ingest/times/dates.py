"""Parsing of dates, whose order of day, month and year may differ between files."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from stforecast.ingest.ambiguity import format_choices
from stforecast.ingest.row_reference import RowLocator

PIVOT_YEAR = 69  # two-digit years are 1969 to 2068, as with strptime's %y
ORDER_NAMES = {"dmy": "day", "mdy": "month", "ymd": "year"}
FIELDS_PATTERN = r"(?<![\w/.-])(\d{1,2})([-/.])(\d{1,2})[-/.](\d{1,4})$"
ISO_PATTERN = r"\d{4}-\d\d-\d\d"
SIX_DIGITS_PATTERN = r"^(\d\d)(\d\d)(\d\d)$"


class DateTable(NamedTuple):
    """The distinct dates of each file."""

    texts: np.ndarray
    file_indices: np.ndarray
    locate_row: RowLocator
    remedy: str | None  # replaces the choices of data.date_order, for other files than readings

    def parse_days(self, order: str | None) -> np.ndarray:
        """Return days since 1970, with NaN for an invalid date.

        Raises:
            InputFileError: `order` is None, and the dates do not determine it.
        """
        codes, distinct_texts = pd.factorize(self.texts)
        if all(re.fullmatch(ISO_PATTERN, text) for text in distinct_texts):
            return _parse_dates(distinct_texts)[codes]
        cells = pd.Series(distinct_texts, dtype=object).str.replace(r"\. +(?=\d)", ".", regex=True)
        has_six_digits = cells.str.match(SIX_DIGITS_PATTERN).any()
        cells = cells.str.replace(SIX_DIGITS_PATTERN, r"\1/\2/\3", regex=True)
        fields = cells.str.extract(FIELDS_PATTERN)
        if fields[0].isna().all():
            return _convert_to_days(cells, fields, "dmy")[codes]
        days = {name: _convert_to_days(cells, fields, name)[codes] for name in ORDER_NAMES}
        if order == "ymd":
            return days[order]
        if order:
            is_open = np.abs(days["dmy"] - days["mdy"]) > 0
            self._validate_fit(
                days[order], days["mdy" if order == "dmy" else "dmy"], is_open, order, min_lead=2
            )
            return days[order]
        first, last = (fields[group].astype(float) for group in (0, 3))
        if has_six_digits:
            valid_orders = [name for name in days if not np.isnan(days[name]).any()]
            consecutive_orders = [name for name in valid_orders if _are_consecutive(days[name])]
            if (valid_orders := consecutive_orders or valid_orders)[1:]:
                raise self._create_error(
                    0, "whose order of day, month and year is unknown", valid_orders
                )
            return days[(valid_orders or ["ymd"])[0]]
        if last.max() < 100 and last.nunique() > max(3, first.nunique()):
            raise self._create_error(
                int(np.nanargmax(last.to_numpy()[codes])), "whose year may come first", list(days)
            )
        days["mdy"][(fields[1] == ".").to_numpy()[codes]] = np.nan  # dots mean day first
        return self._select_by_file(days["dmy"], days["mdy"])

    def _select_by_file(self, day_first: np.ndarray, month_first: np.ndarray) -> np.ndarray:
        """Use the order that a file shows, or else that of the other files if it is plausible."""
        files = self.file_indices
        needs_day = np.isnan(month_first) & ~np.isnan(day_first)
        needs_month = np.isnan(day_first) & ~np.isnan(month_first)
        is_day_first, is_month_first = (
            np.isin(files, files[flags]) for flags in (needs_day, needs_month)
        )
        if (is_mixed := is_day_first & is_month_first).any():
            in_file = files == files[is_mixed.argmax()]
            rare, common = sorted((needs_day & in_file, needs_month & in_file), key=np.sum)
            raise self.locate_row(int(rare.argmax())).create_error(
                f"has the date {self.texts[rare.argmax()]}, and another row "
                f"{self.texts[common.argmax()]}: one has the day first, and one the month. Write "
                "all dates in one order."
            )
        is_open = ~is_day_first & ~is_month_first & (np.abs(day_first - month_first) > 0)
        if is_open.any() and not (needs_day | needs_month).any():
            problem = "and no date shows whether the day or the month comes first"
            raise self._create_error(int(is_open.argmax()), problem, ["dmy", "mdy"])
        prefers_month = needs_month.sum() > needs_day.sum()
        uses_month = is_month_first | (prefers_month & ~is_day_first)
        days, swapped = np.where(uses_month, [month_first, day_first], [day_first, month_first])
        has_both_orders = needs_day.any() and needs_month.any()
        self._validate_fit(
            days, swapped, is_open, "mdy" if prefers_month else "dmy", min_lead=1 - has_both_orders
        )
        return days

    def _validate_fit(
        self, days: np.ndarray, swapped: np.ndarray, is_open: np.ndarray, order: str, min_lead: int
    ) -> None:
        """Reject a file with `is_open` dates whose `swapped` days fit better by `min_lead`."""
        files, counts = self.file_indices, np.unique(days, return_counts=True)[1]
        if files.min() == files.max() or (min_lead and not _are_consecutive(days[~np.isnan(days)])):
            return
        for file in np.unique(files[is_open]):
            rows, other_days = (files == file) & ~np.isnan(days), days[files != file]
            if np.isnan(swapped[rows]).any():
                continue  # the file shows its order
            fit, swapped_fit = (
                _rate_fit(option[rows], other_days, np.median(counts) == 1)
                for option in (days, swapped)
            )
            if swapped_fit - fit >= min_lead:
                index, other = int((is_open & rows).argmax()), "month" if order == "dmy" else "day"
                raise self.locate_row(index).create_error(
                    f"has the date {self.texts[index]}, which fits the other files with the "
                    f"{other} first, although they have the {ORDER_NAMES[order]} first. Write this "
                    "file's dates like 2024-01-31."
                )

    def _create_error(self, index: int, problem: str, orders: list[str]) -> Exception:
        choices = {
            f"if the {ORDER_NAMES[order]} comes first": {"date_order": order} for order in orders
        }
        remedy = f"Set data.time_format or the order. {format_choices(choices)}"
        return self.locate_row(index).create_error(
            f"has the date {self.texts[index]}, {problem}. {self.remedy or remedy}"
        )


def _are_consecutive(days: np.ndarray) -> bool:
    gaps = np.diff(np.unique(days))
    return len(gaps) > 1 and np.median(gaps) == 1


def _rate_fit(days: np.ndarray, other_days: np.ndarray, one_file_per_day: bool) -> int:
    """Return 0 for isolated `days`, 2 if they fill a gap in `other_days`, and otherwise 1."""
    all_days = np.r_[days, other_days]
    if (
        np.isin(days - 1, all_days) | np.isin(days + 1, all_days) | np.isin(days, other_days)
    ).mean() <= 0.5:
        return 0
    is_inside = np.nanmin(other_days) < days.min() and days.max() < np.nanmax(other_days)
    return 1 + (one_file_per_day and is_inside and not np.isin(days, other_days).any())


def _convert_to_days(cells: pd.Series, fields: pd.DataFrame, order: str) -> np.ndarray:
    """Rewrite numeric dates as ISO, since pandas swaps day and month to get a valid date."""
    texts = cells.tolist()
    for index, first, _, second, last in fields.dropna().itertuples():
        parts = dict(zip(order, map(int, (first, second, last)), strict=True))
        is_valid = parts["m"] <= 12 and parts["d"] <= 31
        texts[index] = f"{_expand_year(parts['y']):04}-{parts['m']:02}-{parts['d']:02}" * is_valid
    # With a month name, pandas would choose the century from the current date.
    cells = pd.Series(texts, dtype=object).str.replace(
        r"(?<!\d)(\d\d?)\W*([A-Za-z]{3,9})\W*(\d\d)$", _expand_named_month_date, regex=True
    )
    return _parse_dates(cells.to_numpy())


def _parse_dates(texts: np.ndarray) -> np.ndarray:
    days = pd.to_datetime(texts, format="mixed", errors="coerce").to_numpy("datetime64[D]")
    return np.where(np.isnat(days), np.nan, days.astype(np.int64))


def _expand_named_month_date(match: re.Match[str]) -> str:
    """Convert 31-Dec-99 or 99-Dec-31 to 31 Dec 1999."""
    first, month, last = int(match[1]), match[2], int(match[3])
    day, year = (first, last) if first <= 31 else (last, first)
    return f"{day} {month} {_expand_year(year)}"


def _expand_year(year: int) -> int:
    return year if year > 99 else year + (1900 if year >= PIVOT_YEAR else 2000)
