"""An error in one input file identifies that file, so that the nightly job can skip it."""

import pytest

from stforecast.errors import InputFileError
from tests.support import read_panel, write_text

HEADER = "time,sensor,flow\n"
VALID_CSV = HEADER + "".join(f"2024-01-01 {hour:02}:00,a,1\n" for hour in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            HEADER + "2024-01-01 12:00,a,many\n2024-01-01 13:00,a,1\n",
            "row 2, column 'flow', has 'many'",
        ),
        (HEADER + "2024-01-01 12:00,,1\n", "no location"),
        (HEADER + "2024-13-01 12:00,a,1\n", "where a time"),
        (HEADER + "2024-01-01 12:07,a,1\n", "between the steps"),
        (HEADER + "1970-01-01 12:00,a,1\n", "more than 300 days"),
        (HEADER + "2024-01-01 11:00,a,2\n", "data.duplicates"),
        ("time,sensor,speed\n2024-01-01 12:00,a,1\n", "has the channels"),
    ],
)
def test_error_identifies_invalid_readings_file(text, message, tmp_path):
    valid_path = write_text(tmp_path / "valid.csv", VALID_CSV)
    invalid_path = write_text(tmp_path / "invalid.csv", text)
    with pytest.raises(InputFileError, match=message) as caught:
        read_panel([valid_path, invalid_path])
    assert caught.value.path == invalid_path
    assert str(caught.value).startswith(f"data.readings: {invalid_path}")


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("graph", "from,to,cost\na,b,-1\n"),
        ("locations", "id,lat,lon\na,100,0\n"),
        ("holidays", "2024-01-01\n2024-02-30\n"),
        ("weather", "time,rain\n2024-01-01 00:00,1\n2024-01-01 99:00,1\n"),
    ],
)
def test_error_identifies_invalid_auxiliary_file(key, text, tmp_path):
    invalid_path = write_text(tmp_path / "invalid.csv", text)
    with pytest.raises(InputFileError) as caught:
        read_panel(write_text(tmp_path / "valid.csv", VALID_CSV), **{key: invalid_path})
    assert (caught.value.path, caught.value.label) == (invalid_path, f"data.{key}: {invalid_path}")
