"""The mixer and its components."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from stforecast.models.mixer import MixerSettings
from stforecast.models.mixer.neighbours import find_similar_locations
from tests.support import (
    HOURLY,
    assert_identical,
    build_fitted_model,
    build_panel,
    generate_readings,
    load_batch,
    randomise_zero_parameters,
)


@pytest.mark.parametrize("horizon", [3, 30])
def test_periodic_averages_mask_the_targets_of_a_training_sample(horizon):
    readings = generate_readings(600)
    modified = readings.copy()
    modified[211 : 211 + horizon] += 1000
    averages = []
    for panel in (build_panel(readings), build_panel(modified)):
        model = build_fitted_model(
            MixerSettings(days=0, weeks=0), panel, None, horizon=horizon, training_steps=600
        )
        batch = load_batch(model, panel, [210])
        assert batch.values.shape[1] == 12 and not batch.means.numel()
        averages.append(
            model.fortnight(batch.day, batch.slot[:, 11], torch.arange(-11, horizon + 13))
        )
    torch.testing.assert_close(*averages, equal_nan=True)
    assert averages[0].isfinite().float().mean() > 0.5


def test_holidays_and_weather_change_the_forecast():
    timeline = replace(HOURLY, holidays=(datetime(2024, 1, 3).date(),))
    weather = np.arange(240, dtype=np.float32)[:, None]
    panel = replace(
        build_panel(generate_readings(), timeline), weather=weather, weather_names=("temperature",)
    )
    model = randomise_zero_parameters(build_fitted_model(MixerSettings(), panel, None)).eval()
    batch = load_batch(model, panel, [210])
    assert_identical(model(batch), model(batch))
    for overrides in ({"holiday": ~batch.holiday}, {"weather": batch.weather + 50}):
        assert not torch.allclose(model(batch._replace(**overrides)), model(batch))


def test_flops_and_state_size_are_linear_in_the_location_count():
    def measure_cost(location_count):
        panel = replace(build_panel(generate_readings(nodes=location_count)), graph=None, grid=None)
        model = build_fitted_model(MixerSettings(), panel, None)
        with FlopCounterMode(display=False) as counter:
            model(load_batch(model, panel, [210])).sum().backward()
        return counter.get_total_flops(), sum(x.numel() for x in model.state_dict().values())

    small, medium, large = np.array([measure_cost(count) for count in (10, 110, 210)])
    assert (large - medium).tolist() == (medium - small).tolist()


def test_neighbours_are_the_most_correlated_locations():
    generator = np.random.default_rng(0)
    signals = generator.normal(size=(500, 3))
    panel = build_panel(signals[:, [0, 1, 2, 2, 1, 0]] + 0.3 * generator.normal(size=(500, 6)))
    assert find_similar_locations(panel, (0,), 1)[1].ravel().tolist() == [5, 4, 3, 2, 1, 0]
