"""The server's incremental reading gives the panel of a full parse."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from stforecast.errors import InputFileError
from stforecast.ingest import read_data
from stforecast.ingest.assembly.axis import Span
from stforecast.ingest.settings import DataSettings
from stforecast.serving import splicing
from stforecast.serving.source import ReadingsSource
from stforecast.serving.source_file import parse_source_file
from stforecast.storage import open_store

SPAN = Span(timedelta(days=8))


def generate_lines(layout):
    """Return a header, and the text of each hour up to a day after daylight saving time ends."""
    times = pd.date_range("2024-07-01", "2024-10-28", freq="h", tz="Europe/Paris")
    counts = np.random.default_rng(0).poisson(300, (len(times), 3))
    rows = zip(times.strftime("%d/%m/%Y %H:%M"), counts, strict=True)
    if layout == "wide":
        return "time,a,b,c\n", [f"{time},{a},{b},{c}\n" for time, (a, b, c) in rows]
    texts = [f"{time},a,{a}\n{time},b,{b}\n{time},c,{c}\n" for time, (a, b, c) in rows]
    return "time,sensor,flow\n", texts


def assert_equals_full_parse(source, settings, span=SPAN):
    source.poll()
    data, expected = source.read_span(span, settings), read_data(settings, None, span).panel
    assert (data.panel.timeline, data.panel.locations) == (expected.timeline, expected.locations)
    np.testing.assert_array_equal(data.panel.values, expected.values)
    np.testing.assert_array_equal(data.panel.observed, expected.observed)
    source.discard_old_rows(data, span, settings)


@pytest.mark.parametrize("layout", ["long", "wide"])
def test_growing_file_equals_a_full_parse(layout, tmp_path):
    (header, hours), path = generate_lines(layout), tmp_path / "readings.csv"
    path.write_text(header + "".join(hours[:-26]))
    settings = DataSettings(readings=str(path), timezone="Europe/Paris")
    source = ReadingsSource(settings, open_store(str(tmp_path / "out")))
    for stop in (-26, -23, -22, -21, None):  # across the repeated hour
        path.write_text(header + "".join(hours[:stop]))
        assert_equals_full_parse(source, settings)
    assert_equals_full_parse(source, settings, Span(timedelta(days=30)))

    hours[-50] = hours[-50].replace(",3", ",4")  # a correction of the same length
    path.write_text(header + "".join(hours))
    assert_equals_full_parse(source, settings)
    path.write_text(header + "".join(hours[:-999]))
    assert_equals_full_parse(source, settings)


def test_only_complete_appended_lines_are_parsed(tmp_path):
    (header, hours), path = generate_lines("long"), tmp_path / "readings.csv"
    path.write_text(text := header + "".join(hours[:-1]))
    settings = DataSettings(readings=str(path))
    first = parse_source_file(str(path), "1", settings, None)
    path.write_text(text + hours[-1][:-2])
    second = parse_source_file(str(path), "2", settings, first)
    path.write_text(text + hours[-1])
    third = parse_source_file(str(path), "3", settings, second)
    assert third.parts[0] is first.parts[0]
    assert [part.value_count for part in third.parts[1:]] == [2, 1]
    assert third.parts[2].load().first_row_number == 1 + 3 * len(hours)


def test_daily_files_equal_a_full_parse(tmp_path):
    header, hours = generate_lines("long")
    settings = DataSettings(readings=f"{tmp_path}/*.csv", timezone="Europe/Paris")
    source = ReadingsSource(settings, open_store(str(tmp_path / "out")))
    for day in range(20):
        (tmp_path / f"{day}.csv").write_text(header + "".join(hours[24 * day :][:24]))
        if day >= 17:
            assert_equals_full_parse(source, settings)
    (tmp_path / "19.csv").unlink()
    assert_equals_full_parse(source, settings)


def start_daily_source(directory):
    """Return a source of 20 daily files, and a function that writes a further day."""
    header, hours = generate_lines("long")

    def write_day(day, extra_row=""):
        text = header + "".join(hours[24 * day :][:24]) + extra_row
        (directory / f"{day}.csv").write_text(text)

    for day in range(20):
        write_day(day)
    settings = DataSettings(readings=f"{directory}/*.csv", timezone="Europe/Paris")
    return ReadingsSource(settings, open_store(str(directory / "out"))), settings, write_day


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("time", ["banana", "20/07/2024 03:17", "20/07/2124 03:00"])
def test_new_file_with_an_invalid_time_is_skipped_until_it_changes(tmp_path, time, is_running):
    source, settings, write_day = start_daily_source(tmp_path)
    if is_running:
        assert_equals_full_parse(source, settings)
    (path := tmp_path / "extra.csv").write_text(f"time,sensor,flow\n{time},a,5\n")
    for day in (20, 21):
        write_day(day)
        source.poll()
        data = source.read_span(SPAN, settings)
        source.discard_old_rows(data, SPAN, settings)
        assert data.panel.timeline.get_timestamps(np.array([len(data.panel) - 1])).day == day + 1
        assert list(source.file_errors) == [str(path)] and "row 2" in source.file_errors[str(path)]
    path.write_text("time,sensor,flow\n23/07/2024 00:00,a,5\n")
    assert_equals_full_parse(source, settings)
    assert not source.file_errors


@pytest.mark.parametrize(
    "days, row",
    [([19], "banana,a,5\n"), (range(20, 24), "banana,a,5\n"), ([20], "20/07/2024 03:00,a,1\n")],
    ids=["accepted file", "many new files", "conflict"],
)
def test_other_assembly_errors_skip_no_file(tmp_path, days, row):
    source, settings, write_day = start_daily_source(tmp_path)
    assert_equals_full_parse(source, settings)
    for day in days:
        write_day(day, row)
    source.poll()
    with pytest.raises(InputFileError):
        source.read_span(SPAN, settings)
    assert not source.file_errors
    for day in days:
        write_day(day)
    assert_equals_full_parse(source, settings)


def test_spliced_panel_equals_a_full_assembly(tmp_path, monkeypatch):
    times = pd.date_range("2024-03-01", periods=24 * 20, freq="h")
    wide = pd.DataFrame(np.random.default_rng(0).poisson(99, (len(times), 4)), times, [*"abcd"])
    rows = wide.rename_axis(index="time", columns="sensor").stack().rename("flow").reset_index()
    rows = rows.sample(frac=0.7, random_state=0).sort_index()
    # Sensor c falls silent and later leaves the span, and sensor d appears late.
    rows = rows[(rows.sensor != "c") | (rows.time < "2024-03-08")]
    rows = rows[(rows.sensor != "d") | (rows.time >= "2024-03-18")]
    spans, assemble_panel = [], splicing.assemble_panel
    monkeypatch.setattr(
        splicing, "assemble_panel", lambda *x: spans.append(x[2]) or assemble_panel(*x)
    )
    settings = DataSettings(readings=f"{tmp_path}/*.parquet", interval="1h")
    source, start = ReadingsSource(settings, open_store(str(tmp_path / "out"))), times[0]
    for index, stop in enumerate(times[24 * 12 :: 17]):
        batch = rows[rows.time.between(start, stop, inclusive="left")]
        batch.to_parquet(tmp_path / f"{index}.parquet", index=False)
        assert_equals_full_parse(source, settings)
        start = stop
    assert 3 <= spans.count(SPAN) < index
