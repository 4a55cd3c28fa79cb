"""The effects of covariates, fitted on readings with known effects."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from stforecast.data.batches import Lags, Task
from stforecast.faults.detection import detect_faults
from stforecast.faults.profile import SensorProfile
from stforecast.faults.settings import FaultSettings
from stforecast.models.base import Forecaster
from stforecast.models.naive import LastValue
from tests.support import load_batch, read_panel

DAY_COUNT, LOCATION_COUNT = 120, 8
TIMES = pd.date_range("2024-01-01", periods=24 * DAY_COUNT, freq="h")
DATES = pd.date_range("2024-01-01", periods=DAY_COUNT + 2)  # the last two are after the readings
LAST_STEP = len(TIMES) - 1


class Persistence(LastValue):
    uses_covariates = True


class ConstantQuantiles(Forecaster):
    uses_covariates = has_quantiles = True

    def forward(self, batch):
        return 100 + torch.arange(-6.0, 7).expand(*batch.future_covariates.shape[:3], 1, -1)


def simulate_readings(factors=1.0, seed=0):
    """Return counts [T, N] with daily noise, part of which all locations share."""
    random = np.random.default_rng(seed)
    profile = 300 + 200 * np.sin(np.arange(len(TIMES)) * np.pi / 12)[:, None]
    noise = random.normal(1, 0.05, (DAY_COUNT, 1)) * random.normal(
        1, 0.05, (DAY_COUNT, LOCATION_COUNT)
    )
    return random.poisson(profile * noise.repeat(24, 0) * factors).astype(float)


def build_data(readings, covariates):
    frame = pd.DataFrame(readings, TIMES, [f"s{index}" for index in range(LOCATION_COUNT)])
    return read_panel(frame, covariates=covariates)


def fit_model(panel, model_type=Persistence):
    model = model_type(Task.from_panel(panel, (0,), 48), Lags(recent=1))
    model.fit_buffers(panel, None)
    return model


def compute_future_effects(readings, covariates):
    """Return the factors and offsets [2, 48, N] of the two days after the readings."""
    panel = build_data(readings, covariates)
    effects = load_batch(fit_model(panel), panel, [LAST_STEP]).effects
    return None if effects is None else torch.stack(effects)[:, 0, ..., 0].numpy()


def create_daily_factors(days, locations, factor):
    factors = np.ones((DAY_COUNT, LOCATION_COUNT))
    factors[days, locations] = factor
    return factors.repeat(24, 0)


@pytest.fixture(scope="module")
def closures():
    """s1 was closed twice, the second time on the last day. s1 and s2 are closed in two days."""
    days = [30, DAY_COUNT - 1, DAY_COUNT + 1, DAY_COUNT + 1]
    events = pd.DataFrame({"date": DATES[days], "location": ["s1", "s1", "s1", "s2"]})
    return build_data(simulate_readings(create_daily_factors(days[:2], 1, 0.1)), events)


def test_two_closures_give_the_effect_at_any_closed_location(closures):
    factor = load_batch(fit_model(closures), closures, [LAST_STEP]).effects.factor[0, ..., 0]
    expected = torch.ones(48, LOCATION_COUNT)
    expected[24:, 1:3] = 0.1
    torch.testing.assert_close(factor, expected, atol=0.02, rtol=0)


def test_closure_is_removed_from_inputs_but_not_from_targets(closures):
    loader, origins = fit_model(closures).create_loader(closures), np.array([30 * 24 + 5])
    assert loader.load_inputs(origins).values[0, 0, 1] == closures.values[23 * 24 + 5, 1, 0]
    np.testing.assert_array_equal(loader.load_targets(origins).values[0], closures.values[726:774])


def test_naive_baseline_ignores_covariates(closures):
    model = fit_model(closures, LastValue)
    forecast = model(load_batch(model, closures, [LAST_STEP]))
    np.testing.assert_array_equal(forecast[0], closures.values[[-1] * 48])


def test_quantiles_get_the_effect_and_stay_ordered(closures):
    model = fit_model(closures, ConstantQuantiles)
    batch = load_batch(model, closures, [LAST_STEP])
    quantiles = model(batch)[0, 30, :, 0]
    assert batch.future_covariates[0, 30, :, 0].tolist() == [0, 1, 1, 0, 0, 0, 0, 0]
    assert quantiles[0].tolist() == list(range(94, 107))
    assert quantiles[1, 6] == pytest.approx(10, abs=2)
    assert (quantiles.diff() > 0).all()


def test_announced_closure_is_not_a_fault(closures):
    def count_flags(panel):
        flags = detect_faults(panel, SensorProfile.from_panel(panel), FaultSettings()).flags
        return np.count_nonzero(flags)

    assert count_flags(replace(closures, covariates=())) > 24
    assert count_flags(closures) == 0


def test_event_without_a_location_moves_only_the_affected_one():
    days = [20, 55, 90]
    readings = simulate_readings(create_daily_factors(days, 3, 2.5))
    factor, _ = compute_future_effects(readings, pd.DataFrame({"date": DATES[[*days, DAY_COUNT]]}))
    np.testing.assert_allclose(factor[:24, 3], 2.5, rtol=0.1)
    np.testing.assert_allclose(np.delete(factor, 3, 1), 1, atol=0.02)


def test_effect_may_depend_on_the_hour():
    days, hourly = [15, 36, 57, 78, 99], np.where(np.arange(24) < 10, 0.4, 1.2)
    factors = np.ones((DAY_COUNT, 24))
    factors[days] = hourly
    events = pd.DataFrame({"date": DATES[[*days, DAY_COUNT]]})
    factor, _ = compute_future_effects(simulate_readings(factors.reshape(-1, 1)), events)
    np.testing.assert_allclose(factor[:24].mean(1), hourly, atol=0.08)


def test_irrelevant_and_seasonal_covariates_have_no_effect():
    random, season = np.random.default_rng(1), np.linspace(0, 1, len(DATES))
    weather = pd.DataFrame(
        {
            "date": DATES,
            "temperature": 20 * season + random.normal(0, 3, len(DATES)),
            "rain": 8.0 * (random.random(len(DATES)) < 0.3),
            "wind": random.random(len(DATES)),
        }
    )
    weather.loc[DAY_COUNT:, "rain"] = 8, 0
    factors = ((1 + 0.3 * season) * (1 - 0.05 * weather.rain)).to_numpy()[:DAY_COUNT]
    factor, _ = compute_future_effects(simulate_readings(factors.repeat(24)[:, None]), weather)
    np.testing.assert_allclose(factor[:24], 0.6, atol=0.03)
    np.testing.assert_allclose(factor[24:], 1, atol=0.03)


def test_signed_channel_gets_a_difference():
    days = [20, 55, 90]
    readings = simulate_readings() - 300 + create_daily_factors(days, 0, 201) - 1
    events = pd.DataFrame({"date": DATES[[*days, DAY_COUNT]], "location": "s0"})
    factor, offset = compute_future_effects(readings, events)
    assert (factor == 1).all()
    np.testing.assert_allclose(offset[:24, 0], 200, atol=30)
    assert not offset[:, 1:].any()
