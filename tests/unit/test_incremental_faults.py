"""A FaultDetector that follows a moving window gives the results of a new one."""

import tracemalloc
from dataclasses import replace
from datetime import date, datetime, timedelta

import numpy as np
import pytest

from stforecast.data.buffer_pool import MIN_BYTES, BufferPool
from stforecast.data.covariates import Covariate, CovariateSpec
from stforecast.data.panel import allocate_file_backed
from stforecast.data.timeline import Timeline
from stforecast.faults.channel_detector import ChannelDetector
from stforecast.faults.detection import FaultDetector, detect_faults
from stforecast.faults.profile import SensorProfile
from stforecast.faults.rules import Flag
from stforecast.faults.settings import FaultSettings
from tests.support import build_panel

LOCATION_COUNT, WINDOW_DAYS, DAY_COUNT = 7, 25, 60
SETTINGS = FaultSettings(accept_after=timedelta(days=2), accept={"3": date(2024, 3, 20)})


def simulate_counts(random, slots):
    cycle = 1.1 - np.cos(np.arange(DAY_COUNT * slots) * 2 * np.pi / slots)
    return random.poisson(100 * cycle[:, None, None], (len(cycle), LOCATION_COUNT, 2)).astype(float)


def insert_fault(random, readings, start, max_length):
    """Modify one location, or sometimes all of them, from the step `start` on."""
    locations = slice(None) if random.random() < 0.15 else random.integers(LOCATION_COUNT)
    series = readings[start : start + random.integers(1, max_length), locations]
    factor, offset = random.choice([(0, 77), (0, 0), (np.nan, 0), (9, 0), (0.4, 0), (0, -1)])
    series[:] = factor * series + offset


def build_event(timeline, start, stop):
    times, table = timeline.get_seconds(np.array([start, stop])), np.zeros((3, 2), np.float32)
    table[1, 1] = 1
    return Covariate(CovariateSpec("closure", None, True, True), times, ("2",), table)


@pytest.mark.parametrize("minutes", [20, 60, 180])
def test_updates_equal_detection_from_scratch(minutes):
    random, slots = np.random.default_rng(minutes), 1440 // minutes
    timeline = Timeline(datetime(2024, 3, 1), timedelta(minutes=minutes), "Europe/Paris")
    clean = simulate_counts(random, slots)
    readings = clean.copy()
    profiles = [SensorProfile.from_panel(build_panel(x * clean, timeline)) for x in (1, 2)]
    readings[random.random(readings.shape) < 0.03] = np.nan
    for start in random.integers(len(readings), size=25):
        insert_fault(random, readings, start, 4 * slots)

    detector, stop, covariates, kinds = FaultDetector(), (WINDOW_DAYS - 1) * slots, (), set()
    for index in range(80):
        stop += random.choice([1, 1, 1, 1, 1, 2, 0, -1, slots // 2, slots + 1])
        start = max(0, stop - WINDOW_DAYS * slots)
        step = random.integers(start, stop)
        if (action := random.integers(8)) == 0:
            insert_fault(random, readings, step, 2 * slots)
        elif action == 1:  # a correction
            readings[step : step + slots] = clean[step : step + slots]
        elif action == 2:
            covariates = (build_event(timeline, step, step + slots),)
        window = replace(timeline, start=timeline.start + start * timeline.interval)
        panel = replace(build_panel(readings[start:stop], window), covariates=covariates)
        profile = profiles[index >= 70]  # a model switch

        actual = detector.detect_faults(panel, profile, SETTINGS)
        expected = detect_faults(panel, profile, SETTINGS)
        np.testing.assert_array_equal(actual.flags, expected.flags)
        np.testing.assert_array_equal(actual.expected, expected.expected)
        np.testing.assert_array_equal(actual.networks, expected.networks)
        kinds.update(np.unique(actual.flags))
    assert kinds == set(Flag)


def test_new_step_reads_only_the_first_and_the_last_block(monkeypatch):
    readings = simulate_counts(np.random.default_rng(0), 288)[: WINDOW_DAYS * 288, :, 0]
    timelines = [Timeline(datetime(2024, 3, 1, 0, x), timedelta(minutes=5)) for x in (15, 20)]
    first, second = map(build_panel, (readings[:-1], readings[1:]), timelines)
    detector, profile = FaultDetector(), SensorProfile.from_panel(first)
    detector.detect_faults(first, profile, SETTINGS)
    steps, read_steps = set(), ChannelDetector._read_steps
    monkeypatch.setattr(
        ChannelDetector, "_read_steps", lambda *x: steps.update(np.r_[x[1]]) or read_steps(*x)
    )
    detector.detect_faults(second, profile, SETTINGS)
    assert steps == {*range(8), *range(len(second) - 3, len(second))}


def test_buffer_is_reused_only_after_its_last_view_is_deleted():
    with BufferPool().activate():
        array = allocate_file_backed((MIN_BYTES,), np.uint8)
        array.fill(1)
        address, view = array.ctypes.data, array[1:]
        del array
        other = allocate_file_backed((MIN_BYTES,), np.uint8)
        assert view.all() and not np.shares_memory(view, other)
        del view
        reused = allocate_file_backed((MIN_BYTES // 4,), np.float32)
        assert reused.ctypes.data == address and not reused.any()


def test_pool_holds_two_buffers_for_an_array_that_grows():
    pool, byte_count = BufferPool(), 8 * MIN_BYTES
    tracemalloc.start()
    try:
        for _ in range(12):
            byte_count += byte_count // 100
            with pool.activate():  # the previous array is in use until the next one is complete
                array = allocate_file_backed((byte_count,), np.uint8)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert array.nbytes < peak_bytes < 2.5 * byte_count
