"""Timelines, splits, batches and snapshots."""

from dataclasses import replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stforecast.data import node_vectors, snapshot
from stforecast.data.batches import BatchLoader, Lags, Task
from stforecast.data.rolling_means import RollingMeans, sum_on_demand
from stforecast.data.snapshot import (
    SNAPSHOT_FORMAT,
    compute_snapshot_id,
    open_snapshot,
    write_snapshot,
)
from stforecast.data.splits import SplitSettings, split_panel
from stforecast.data.timeline import Timeline
from stforecast.errors import IncompatibleVersionError
from stforecast.storage import open_store
from stforecast.storage.array_cache import ArrayCache
from tests.support import HOURLY, build_panel, generate_readings

NAN = np.nan


def test_gaps_are_forward_filled():
    panel = build_panel([NAN, 1, NAN, NAN, 4])
    np.testing.assert_array_equal(panel.values.ravel(), [NAN, 1, 1, 1, 4])
    assert panel.observed.ravel().tolist() == [False, True, False, False, True]


def test_timeline_handles_daylight_saving_transitions():
    spring = Timeline(datetime(2024, 3, 9, 5), timedelta(hours=1), "America/New_York")
    autumn = replace(spring, start=datetime(2024, 11, 2, 4))
    assert spring.get_calendar(np.arange(24, 28))[1].tolist() == [0, 1, 3, 4]
    assert autumn.get_calendar(np.arange(24, 28))[1].tolist() == [0, 1, 1, 2]
    assert spring.shift_back_days(np.array([35, 49]), 1).tolist() == [12, -1]  # noon; nonexistent
    assert autumn.shift_back_days(np.array([37, 50]), 1).tolist() == [12, 25]  # noon; ambiguous


@given(
    st.sampled_from(["Europe/Paris", "America/Los_Angeles", "Australia/Lord_Howe", "Asia/Kolkata"]),
    st.sampled_from([5, 15, 30]),
    st.integers(8, 365),
    st.sampled_from([1, 7]),
)
def test_calendar_matches_local_time(zone, minutes, day, days_back):
    timeline = Timeline(datetime(2024, 1, 1), timedelta(minutes=minutes), zone)

    def get_local_time(step):
        utc = timeline.start.replace(tzinfo=ZoneInfo("UTC")) + int(step) * timeline.interval
        return utc.astimezone(ZoneInfo(zone)).replace(tzinfo=None)

    steps = day * timeline.slots_per_day + np.arange(0, 20 * timeline.slots_per_day, 37)
    shifted_steps = timeline.shift_back_days(steps, days_back)
    assert (shifted_steps >= 0).mean() > 0.9
    for step, weekday, slot, shifted_step in zip(
        steps, *timeline.get_calendar(steps), shifted_steps, strict=True
    ):
        now = get_local_time(step)
        assert (weekday, slot) == (now.weekday(), (now.hour * 60 + now.minute) // minutes)
        assert shifted_step == -1 or get_local_time(shifted_step) == now - timedelta(days=days_back)


@pytest.mark.parametrize(
    ("sizes", "expected_starts"),
    [
        ({}, (70, 80)),
        ({"validation": 0.2, "test": 0.2}, (60, 80)),
        ({"validation": 0.155, "test": 0.155}, (69, 84)),
        ({"validation": "12h", "test": "1d"}, (64, 76)),
        ({"validation": 0.1, "test": "1d"}, (66, 76)),
    ],
)
def test_split_sizes_give_the_expected_boundaries(sizes, expected_starts):
    _, validation, test = split_panel(build_panel(np.ones(100)), SplitSettings(**sizes), 2, (0,))
    assert (validation.span.start, test.span.start) == expected_starts


def test_fractions_skip_unobserved_steps_and_durations_do_not():
    panel = build_panel(np.r_[np.ones(90), np.full(50, NAN), np.ones(10)])
    assert split_panel(panel, SplitSettings(), 1, (0,))[2].span.start == 80
    assert split_panel(panel, SplitSettings(test="1d"), 1, (0,))[2].span.start == 126


@given(st.integers(150, 400), st.integers(1, 12), st.integers(0, 99))
def test_sample_belongs_to_the_split_that_contains_its_targets(step_count, horizon, seed):
    panel = build_panel(generate_readings(step_count, nodes=2, seed=seed))
    splits = split_panel(panel, SplitSettings(), horizon, (1,))
    assert [step for split in splits for step in split.span] == list(range(splits[2].span.stop))
    for split in splits:
        assert split.origins.tolist() == [
            origin
            for origin in range(step_count)
            if origin + 1 in split.span
            and origin + horizon in split.span
            and panel.observed[origin + 1 : origin + 1 + horizon, :, 1].any()
        ]


@given(st.integers(0, 6), st.integers(1, 30), st.integers(0, 69), st.integers(0, 9))
def test_batches_contain_the_expected_steps(recent, horizon, origin, seed):
    readings = generate_readings(100, nodes=2, seed=seed).astype(np.float32)
    panel = build_panel(readings)
    loader = BatchLoader(panel, Task.from_panel(panel, (1,), horizon), Lags(recent, days=(1,)))
    batch, targets = loader.load_inputs(np.array([origin])), loader.load_targets(np.array([origin]))

    recent_steps = range(origin - recent + 1, origin + 1)
    target_steps = range(origin + 1, origin + 1 + horizon)
    for lag, step in enumerate([*recent_steps, *(target - 24 for target in target_steps)]):
        is_valid = 0 <= step <= origin
        np.testing.assert_array_equal(batch.values[0, lag], panel.values[step] if is_valid else NAN)
        np.testing.assert_array_equal(batch.observed[0, lag], is_valid & ~np.isnan(readings[step]))
    assert batch.slot[0].tolist() == [step % 24 for step in [*recent_steps, *target_steps]]
    assert batch.weekday[0].tolist() == [step // 24 % 7 for step in [*recent_steps, *target_steps]]
    np.testing.assert_array_equal(targets.values[0], np.nan_to_num(readings[target_steps, :, 1:]))
    assert loader.sampler.count_targets(np.array([origin])) == max(1, targets.observed.sum())


def test_snapshot_id_depends_only_on_content():
    ids = [
        compute_snapshot_id(build_panel(readings))
        for readings in ([1, 1], [1, 1], [1, NAN], [1, 2])
    ]
    assert ids[0] == ids[1] and len(set(ids)) == 3


def test_newer_snapshot_format_is_rejected(tmp_path, monkeypatch):
    store = open_store(str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "SNAPSHOT_FORMAT", replace(SNAPSHOT_FORMAT, version=3))
        write_snapshot(store, "id", build_panel([1, 2]))
    with pytest.raises(IncompatibleVersionError, match="format version 3"):
        open_snapshot(store, "id")


def test_node2vec_is_deterministic_and_cached(tmp_path, monkeypatch):
    graph, settings = build_panel(generate_readings()).graph, node_vectors.Node2VecSettings()
    first, second = (ArrayCache(open_store(str(tmp_path / name))) for name in "ab")
    vectors = node_vectors.load_node_vectors(first, graph, settings)
    assert vectors.shape == (5, 64)
    np.testing.assert_array_equal(node_vectors.load_node_vectors(second, graph, settings), vectors)
    other = node_vectors.load_node_vectors(first, graph, node_vectors.Node2VecSettings(walks=2))
    assert not np.array_equal(other, vectors)
    monkeypatch.delattr(node_vectors, "_run_node2vec")
    np.testing.assert_array_equal(node_vectors.load_node_vectors(first, graph, settings), vectors)


@settings(max_examples=30)
@given(
    st.integers(0, 599), st.sampled_from([1, 24, 25, 170]), st.sampled_from([None, "Europe/Paris"])
)
def test_batch_is_independent_of_readings_after_the_origin(origin, horizon, zone):
    timeline, batches = Timeline(datetime(2024, 3, 20), timedelta(hours=1), zone), []
    for offset in (0, 1e6):
        panel = build_panel(np.arange(600) + offset * (np.arange(600) > origin), timeline)
        lags = Lags(12, (1, 2, 7), margin=12, spans=(6, 48))
        loader = BatchLoader(panel, Task.from_panel(panel, (0,), horizon), lags)
        batches.append(loader.load_inputs(np.array([origin])))
    torch.testing.assert_close(*batches, equal_nan=True, rtol=0, atol=0)


def test_daily_window_and_rolling_means_have_known_values():
    panel = build_panel(np.arange(100.0))
    lags = Lags(1, (1,), margin=2, spans=(6, 48))
    batch = BatchLoader(panel, Task.from_panel(panel, (0,), 1), lags).load_inputs(np.array([54]))
    assert batch.values.ravel().tolist() == [54, 29, 30, 31, 32, 33]
    np.testing.assert_array_equal(batch.means.ravel(), [50.5, 29.5, 26.5, np.nan])


@given(st.integers(0, 30))
def test_rolling_means_are_independent_of_the_panel_start(start):
    readings = np.r_[np.full(40, np.nan), np.arange(60.0)]
    timeline = replace(HOURLY, start=HOURLY.start + timedelta(hours=start))
    truncated = build_panel(readings[start:], timeline)
    end_steps = torch.tensor([50, 70, 99])
    expected = RollingMeans(build_panel(readings), (12,), "cpu").compute_means(end_steps)
    actual = RollingMeans(truncated, (12,), "cpu").compute_means(end_steps - start)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(expected.ravel(), [np.nan, 19.5, 49.5])


@pytest.mark.parametrize("step_count", [2, 200])
def test_rolling_means_on_demand_equal_those_from_the_table(step_count):
    readings = np.random.default_rng(0).uniform(0, 99, (step_count, 3, 2))
    readings[:40, 1] = readings[::7] = np.nan
    panel = build_panel(readings, replace(HOURLY, start=HOURLY.start + timedelta(hours=2)))
    spans, end_steps = (24, 6, 48, 24), torch.arange(-2, step_count).reshape(2, -1)
    with sum_on_demand():
        actual = RollingMeans(panel, spans, "cpu").compute_means(end_steps)
    np.testing.assert_array_equal(
        actual, RollingMeans(panel, spans, "cpu").compute_means(end_steps)
    )
