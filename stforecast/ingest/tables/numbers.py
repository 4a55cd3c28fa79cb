"""Parsing of numbers with a decimal point or comma, and with thousands separators."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stforecast.ingest.row_reference import RowLocator

NULL_TOKENS = (
    "",
    "-",
    "--",
    "?",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "none",
    "null",
    "<na>",
    "no data",
    r"\n",
)
GROUPING_SPACES = "[ '\u00a0\u202f\u2019]"  # between thousands
PLAIN_PATTERN = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[iI]nf(inity)?)$"
# {0} is the thousands separator, and {1} is the decimal mark.
GROUPED_TEMPLATE = r"^[+-]?[1-9]\d{{0,2}}([{0}]\d{{3}})+([{1}]\d*)?$"
OTHER_MARK = {".": ",", ",": "."}


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(rf"[+-]?[.,]?\d([\d.,]|{GROUPING_SPACES})*([eE][+-]?\d+)?%?", cell))


def has_unambiguous_decimal_point(cell: str) -> bool:
    return "." in cell and not re.match(GROUPED_TEMPLATE.format(".", ","), cell)


def parse_numbers(
    cells: pa.Array,
    locate_row: RowLocator,
    null_tokens: Sequence[str] = NULL_TOKENS,
    decimal: str | None = ".",
    separator: str = ",",
) -> np.ndarray:
    """Parse trimmed `cells` to float64, with NaN for `null_tokens`.

    `decimal` applies only if the cells do not determine the decimal mark.

    Raises:
        InputFileError: A cell is not a number, or the decimal mark is ambiguous.
    """
    is_blank = pc.is_in(pc.utf8_lower(cells), pa.array(null_tokens))
    texts = pc.replace_substring_regex(cells, rf"{GROUPING_SPACES}(\d{{3}})| ?%$", r"\1")
    texts = pc.if_else(is_blank, None, pc.replace_substring(texts, "\u2212", "-"))
    decimal = _infer_decimal_mark(texts, locate_row, decimal, separator)
    is_grouped = pc.match_substring_regex(
        texts, GROUPED_TEMPLATE.format(OTHER_MARK[decimal], decimal)
    )
    texts = pc.replace_substring(texts, OTHER_MARK[decimal], "_")
    texts = pc.if_else(is_grouped, pc.replace_substring(texts, "_", ""), texts)
    texts = pc.replace_substring(texts, decimal, ".")
    if (
        invalid_index := pc.index(pc.match_substring_regex(texts, PLAIN_PATTERN), False).as_py()
    ) >= 0:
        raise locate_row(invalid_index).create_error(
            f"has {cells[invalid_index].as_py()!r} where a number should be. Write it like "
            f"1234{decimal}5, or leave the cell blank."
        )
    return pc.utf8_ltrim(texts, "+").cast(pa.float64()).to_numpy(zero_copy_only=False)


def _infer_decimal_mark(
    texts: pa.Array, locate_row: RowLocator, configured_mark: str | None, separator: str
) -> str:
    """Return the mark that most often occurs where it cannot be a thousands separator."""

    def count_matches(pattern: str) -> int:
        return pc.sum(pc.match_substring_regex(texts, pattern)).as_py() or 0

    evidence = {
        mark: count_matches(rf"^[\d.,+-]*[{mark}]\d*([eE].*)?$")
        - count_matches(GROUPED_TEMPLATE.format(mark, " "))
        for mark in OTHER_MARK
    }
    if any(evidence.values()):
        return max(evidence, key=evidence.__getitem__)
    for mark in OTHER_MARK:
        if count_matches(rf"[{mark}]\d{{3}}[{mark}]"):
            return OTHER_MARK[mark]
    # In a comma-separated file, 1.234 has three decimals, unless there are integers such as 567.
    if not configured_mark and (
        count_matches(",")
        or (count_matches(r"\.") and (separator != "," or count_matches(r"^[^.]*$")))
    ):
        index = pc.index(pc.match_substring_regex(texts, "[.,]"), True).as_py()
        raise locate_row(index).create_error(
            f"has {texts[index].as_py()!r}, and no number shows whether that mark groups "
            "thousands or starts decimals. Set data.decimal to '.' or ','."
        )
    return configured_mark or "."
