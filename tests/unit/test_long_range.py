"""The mixer's decoder for long horizons, and its inputs."""

from dataclasses import replace
from datetime import date, datetime, timedelta

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from stforecast.data.batches import Task
from stforecast.data.references import ReferenceLags, ReferenceLoader
from stforecast.data.step_sampling import StepSampler
from stforecast.data.timeline import Timeline
from stforecast.data.weekly_medians import compute_median
from stforecast.models.mixer import MixerSettings, decoder
from stforecast.models.mixer.level_shifts import shift_levels
from tests.support import (
    HOURLY,
    assert_identical,
    build_fitted_model,
    build_panel,
    generate_readings,
    load_batch,
)

CPU, WEEK, YEAR = torch.device("cpu"), 168, 365 * 24


def load_references(panel, origin, horizon, year=False):
    loader = ReferenceLoader(panel, (0,), horizon, ReferenceLags(year), CPU)
    origins = torch.tensor([origin])
    return loader.load_references(origins, origins[:, None] + torch.arange(1, horizon + 1))


def forecast_quantiles(model, panel, origin):
    with torch.no_grad():
        return model.eval()(load_batch(model, panel, [origin]))[0]


def test_median_of_five_matches_numpy():
    values = torch.randn(5, 200, generator=torch.Generator().manual_seed(0))
    np.testing.assert_array_equal(compute_median(values), np.median(values, 0))
    assert compute_median(torch.tensor([2, torch.nan, 6, torch.nan, torch.nan])) == 4


def test_references_are_the_latest_readings_at_the_same_time():
    references = load_references(build_panel(np.arange(11000.0)), 10000, 400, year=True)
    for step, day, week in [
        (1, 9977, 9833),
        (24, 10000, 9856),
        (25, 9977, 9857),
        (400, 9992, 9896),
    ]:
        selected = references.select_steps(slice(step - 1, step))
        assert selected.days.ravel().tolist() == [day - 24 * n for n in range(14)]
        assert selected.weeks.ravel().tolist() == [week - WEEK * n for n in range(10)]
        assert selected.medians[0].item() == week - 2 * WEEK
    # The step 10001 is in February 2025, so its previous year includes 29 February.
    assert references.years[:, 0, 0].ravel().tolist() == [10001 - 364 * 24, 10001 - 366 * 24]


def test_references_follow_the_local_clock_and_skip_holidays():
    timeline = Timeline(
        datetime(2024, 3, 1), timedelta(hours=1), "Europe/Paris", (date(2024, 3, 26),)
    )
    hours = timeline.get_timestamps(np.arange(800)).hour.to_numpy(float)
    references = load_references(build_panel(hours, timeline), 770, 1)  # 2 April, 05:00
    assert references.days.unique().tolist() == [5]
    np.testing.assert_array_equal(references.weeks.ravel()[:5], [np.nan, 5, 5, 5, np.nan])


@pytest.mark.parametrize("timezone", [None, "Europe/Paris"])
def test_forecast_with_the_previous_year_reads_only_its_stated_past(timezone):
    timeline, origin = replace(HOURLY, timezone=timezone), 10890  # a clock change follows
    readings = generate_readings(11700, nodes=2, channels=1)
    panel = build_panel(readings.copy(), timeline)
    model = build_fitted_model(MixerSettings(), panel, None, horizon=720, training_steps=9600)
    assert model.reads_year
    start = origin - 24 * model.lags.max_days - 7
    later = replace(timeline, start=timeline.start + start * timeline.interval)
    shortest = build_panel(readings[start : origin + 1].copy(), later)
    torch.testing.assert_close(
        forecast_quantiles(model, shortest, origin - start),
        forecast_quantiles(model, panel, origin),
    )
    loaded = MixerSettings().build_model(model.task)
    loaded.load_state_dict(model.state_dict())
    assert loaded.lags == model.lags


def test_unusual_date_of_the_previous_year_lowers_the_forecast():
    readings = np.full((11160, 3), 100.0)
    readings[2400:2424] = 30  # 10 April 2024
    panel = build_panel(readings)
    model = build_fitted_model(MixerSettings(), panel, None, horizon=72, training_steps=9600)
    model.decoder.head.weight.data.zero_()  # leaves the prior coefficients
    days = forecast_quantiles(model, panel, 2400 + YEAR - 25)[..., 6].reshape(3, -1).mean(1)
    assert days[1:].tolist() == pytest.approx([100 - 0.4 * 70, 100], abs=0.5)


def test_quantiles_are_ordered_and_independent_of_chunks(monkeypatch):
    panel = build_panel(generate_readings(600))
    model = build_fitted_model(MixerSettings(), panel, None, targets=(0, 1), horizon=50)
    quantiles = forecast_quantiles(model, panel, 500)
    assert quantiles.shape == (50, 5, 2, 13) and (quantiles.diff() >= 0).all()
    monkeypatch.setattr(decoder, "CPU_CHUNK_TARGETS", 1)
    torch.testing.assert_close(forecast_quantiles(model, panel, 500), quantiles)


def test_training_flops_do_not_grow_with_the_horizon():
    panel = build_panel(generate_readings(1200))

    def count_flops(horizon):
        model = build_fitted_model(MixerSettings(), panel, None, horizon=horizon)
        loader = model.create_loader(panel)
        loader.sampler.draw_steps(np.random.default_rng(0))
        with FlopCounterMode(display=False) as counter:
            model(loader.load_inputs(np.array([300]), sampled=True)).sum().backward()
        return counter.get_total_flops()

    assert count_flops(24) == count_flops(720) > 0


@pytest.mark.parametrize(
    ("minutes", "horizon", "expected"), [(5, 36, 36), (5, 288, 72), (1, 600, 72), (60, 48, 12)]
)
def test_encoder_forecasts_the_first_six_hours(minutes, horizon, expected):
    task = Task(3, 1, (0,), horizon, 1440 // minutes, weather=0, grid=None)
    assert MixerSettings().build_model(task).window == expected


def test_sampled_steps_cover_the_horizon_and_are_counted():
    panel, origins = build_panel(generate_readings(600)), np.arange(500)
    sampler = StepSampler(panel, (1,), 48, 8, CPU)
    sampler.draw_steps(np.random.default_rng(0))
    samples = sampler.list_samples(origins)
    origins, steps = map(np.array, sampler.get_steps(torch.from_numpy(samples), sampled=True))
    assert origins.tolist() == 4 * list(range(500)) and (steps[:500] != steps[500:1000]).any()
    assert np.unique(steps).tolist() == list(range(1, 49))
    assert sampler.count_targets(samples) == panel.observed[origins[:, None] + steps, :, 1].sum()


def test_level_shift_scales_only_earlier_readings():
    references = load_references(build_panel(np.full((2000, 4), 100.0)), 1990, 3)
    arguments = torch.arange(1, 4)[None] / 24, torch.zeros(2, 1, 4)
    torch.manual_seed(0)
    shifted = shift_levels(references, 1, *arguments)
    assert_identical(shifted.recent[0], references.recent[0])
    factors = shifted.weeks[-1] / 100
    assert (factors != 1).all()
    torch.testing.assert_close(shifted.weeks[5], 100 * factors)
    torch.testing.assert_close(shift_levels(references, 0, *arguments), references)
