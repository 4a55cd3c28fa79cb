"""Chunked snapshots on the local and the S3 store. All readings are simulated."""

import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import compress

import numpy as np
import pytest

from stforecast.data import panel as panel_module
from stforecast.data import snapshot_chunks
from stforecast.data.panel import Panel, allocate_file_backed
from stforecast.data.snapshot import (
    PanelMetadata,
    collect_garbage,
    compute_snapshot_id,
    delete_unpinned_snapshot,
    has_snapshot,
    open_snapshot,
    write_snapshot,
)
from stforecast.data.timeline import Timeline
from stforecast.errors import CorruptFileError, IncompatibleVersionError, OutputError, UserError
from stforecast.storage import chunks, local, open_store, s3
from stforecast.storage.chunks import get_chunk_key, list_chunks
from tests.support import build_panel, generate_readings

CHUNK_STEPS = 32
HOUR = timedelta(hours=1)
START = datetime(1970, 1, 1) + 15_000 * CHUNK_STEPS * HOUR  # a chunk boundary


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Use small chunks, and an empty cache."""
    monkeypatch.setattr(snapshot_chunks, "PREFERRED_CHUNK_STEPS", CHUNK_STEPS)
    monkeypatch.setattr(snapshot_chunks, "CHUNK_BYTES_RANGE", (1, 2**25))
    monkeypatch.setenv("STFORECAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "out"))


@pytest.fixture
def readings():
    """Return 12 chunks of readings, with an outage of location 1 in the first 7 of them."""
    readings = generate_readings(12 * CHUNK_STEPS, nodes=40).astype(np.float32)
    readings[5 : 7 * CHUNK_STEPS, 1] = np.nan
    return readings


@pytest.fixture
def transfers(monkeypatch):
    """Record the size of each chunk that is sent to S3 or received from it."""
    sizes, send_request = {"put_object": [], "get_object": []}, s3._send_request

    def record_request(operation, url, **parameters):
        response = send_request(operation, url, **parameters)
        if operation in sizes and "/chunks/" in url:
            sizes[operation].append(len(parameters.get("Body") or response["Body"]))
        return response

    monkeypatch.setattr(s3, "_send_request", record_request)
    return sizes


def build_window(readings, start=0, stop=10 * CHUNK_STEPS, is_included=None):
    """Return the panel of a night that reads these steps and locations."""
    is_included = np.ones(readings.shape[1], bool) if is_included is None else is_included
    return Panel.from_readings(
        readings[start:stop].compress(is_included, axis=1),
        timeline=Timeline(START + start * HOUR, HOUR),
        locations=tuple(compress(map(str, range(readings.shape[1])), is_included)),
        channels=("flow", "speed"),
    )


def write_panel(store, panel, pinned=False):
    write_snapshot(store, snapshot_id := compute_snapshot_id(panel), panel, pinned)
    return snapshot_id


def count_new_chunks(store, panel):
    names = list_chunks(store)
    assert_intact(store, write_panel(store, panel))
    return len(list_chunks(store) - names)


def assert_intact(store, snapshot_id):
    """The id is a hash of the whole panel. The chunks are read again, and not the cache."""
    shutil.rmtree(local.get_cache_directory())
    assert compute_snapshot_id(open_snapshot(store, snapshot_id)) == snapshot_id


def call_before(monkeypatch, store, method_name, key_part, action):
    """Run `action`, as a concurrent job would, before the first matching call of `store`."""
    method, actions = getattr(store, method_name), [action]

    def call_method(key, *arguments):
        if key_part in key and actions:
            actions.pop()()
        return method(key, *arguments)

    monkeypatch.setattr(chunks, "CONCURRENT_CHUNKS", 1)
    monkeypatch.setattr(store, method_name, call_method)
    return actions


def test_round_trip_is_lossless_and_memory_mapped(output, readings):
    timeline = Timeline(datetime(2024, 3, 30), timedelta(minutes=15), "Europe/Paris")
    readings[:, 2] = readings[:100, 3] = readings[200:300] = readings[..., 4, 1] = np.nan
    weather = readings[:, 0].copy()
    panel = replace(build_panel(readings, timeline), weather=weather, weather_names=("a", "b"))
    snapshot_id = write_panel(store := open_store(output), panel)
    stored = open_snapshot(store, snapshot_id)
    for name in ("values", "observed"):
        array = getattr(stored, name)
        assert type(array) is np.ndarray and array.flags.c_contiguous and not array.flags.writeable
        assert isinstance(array.base.base, np.memmap)
        np.testing.assert_array_equal(array, getattr(panel, name))
    assert PanelMetadata.from_panel(stored) == PanelMetadata.from_panel(panel)
    assert_intact(store, snapshot_id)


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (31, 33), (64, 96), (100, None), (0, 0)])
def test_a_span_equals_the_rows_of_the_whole_panel(store, readings, start, stop):
    panel = replace(build_window(readings), weather=readings[:320, 0, :1], weather_names=("a",))
    span = open_snapshot(store, snapshot_id := write_panel(store, panel), start, stop)
    for name in ("values", "observed", "weather"):
        np.testing.assert_array_equal(getattr(span, name), getattr(panel, name)[start:stop])
    assert span.timeline.start == START + start * HOUR and span.locations == panel.locations
    assert compute_snapshot_id(open_snapshot(store, snapshot_id)) == snapshot_id


def test_a_panel_that_starts_in_a_gap_keeps_its_filled_values(store, readings):
    span = open_snapshot(store, write_panel(store, build_window(readings)), start_step=40)
    assert not span.observed[0, 1].any() and np.isfinite(span.values[0, 1]).all()
    assert_intact(store, write_panel(store, span))


def test_a_second_night_transfers_only_the_changed_chunks(bucket, readings, transfers, monkeypatch):
    store, uploads, downloads = open_store(bucket), transfers["put_object"], transfers["get_object"]
    worker_cache, sizes = f"{local.get_cache_directory()}-worker", []
    # Location 1 loses the reading that filled its outage, so 7 chunks of `values` differ.
    for start in (3, 27):
        snapshot_id = write_panel(store, build_window(readings, start, start + 10 * CHUNK_STEPS))
        open_snapshot(store, snapshot_id)
        assert not downloads  # on the driver's machine
        with monkeypatch.context() as patch:
            patch.setenv("STFORECAST_CACHE", worker_cache)
            assert compute_snapshot_id(open_snapshot(store, snapshot_id)) == snapshot_id
        assert sorted(downloads) == sorted(uploads)
        sizes.append(uploads.copy())
        uploads.clear()
        downloads.clear()
    assert list(map(len, sizes)) == [11 + 1, 2 + 1]  # with the chunk of the other arrays
    assert sum(sizes[1]) < 0.2 * sum(sizes[0])


def test_workers_share_one_download_of_only_their_span(
    bucket, readings, transfers, cache_directory
):
    store, downloads = open_store(bucket), transfers["get_object"]
    snapshot_id = write_panel(store, panel := build_window(readings))
    shutil.rmtree(cache_directory)
    open_snapshot(store, snapshot_id, stop_step=0)
    assert len(downloads) == 1
    with ThreadPoolExecutor(4) as pool:
        spans = list(pool.map(lambda _: open_snapshot(store, snapshot_id, 70, 128), range(4)))
    assert len(downloads) == 1 + 2
    open_snapshot(store, snapshot_id)
    assert len(downloads) == 1 + 10
    for span in spans:
        np.testing.assert_array_equal(span.values, panel.values[70:128])


def test_a_late_correction_changes_one_chunk(store, readings):
    write_panel(store, build_window(readings))
    readings[4, 1] = 7  # it fills the outage
    assert count_new_chunks(store, build_window(readings)) == 1 + 1


def test_a_new_or_expired_location_changes_no_chunk_without_its_readings(store, readings):
    readings[: 9 * CHUNK_STEPS, 20] = readings[CHUNK_STEPS:, 30] = np.nan
    write_panel(store, build_window(readings, is_included=np.arange(40) != 20))
    panel = build_window(readings, start=CHUNK_STEPS, is_included=np.arange(40) != 30)
    assert count_new_chunks(store, panel) == 1 + 1


@pytest.mark.parametrize(
    ("location_count", "chunk_steps"), [(5, 2**17), (207, 4096), (8600, 256), (100_000, 64)]
)
def test_chunk_length_depends_on_the_location_count(monkeypatch, location_count, chunk_steps):
    monkeypatch.undo()
    values = np.broadcast_to(np.float32(0), (525_600, location_count, 1))  # five years
    spans = snapshot_chunks.split_into_chunks(replace(build_panel([1]), values=values))
    assert {len(span) for span in spans[1:-1]} == {chunk_steps}
    assert sum(map(len, spans)) == len(values)


def test_a_corrupt_chunk_is_reported_and_restored(output, readings, cache_directory):
    store, panel = open_store(output), build_window(readings)
    snapshot_id = write_panel(store, panel)
    key = get_chunk_key(min(list_chunks(store)))
    content = bytearray(store.read(key))
    content[len(content) // 2] ^= 1
    store.write(key, bytes(content))
    shutil.rmtree(local.get_cache_directory())
    with pytest.raises(CorruptFileError, match=f"{key} is damaged .*SHA-256.* Delete it"):
        open_snapshot(store, snapshot_id)
    store.delete(key)
    with pytest.raises(CorruptFileError, match=f"{key} is missing. Run the job again"):
        open_snapshot(store, snapshot_id)
    assert count_new_chunks(store, panel) == 1


def test_a_corrupt_cached_chunk_is_downloaded_again(bucket, readings, transfers, cache_directory):
    snapshot_id = write_panel(store := open_store(bucket), build_window(readings))
    next(cache_directory.glob("*.chunk")).write_bytes(b"truncated")
    assert compute_snapshot_id(open_snapshot(store, snapshot_id)) == snapshot_id
    assert len(transfers["get_object"]) == 1


def test_a_missing_snapshot_is_reported(store):
    assert not has_snapshot(store, "a")
    with pytest.raises(UserError, match=r"this machine cannot see .*snapshots/a\.json"):
        open_snapshot(store, "a")


def test_garbage_collection_keeps_shared_and_pinned_chunks(output, readings):
    store = open_store(output)
    pinned_id, expired_id, current_id = (
        write_panel(store, build_window(readings, start, start + 300), pinned=start == 0)
        for start in (0, 24, 48)
    )
    names = list_chunks(store)
    for snapshot_id in (pinned_id, expired_id):
        delete_unpinned_snapshot(store, snapshot_id)
    collect_garbage(store)
    assert not has_snapshot(store, expired_id) and len(names - list_chunks(store)) == 2 + 1
    assert store.list_names(chunks.LEASE_DIRECTORY) == []
    assert_intact(store, pinned_id)
    assert_intact(store, current_id)


def test_a_snapshot_that_is_pinned_during_its_deletion_is_kept(store, readings, monkeypatch):
    snapshot_id = write_panel(store, panel := build_window(readings))
    call_before(monkeypatch, store, "delete", ".json", lambda: write_panel(store, panel, True))
    delete_unpinned_snapshot(store, snapshot_id)
    assert_intact(store, snapshot_id)


@pytest.mark.parametrize("key_part", ["leases/", "chunks/", ".json"])
def test_collection_during_a_write_deletes_no_needed_chunk(store, readings, monkeypatch, key_part):
    delete_unpinned_snapshot(store, write_panel(store, build_window(readings)))
    pending = call_before(monkeypatch, store, "write", key_part, lambda: collect_garbage(store))
    assert_intact(store, write_panel(store, build_window(readings, 24, 344)))
    assert not pending


@pytest.mark.parametrize(
    ("method_name", "key_part"),
    [("write", "leases/"), ("list_names", "leases"), ("delete", "chunks/"), ("delete", "leases/")],
)
def test_a_write_during_collection_loses_no_chunk(
    store, readings, monkeypatch, method_name, key_part
):
    delete_unpinned_snapshot(store, write_panel(store, build_window(readings)))
    panel = build_window(readings, 24, 344)
    call_before(monkeypatch, store, method_name, key_part, lambda: write_panel(store, panel))
    collect_garbage(store)
    assert_intact(store, compute_snapshot_id(panel))
    collect_garbage(store)
    assert len(list_chunks(store)) == 11 + 1


def test_chunks_of_a_failed_write_are_kept_until_its_lease_expires(store, readings, monkeypatch):
    def raise_error():
        raise OutputError("The connection was lost.")

    call_before(monkeypatch, store, "write", ".json", raise_error)
    with pytest.raises(OutputError):
        write_panel(store, build_window(readings))
    collect_garbage(store)
    assert len(list_chunks(store)) == 10 + 1
    expiry_time = time.time() + chunks.LEASE_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: expiry_time)
    collect_garbage(store)
    assert store.list_names("snapshots") == []


def test_nothing_is_collected_beside_a_newer_manifest(store, readings):
    snapshot_id = write_panel(store, build_window(readings))
    store.write(f"snapshots/{snapshot_id}.json", b'{"format": 3}')
    with pytest.raises(IncompatibleVersionError):
        collect_garbage(store)
    assert len(list_chunks(store)) == 10 + 1


def test_other_files_in_the_chunk_directory_are_neither_used_nor_deleted(store, readings):
    write_panel(store, build_window(readings))
    duplicate_key = get_chunk_key(f"{min(list_chunks(store))} copy")
    for name in list_chunks(store):
        store.write(get_chunk_key(f"{name} copy"), b"")
    assert_intact(store, write_panel(store, build_window(readings, stop=11 * CHUNK_STEPS)))
    collect_garbage(store)
    assert store.exists(duplicate_key)


def test_metadata_file_of_macos_does_not_stop_collection(store, readings):
    snapshot_id = write_panel(store, build_window(readings))
    store.write(f"snapshots/._{snapshot_id}.json", b"\x00\x05\x16\x07")
    store.delete(f"snapshots/{snapshot_id}.json")
    collect_garbage(store)
    assert not list_chunks(store)


def test_opening_only_the_metadata_needs_no_cache(store, readings, cache_directory):
    snapshot_id = write_panel(store, panel := build_window(readings))
    metadata_only = open_snapshot(store, snapshot_id, stop_step=0)
    assert len(metadata_only) == 0 and metadata_only.locations == panel.locations
    assert not cache_directory.exists()


def test_the_cache_evicts_panels_before_chunks_and_keeps_other_files(cache_directory, monkeypatch):
    cache_directory.mkdir()
    age_by_name = {
        "a" * 64 + ".chunk": local.CACHE_EXPIRY_SECONDS + 60,
        "b" * 64 + ".chunk": 300,
        "c" * 16: 200,
        "d" * 16: 100,
        "e" * 16 + ".lock": local.CACHE_EXPIRY_SECONDS + 60,
        "f" * 16 + ".lock": 400,
        "notes.txt": local.CACHE_EXPIRY_SECONDS + 60,
    }
    for name, age in age_by_name.items():
        (cache_directory / name).write_bytes(bytes(0 if name.endswith(".lock") else 100))
        os.utime(cache_directory / name, (time.time() - age,) * 2)
    usage = shutil.disk_usage(cache_directory)._replace(free=400)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    local.evict_cache_entries(new_bytes=100)
    assert {path.name[0] for path in cache_directory.iterdir()} == {"b", "d", "f", "n"}


def test_an_unusable_cache_directory_is_reported(store, readings, cache_directory):
    snapshot_id = write_panel(store, build_window(readings))
    cache_directory.touch()
    with pytest.raises(OutputError, match=r"snapshot cache .* set STFORECAST_CACHE"):
        open_snapshot(store, snapshot_id)


def test_large_arrays_of_a_panel_are_file_backed(readings, monkeypatch):
    assert allocate_file_backed((3, 2)).base is None
    monkeypatch.setattr(panel_module, "MAX_ANONYMOUS_BYTES", 0)
    panel, mask = build_window(readings), np.arange(40) % 3 == 0
    selected = panel.select_locations(mask).select_channels([1])
    for array in (panel.observed, selected.values, selected.observed):
        assert isinstance(array.base, mmap.mmap) and array.flags.c_contiguous
    np.testing.assert_array_equal(selected.values, panel.values[:, mask, 1:])
    np.testing.assert_array_equal(selected.observed, ~np.isnan(readings[:320, mask, 1:]))
    assert selected.channels == ("speed",) and selected.locations[:2] == ("0", "3")
