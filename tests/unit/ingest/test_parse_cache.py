"""Invalidation and cleanup of the parse cache."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from stforecast.ingest import read_data
from stforecast.ingest.readings import parsed
from stforecast.ingest.settings import DataSettings
from stforecast.storage import open_store
from tests.support import write_text


class CachedSource:
    """Daily files whose only reading is the day of the month."""

    def __init__(self, directory):
        self.directory, self.parsed_paths = directory, []
        self.store = open_store(str(directory / "output"))

    def write_day(self, day, prefix="day"):
        write_text(self.directory / f"{prefix}{day}.csv", f"time,flow\n2024-01-{day:02},{day}\n")

    def read_values(self, prefix="day", **settings):
        self.parsed_paths.clear()
        settings = DataSettings(readings=f"{self.directory}/{prefix}*.csv", **settings)
        return read_data(settings, self.store).panel.values.ravel().tolist()

    def list_cache_files(self, suffix=""):
        return sorted(Path(self.store.get_url("parsed")).glob(f"*{suffix}"))


@pytest.fixture
def source(tmp_path, monkeypatch):
    source, parse_file = CachedSource(tmp_path), parsed.parse_file

    def record_parse(file, settings):
        source.parsed_paths.append(file)
        return parse_file(file, settings)

    monkeypatch.setattr(parsed, "parse_file", record_parse)
    source.write_day(1)
    source.write_day(2)
    assert source.read_values() == [1, 2]
    return source


def assert_miss_then_hit(source):
    for expected_parse_count in (2, 0):
        assert source.read_values() == [1, 2]
        assert len(source.parsed_paths) == expected_parse_count
    assert len(source.list_cache_files()) == 4


def test_parser_hash_depends_on_source_and_library_versions(tmp_path, monkeypatch):
    (tmp_path / "tables").mkdir()
    hashes = set()
    for text in ("LIMIT = 1", "LIMIT = 2"):
        write_text(tmp_path / "tables" / "numbers.py", text)
        hashes.add(parsed.compute_parser_hash(tmp_path))
    monkeypatch.setattr(parsed.pa, "__version__", "999")
    assert len(hashes | {parsed.compute_parser_hash(tmp_path)}) == 3


def test_entry_from_other_code_is_replaced(source, monkeypatch):
    monkeypatch.setattr(parsed, "PARSER_HASH", "another release")
    assert_miss_then_hit(source)


def test_entry_in_first_release_layout_is_a_miss_and_is_deleted(source):
    version = "0123456789abcdef"
    arrays = {"stamp_of": np.zeros(1, int), "values": np.full((1, 1, 1), 9.0), version: np.zeros(1)}
    metadata = {version: {"name": "old", "stamps": ["2024-01-01"], "filled": [True]}}
    for key in [path.stem for path in source.list_cache_files(".json")] + ["fedcba9876543210"]:
        source.store.write(f"parsed/{key}.json", json.dumps(metadata).encode())
        source.store.write(f"parsed/{key}.safetensors", safetensors.numpy.save(arrays))
    assert_miss_then_hit(source)


CORRUPTIONS = {
    "empty": (".json", lambda content: b""),
    "truncated": (".json", lambda content: content[:-9]),
    "binary": (".json", lambda content: b"\xff\x00\xfe"),
    "null": (".json", lambda content: b"null"),
    "list": (".json", lambda content: b"[1]"),
    "future layout": (".json", lambda content: b'{"format": 9, "checksum": {}}'),
    "changed timestamp": (".json", lambda content: content.replace(b"2024-", b"2025-")),
    "truncated rows": (".safetensors", lambda content: content[:-1]),
    "changed rows": (".safetensors", lambda content: content[:-4] + b"\x01\x02\x03\x04"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_replaced(corruption, source):
    suffix, corrupt = CORRUPTIONS[corruption]
    for path in source.list_cache_files(suffix):
        path.write_bytes(corrupt(path.read_bytes()))
    assert_miss_then_hit(source)


def test_entry_without_rows_is_replaced(source):
    for path in source.list_cache_files(".safetensors"):
        path.unlink()
    assert_miss_then_hit(source)


def test_changed_parsing_setting_is_a_miss(source):
    source.write_day(3)
    source.read_values(missing=2, interval="1d")
    assert len(source.parsed_paths) == 3


def test_cache_of_rolling_export_does_not_grow(source):
    for day in range(3, 7):
        source.write_day(day)
        (source.directory / f"day{day - 2}.csv").unlink()
        assert source.read_values() == [day - 1, day]
        assert (len(source.parsed_paths), len(source.list_cache_files())) == (1, 4)


def test_valid_entries_of_another_source_are_kept(source):
    source.write_day(5, "other")
    source.write_day(6, "other")
    assert source.read_values("other") == [5, 6]
    assert source.read_values() == [1, 2] and not source.parsed_paths


def test_entries_of_files_on_another_machine_are_kept(source):
    for day in (1, 2):
        (source.directory / f"day{day}.csv").unlink()
        source.write_day(day, "other")
    source.read_values("other")
    assert len(source.list_cache_files(".json")) == 4
