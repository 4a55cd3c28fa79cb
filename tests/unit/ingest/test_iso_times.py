"""Plain ISO timestamps have a faster parser, which must agree with the general one."""

import numpy as np
import pyarrow as pa
import pytest

from stforecast.errors import InputFileError
from stforecast.ingest.row_reference import RowReference
from stforecast.ingest.times.parsing import parse_timestamps

OTHER_FORMAT = "1 Jan 2024 00:00"  # selects the general parser for all texts


def parse_texts(*texts):
    return parse_timestamps(pa.array(texts), lambda index: RowReference("a.csv", index + 1))


@pytest.mark.parametrize("unit", ["D", "h", "m", "s", "ms", "ns"])
@pytest.mark.parametrize("separator", ["T", " "])
def test_both_parsers_give_the_written_times(unit, separator):
    nanoseconds = np.random.default_rng(0).integers(-(2**61), 2**62, 200)
    times = nanoseconds.astype("datetime64[ns]").astype(f"datetime64[{unit}]")
    texts = [str(time).replace("T", separator) for time in times]
    for parsed in (parse_texts(*texts), parse_texts(*texts, OTHER_FORMAT)):
        local_seconds, offsets = parsed.to_timestamps()
        np.testing.assert_array_equal(local_seconds[:200], times.astype("datetime64[s]").view(int))
        assert np.isnan(offsets).all() and parsed.day_seconds.min() >= 0


@pytest.mark.parametrize(
    "text, day_seconds, offset",
    [("24:00", 86_400, np.nan), ("08:00:01,5", 28_801, np.nan), ("08:00+01:00", 28_800, 3600)],
)
def test_a_later_text_may_need_the_general_parser(text, day_seconds, offset):
    parsed = parse_texts("1970-01-02 07:00", f"1970-01-02 {text}")
    np.testing.assert_equal([array[1] for array in parsed], [1, day_seconds, offset])


@pytest.mark.parametrize("text", ["2023-02-29 00:00", "2024-01-01 25:00", "2024-01-01 00:60"])
def test_an_impossible_time_is_reported_with_its_row(text):
    with pytest.raises(InputFileError, match=f"row 2, has '{text}' where a time should be"):
        parse_texts("2024-01-01 00:00", text)
