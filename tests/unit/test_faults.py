"""Fault detection on simulated counts."""

from datetime import date, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stforecast import UserError
from stforecast.data.timeline import Timeline
from stforecast.faults.detection import detect_faults
from stforecast.faults.episodes import build_alerts
from stforecast.faults.profile import SensorProfile
from stforecast.faults.rules import Flag
from stforecast.faults.settings import FaultSettings
from tests.support import HOURLY, build_panel

ONSET = 30 * 24 + 10  # 10:00 on Wednesday, 31 January
TRAINING_DAYS = 21


def simulate_counts(days=50, locations=6, slots=24, level=300):
    """Return [T, N] with a daily cycle, and weekends at half the level."""
    hours = np.arange(days * slots) * 24 / slots
    cycle = (1.1 - np.cos(hours * np.pi / 12)) * np.where(hours // 24 % 7 >= 5, 0.5, 1)
    means = level * cycle[:, None] * np.linspace(0.8, 1.2, locations)
    return np.random.default_rng(0).poisson(means).astype(float)


def detect(readings, timeline=HOURLY, profile=None, **options):
    panel = build_panel(readings, timeline)
    training = panel.slice_before_step(TRAINING_DAYS * timeline.slots_per_day)
    profile = profile or SensorProfile.from_panel(training)
    return detect_faults(panel, profile, FaultSettings(**options))


def find_steps(faults, flag, location=0):
    return np.flatnonzero(faults.flags[:, location, 0] == flag).tolist()


@pytest.mark.parametrize("minutes", [5, 45, 60, 180, 1440])
@pytest.mark.parametrize("level", [0.05, 1, 10, 3000])
def test_clean_counts_have_no_flag(minutes, level):
    timeline = Timeline(datetime(2024, 3, 4), timedelta(minutes=minutes), "Europe/Paris")
    assert not detect(simulate_counts(slots=1440 // minutes, level=level), timeline).flags.any()


@pytest.mark.parametrize("value", [2147483647, 65535, 9999, 1e12, -1, -999, -3])
@pytest.mark.parametrize("step", [0, 100, ONSET])
def test_impossible_value_is_missing_in_inputs_and_test_targets(value, step):
    readings = simulate_counts()
    readings[step, 0] = value
    faults = detect(readings)
    assert np.argwhere(faults.flags).tolist() == [[step, 0, 0]]
    assert faults.count_withheld() == {"invalid": 1} and faults.panel.values[
        step, 0, 0
    ] == np.float32(value)
    clean, readings[step, 0] = faults.withhold(test_start=0), np.nan
    expected = build_panel(readings)
    np.testing.assert_array_equal(clean.values, expected.values)
    np.testing.assert_array_equal(clean.observed, expected.observed)


@pytest.mark.parametrize("value", [-1, -2, 9999])
def test_frequent_sentinel_is_invalid(value):
    readings = simulate_counts()
    is_sentinel = np.random.default_rng(1).random(readings.shape) < 0.2
    faults = detect(np.where(is_sentinel, value, readings))
    np.testing.assert_array_equal(faults.flags[..., 0] == Flag.INVALID, is_sentinel)


def test_signed_channel_and_plausible_999_are_valid():
    assert not detect(simulate_counts() - 200).flags.any()
    readings = simulate_counts(level=600)
    readings[ONSET, 0] = 999
    assert not detect(readings).flags.any()


def test_spike_is_withheld_before_the_test_span_only():
    readings = simulate_counts()
    readings[[100, ONSET], 0] = 4321
    faults = detect(readings)
    assert find_steps(faults, Flag.SPIKE) == [100, ONSET]
    clean = faults.withhold(test_start=200)
    assert clean.observed[[100, ONSET], 0, 0].tolist() == [False, True]
    assert clean.values[ONSET, 0, 0] == 4321


@pytest.mark.parametrize(
    ("modify", "flag", "delay"),
    [
        (lambda x: 0 * x, Flag.STUCK, 5),
        (lambda x: 0 * x + 321, Flag.STUCK, 8),
        (lambda x: 10 * x, Flag.LEVEL_SHIFT, 2),
        (lambda x: x // 10, Flag.LEVEL_SHIFT, 5),
        (lambda x: np.nan * x, Flag.MISSING, 5),
    ],
)
@pytest.mark.parametrize("location_count", [1, 2, 6])
def test_two_day_fault_is_flagged_until_it_ends(modify, flag, delay, location_count):
    readings = simulate_counts(locations=location_count + (flag is Flag.MISSING))
    readings[ONSET : ONSET + 48, 0] = modify(readings[ONSET : ONSET + 48, 0])
    faults = detect(readings)
    assert find_steps(faults, flag) == list(range(ONSET + delay, ONSET + 48))
    assert not faults.flags[:, 1:].any() and not faults.flags[ONSET + 48 :].any()


@pytest.mark.parametrize("factor", [0, 0.1, 10])
def test_lasting_level_is_accepted_after_a_week(factor):
    readings = simulate_counts(days=60)
    readings[ONSET:, 0] = np.rint(factor * readings[ONSET:, 0])
    faults = detect(readings)
    withheld_steps = np.flatnonzero(faults.flags[:, 0] >= Flag.SPIKE)
    assert 7 * 24 <= withheld_steps[-1] - ONSET <= 7 * 24 + 6
    assert faults.flags[ONSET + 8 * 24, 0] == Flag.NEW_LEVEL


def test_user_accepts_a_level_sooner():
    readings = simulate_counts()
    readings[ONSET:, :2] *= 10
    faults = detect(readings, accept={"0": date(2024, 1, 31)})
    assert faults.withhold().observed[ONSET : ONSET + 48, :2].mean(0).ravel().tolist() == [1, 0]
    withheld = detect(readings, accept_after="1d").flags[:, 1] >= Flag.SPIKE
    assert withheld.sum() == 2 + 24
    assert not detect(readings, enabled=False).flags.any()


def test_constant_other_than_zero_is_never_accepted():
    readings = simulate_counts(days=70)
    readings[ONSET:, 0] = 321
    assert detect(readings).flags[-1, 0] == Flag.STUCK


@pytest.mark.parametrize("factor", [0, 1 / 12, 10])
@pytest.mark.parametrize(("faulty_count", "location_count"), [(7, 12), (8, 12), (2, 2)])
def test_fault_at_most_locations_is_flagged_at_each(factor, faulty_count, location_count):
    readings = simulate_counts(days=32, locations=location_count)
    readings[ONSET:, :faulty_count] *= factor
    faults = detect(readings)
    assert (faults.flags[-1, :, 0] >= Flag.LEVEL_SHIFT).sum() == faulty_count
    faults.validate_export()


def test_export_error_is_not_accepted_automatically():
    readings = simulate_counts(days=42)
    readings[ONSET:] *= 10
    with pytest.raises(UserError, match="from 2024-01-31 10:00"):
        detect(readings).validate_export()


def test_days_without_traffic_are_kept_in_daily_counts():
    readings = simulate_counts(slots=1, level=30_000)
    readings[30:35] = 0
    assert detect(readings, Timeline(HOURLY.start, timedelta(days=1))).count_withheld() == {}


def test_location_with_absurd_readings_from_the_start_is_invalid_throughout():
    readings = simulate_counts(locations=2) + 1
    readings[:, 0] *= 1e5
    assert (detect(readings).flags[..., 0] == [Flag.INVALID, Flag.NONE]).all()


def test_speed_of_255_is_invalid():
    readings = np.random.default_rng(0).normal(60, 4, (30 * 24, 3))
    readings[-1, 0] = 255
    assert detect(readings).count_withheld() == {"invalid": 1}


def test_storm_is_unusual_traffic_and_is_kept():
    readings = simulate_counts()
    storm = np.r_[0.7, 0.45, 0.3, 0.2, 0.1, np.zeros(30), 0.1, 0.3, 0.6]
    readings[ONSET : ONSET + len(storm)] *= storm[:, None]
    faults = detect(readings.round())
    (alert,) = build_alerts(faults).to_pylist()
    assert (alert["kind"], alert["location"]) == ("unusual_traffic", None)
    assert faults.count_withheld() == {}


@pytest.mark.parametrize(
    ("factor", "message"), [(10, r"(9\.\d+|10\S*) times"), (1 / 12, r"0\.08"), (0, "0")]
)
@pytest.mark.parametrize("minutes", [5, 60])
def test_export_error_is_rejected_with_its_cause(factor, message, minutes):
    steps_per_hour, timeline = 60 // minutes, Timeline(HOURLY.start, timedelta(minutes=minutes))
    readings = simulate_counts(days=31, slots=24 * steps_per_hour)
    detect(readings, timeline).validate_export()
    readings[ONSET * steps_per_hour :] *= factor
    with pytest.raises(UserError, match=f"from 2024-01-31 10:00:00, .* are {message}"):
        detect(readings, timeline).validate_export()
    detect(readings, timeline, accept={"*": date(2024, 1, 31)}).validate_export()


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(1, 35 * 48))
def test_flags_do_not_depend_on_later_readings(seed, stop):
    random, readings = np.random.default_rng(seed), simulate_counts(days=35, slots=48)
    timeline = Timeline(datetime(2024, 3, 4, 0, 30), timedelta(minutes=30), "Europe/Paris")
    profile = SensorProfile.from_panel(build_panel(readings, timeline))
    for factor in (0, 0.1, 10, -1, np.nan, 0, 10):
        start, locations = max(0, stop - random.integers(100)), random.random(6) < random.random()
        readings[start : start + random.integers(200), locations] *= factor
    whole, prefix = (detect(x, timeline, profile).flags for x in (readings, readings[:stop]))
    np.testing.assert_array_equal(prefix, whole[:stop])


def test_alerts_give_each_episode_with_its_first_reading():
    readings = simulate_counts(days=33)
    readings[ONSET : ONSET + 24, 1], readings[-30:, 2] = 0, np.nan
    readings[[100, -3], 3] = -1
    rows = build_alerts(detect(readings)).to_pandas()
    actual = [(r.location, r.kind, f"{r.start:%d %H}", str(r.end)[8:13]) for r in rows.itertuples()]
    assert actual == [
        ("3", "invalid", "05 04", "05 05"),
        ("1", "stuck", "31 15", "01 10"),
        ("2", "missing", "01 23", ""),
        ("3", "invalid", "02 21", ""),
    ]
    assert rows.observed[:2].tolist() == [-1, 0] and np.isnan(rows.observed[2])
    assert rows.expected[1] == np.median(readings[ONSET + 5 - 168 * np.arange(1, 4), 1])
