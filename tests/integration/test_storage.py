"""Stores and file access, on a directory and on S3."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import yaml

from stforecast import UserError
from stforecast.config import load_config
from stforecast.storage import find_files, open_file, open_store, read_file
from stforecast.storage.schemas import SCHEMAS
from stforecast.storage.tables import read_table, write_rows


def test_write_replaces_a_file_and_leaves_no_temporary_files(output):
    store = open_store(output)
    assert store.read("a/b") is None and store.list_names("a") == []
    store.write("a/b", b"old")
    store.write("a/b", memoryview(b"new"))
    assert store.read("a/b") == read_file(f"{output}/a/b") == b"new"
    with store.create_probe_file() as key:
        assert store.exists(key)
    assert store.list_names("") == ["b"]


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    store = open_store(str(tmp_path))
    store.write("file", b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        store.write("file", b"new")
    assert store.read("file") == b"old" and store.list_names("") == ["file"]


def test_streamed_write_is_atomic(output):
    def write_then_fail(file):
        file.write(b"half")
        file.flush()
        assert store.read("stream") is None
        raise OSError(28, "No space left on device")

    store, part = open_store(output), bytes(range(256)) * 2**16  # three need a multipart upload
    with pytest.raises(UserError, match="No space left"):
        store.write("stream", write_then_fail)
    assert store.list_names("") == []
    store.write("stream", lambda file: file.writelines([part] * 3))
    assert store.read("stream") == store.get_local_path("stream").read_bytes() == part * 3


def test_local_path_is_cached_after_one_download(bucket, s3):
    store = open_store(bucket)
    store.write("snapshots/once", b"content")
    path = store.get_local_path("snapshots/once")
    s3.rm_file(store.get_url("snapshots/once"))
    assert store.get_local_path("snapshots/once") == path and path.read_bytes() == b"content"


def test_tables_have_one_schema_and_one_file_per_key(output):
    store = open_store(output)
    for key, row in [("a", {"mape": None}), ("b", {"mape": 1.0}), ("b", {"mape": 2.0})]:
        write_rows(store, "metrics", key, [{"run": key, **row}])
    assert read_table(store, "metrics").schema == SCHEMAS["metrics"]
    frame = pd.read_parquet(f"{output}/tables/metrics")
    assert frame.run.tolist() == ["a", "b"] and frame.mape.fillna(-1).tolist() == [-1, 2]


def test_wildcards_in_output_are_literal(tmp_path):
    store = open_store(str(tmp_path / "city [2024] *"))
    write_rows(store, "runs", "a", [{"run": "a"}])
    assert read_table(store, "runs")["run"].to_pylist() == ["a"]


def test_missing_bucket_is_reported_and_not_created(s3):
    with pytest.raises(UserError, match=r"s3://no-such-bucket/x .*bucket does not exist"):
        open_store("s3://no-such-bucket/x").write("file", b"")
    assert not s3.exists("no-such-bucket")


def test_exactly_one_concurrent_compare_and_swap_succeeds(output):
    store = open_store(output)
    for _ in range(3):
        _, version = store.read_versioned("pointer")
        with ThreadPoolExecutor(8) as pool:
            contents = [f"{version} {n}".encode() for n in range(8)]
            succeeded = list(
                pool.map(store.compare_and_swap, ["pointer"] * 8, contents, [version] * 8)
            )
        assert sum(succeeded) == 1 and store.read("pointer") == contents[succeeded.index(True)]


def test_patterns_match_the_same_files_on_disk_and_on_s3(output):
    store = open_store(output)
    keys = ["a.csv", "ab.csv", "a[1].csv", "x/a.csv", "x/y/a.csv", "x/y/a.txt", "xa.csv"]
    for key in keys:
        store.write(f"in/{key}", b"")
    expected_matches = {
        "*.csv": ["a.csv", "a[1].csv", "ab.csv", "xa.csv"],
        "a?.csv": ["ab.csv"],
        "a[1].*": ["a[1].csv"],
        "*/a.csv": ["x/a.csv"],
        "**/a.csv": ["a.csv", "x/a.csv", "x/y/a.csv"],
        "x/**": ["x/a.csv", "x/y/a.csv", "x/y/a.txt"],
        "none/*": [],
    }
    for pattern, expected in expected_matches.items():
        actual = sorted(find_files(f"{output}/in/{pattern}"))
        assert actual == [f"{output}/in/{key}" for key in expected], pattern


def test_an_empty_file_exists_and_can_be_opened(output):
    store = open_store(output)
    store.write("empty", b"")
    assert store.exists("empty") and open_file(store.get_url("empty")).read() == b""


def test_cache_works_without_getuid(bucket, tmp_path, monkeypatch):
    store = open_store(bucket)
    store.write("snapshots/windows", b"content")
    monkeypatch.delenv("STFORECAST_CACHE")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delattr(os, "getuid")
    path = store.get_local_path("snapshots/windows")
    assert path.is_relative_to(tmp_path) and path.read_bytes() == b"content"


def test_paths_in_a_config_on_s3_are_relative_to_its_prefix(config, bucket):
    config["data"]["readings"] = "../counts.npz"
    open_store(bucket).write("configs/city.yaml", yaml.safe_dump(config).encode())
    loaded = load_config(f"{bucket}/configs/city.yaml")
    assert (loaded.name, loaded.data.readings) == ("city", (f"{bucket}/counts.npz",))
