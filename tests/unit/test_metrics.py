"""Error sums, and the metrics that are computed from them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_pinball_loss

from stforecast.evaluation.metrics import ErrorSums


def test_metrics_match_known_values():
    forecast, targets = torch.tensor([[12.0, 1, 16, 99], [10, 0, 20, np.nan]]).view(2, 4, 1, 1, 1)
    observed = torch.tensor([True, True, True, False]).view(4, 1, 1, 1)
    assert ErrorSums.from_forecasts(forecast, targets, observed).compute_metrics() == pytest.approx(
        {
            "mae": 7 / 3,
            "mse": 7,
            "rmse": 7**0.5,
            "mape": 20,
            "crps": 7 / 30,
            "coverage": None,
            "count": 3,
        }
    )


def test_coverage_counts_only_targets_that_have_an_interval():
    targets, offsets = torch.tensor([0.5, 2, 0]).view(1, 1, 3, 1), torch.tensor([1, 1, np.nan])
    offsets = torch.stack([-offsets, offsets, *[0 * offsets] * 9]).view(11, 1, 1, 3, 1)
    sums = ErrorSums.from_forecasts(0 * targets, targets, targets >= 0, offsets)
    assert sums.compute_metrics()["coverage"] == 50


def test_crps_is_the_mean_weighted_quantile_loss():
    generator = np.random.default_rng(0)
    forecast, targets = generator.normal(5, 4, (2, 6, 3, 4, 2))
    offsets, observed = (
        generator.normal(size=(11, 6, 3, 4, 2)),
        generator.random(targets.shape) < 0.7,
    )
    losses = [
        2 * observed.sum() * mean_pinball_loss(targets[observed], quantile[observed], alpha=level)
        for level, quantile in zip(np.arange(1, 10) / 10, forecast + offsets[2:], strict=True)
    ]
    sums = ErrorSums.from_forecasts(*map(torch.tensor, (forecast, targets, observed, offsets)))
    expected = np.mean(losses) / np.abs(targets[observed]).sum()
    assert sums.compute_metrics()["crps"] == pytest.approx(expected)


def test_rows_omit_steps_and_channels_without_observed_targets():
    observed = torch.tensor([[True, False], [True, True]]).view(1, 2, 1, 2)
    sums = ErrorSums.from_forecasts(
        torch.tensor([1.0, 2, 3, 4]).view(1, 2, 1, 2), 0.0 * observed, observed
    )
    rows = list(sums.iter_rows(["in", "out"]))
    assert {(row["channel"], row["step"]): row["mae"] for row in rows} == {
        **{("in", 0): 2, ("in", 1): 1, ("in", 2): 3, ("out", 0): 4, ("out", 2): 4},
        **{("all", 0): 8 / 3, ("all", 1): 1, ("all", 2): 3.5},
    }
    assert {row["mape"] for row in rows} == {None}


@given(st.integers(1, 20), st.integers(0, 99))
def test_metrics_are_independent_of_the_batch_size(batch_size, seed):
    generator = np.random.default_rng(seed)
    forecast, targets = generator.integers(0, 9, (2, 20, 3, 4, 2)).astype(float)
    observed = generator.random(targets.shape) < generator.random((20, 1, 1, 1))
    total = ErrorSums.create_empty(3, 4, 2, torch.device("cpu"))
    for batch in zip(
        *(torch.tensor(x).split(batch_size) for x in (forecast, targets, observed)), strict=True
    ):
        total += ErrorSums.from_forecasts(*batch)
    error, observed_targets = np.abs(forecast - targets)[observed], targets[observed]
    metrics = total.compute_metrics()
    assert metrics["count"] == observed.sum()
    by_location = [(np.abs(forecast - targets) ** n * observed).sum((0, 1)) for n in range(3)]
    np.testing.assert_allclose(total.by_location, by_location)
    assert metrics["mae"] == pytest.approx(error.mean())
    assert metrics["rmse"] == pytest.approx(np.sqrt(np.mean(error**2)))
    is_positive = observed_targets > 0
    assert metrics["mape"] == pytest.approx(
        100 * np.mean(error[is_positive] / observed_targets[is_positive])
    )
