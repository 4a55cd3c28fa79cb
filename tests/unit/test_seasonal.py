"""The seasonal baselines at any horizon, and splits by date."""

from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pytest

from stforecast import UserError
from stforecast.config import load_config
from stforecast.data.splits import SplitSettings, split_panel
from stforecast.models.naive import LastDaySettings, LastWeekSettings, WeeklyMedianSettings
from stforecast.runs.run import Run
from tests.support import HOURLY, build_fitted_model, build_panel, get_frame, load_batch

MADRID = replace(HOURLY, start=datetime(2024, 3, 1), timezone="Europe/Madrid")


def compute_forecast(settings, panel, origins, horizon):
    model = build_fitted_model(settings, panel, None, horizon=horizon)
    return model(load_batch(model, panel, origins))[..., 0, 0].numpy()


@pytest.mark.parametrize(
    ("settings", "period_days", "period_count"),
    [(LastDaySettings(), 1, 1), (LastWeekSettings(), 7, 1), (WeeklyMedianSettings(), 7, 5)],
    ids=lambda value: getattr(value, "kind", value),
)
def test_forecast_is_the_median_of_the_latest_periods_across_clock_changes(
    settings, period_days, period_count
):
    random = np.random.default_rng(0)
    readings = random.uniform(10, 100, 6400)
    readings[random.random(6400) < 0.2] = np.nan
    panel, horizon = build_panel(readings, MADRID), 400
    origins = [300, 700, 721, 800, 5592, 5759, 5760, 5761, 5800]  # clocks change at 721 and 5761
    local_times = get_frame(panel).index.tz_localize(None).to_pydatetime()
    first_steps = {time: step for step, time in reversed(list(enumerate(local_times)))}
    period = period_days * 24 * HOURLY.interval

    def compute_expected(origin, step):
        time, latest_time = (
            local_times[origin + step] - period,
            max(local_times[origin - 1 : origin + 1]),
        )
        while time > latest_time:
            time -= period
        steps = [first_steps.get(time - k * period) for k in range(period_count)]
        values = [readings[s] for s in steps if s is not None and not np.isnan(readings[s])]
        return np.median(values) if values else panel.values[origin, 0, 0]

    expected = [[compute_expected(o, q) for q in range(1, horizon + 1)] for o in origins]
    np.testing.assert_allclose(compute_forecast(settings, panel, origins, horizon), expected, 1e-6)


def test_stored_last_week_keeps_the_latest_reading_beyond_a_week():
    settings = LastWeekSettings(**LastWeekSettings.stored_defaults)
    (forecast,) = compute_forecast(settings, build_panel(np.arange(400)), [299], 170)
    assert forecast.tolist() == [*range(132, 300), 299, 299]


@pytest.mark.parametrize(
    ("validation", "test", "expected_starts"),
    [
        (date(2024, 3, 21), "2024-04-02", (479, 766)),  # UTC+1, then UTC+2
        ("2d", "2024-04-02T06:30", (725, 773)),
        (0.1, "2024-04-02T00:00Z", (668, 768)),
        ("2024-03-21", 0.2, (479, 800)),
    ],
)
def test_split_dates_are_local_and_mix_with_other_sizes(validation, test, expected_starts):
    settings = SplitSettings(validation=validation, test=test)
    assert SplitSettings(**settings.model_dump(mode="json")) == settings
    _, *splits = split_panel(build_panel(np.ones(1000), MADRID), settings, 3, (0,))
    assert tuple(split.span.start for split in splits) == expected_starts


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"test": "2025-01-01"}, "split.test: 2025-01-01 is out of range"),
        ({"test": "9999-12-31"}, "split.test: 9999-12-31 is out of range"),
        ({"validation": "2024-02-01"}, "split.validation: 2024-02-01 is out of range"),
        (
            {"validation": "2024-04-02", "test": "2024-04-01"},
            "test span starts after 2024-03-31 23",
        ),
        ({"test": "2024-13-01"}, "split.test: '2024-13-01' is not a date"),
    ],
)
def test_invalid_split_date_is_rejected(split, message):
    with pytest.raises(UserError, match=message):
        settings = load_config({"data": {"simulated": {}}, "split": split}).split
        split_panel(build_panel(np.ones(1000), MADRID), settings, 3, (0,))


def test_fold_has_another_id_than_a_run_with_its_split():
    run = Run(load_config(), "snapshot", (0,), True, "label")
    fold = replace(run, is_backtest=True)
    assert fold.id != run.id and fold.comparison_id != run.comparison_id
