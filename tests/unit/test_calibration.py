"""The quantile head and conformal scaling, on data whose quantiles are known."""

import numpy as np
import pytest
import torch

from stforecast import UserError
from stforecast.data.batches import Lags, Task
from stforecast.evaluation import evaluator as evaluator_module
from stforecast.evaluation.calibrated_model import calibrate_model
from stforecast.evaluation.evaluator import Evaluator
from stforecast.evaluation.levels import (
    KNOT_LOGITS,
    format_quantile_column,
    interpolate_quantiles,
    validate_quantiles,
)
from stforecast.evaluation.quantile_head import fit_quantile_head
from stforecast.models.base import Forecaster
from stforecast.models.quantiles import QUANTILE_LEVELS
from stforecast.runtime.process import Runtime
from tests.support import build_panel

DAY_COUNT, LOCATION_COUNT = 90, 12
HOURS = np.arange(24 * DAY_COUNT) % 24
SHAPE = (len(HOURS), LOCATION_COUNT)
TRAINING, VALIDATION, TEST = (np.arange(start, start + 710) for start in (0, 720, 1440))


class Constant(Forecaster):
    """Forecasts `medians` [N], with logistic quantiles if it has a `scale`."""

    def __init__(self, task, medians, scale):
        super().__init__(task, Lags(recent=12))
        self.medians, self.scale, self.has_quantiles = medians, scale, scale is not None

    def forward(self, batch):
        value = self.medians[:, None].expand(len(batch.day), self.task.horizon, -1, 1)
        if not self.has_quantiles:
            return value
        return value[..., None] + self.scale * torch.tensor(QUANTILE_LEVELS).logit()


def build_evaluator(readings, medians=1000.0, scale=None):
    panel = build_panel(readings)
    medians = torch.as_tensor(medians).float().expand(len(panel.locations))
    model = Constant(Task.from_panel(panel, (0,), 2), medians, scale)
    model.scaler.fit_buffers(panel)
    return Evaluator(model, panel, Runtime(torch.device("cpu"))), panel


def compute_test_offsets(calibrated, evaluator, quantiles):
    """Return [len(quantiles), len(TEST), N] at step 1, after checking the order of all knots."""
    offsets = calibrated.compute_offsets(evaluator.compute_prediction(TEST))
    assert (offsets.diff(dim=0) >= 0).all()
    return interpolate_quantiles(offsets, quantiles)[:, :, 0, :, 0].numpy()


def test_interpolation_is_exact_for_a_logistic_distribution():
    quantiles = [0.005, 0.01, 0.33, 0.5, 0.98]
    expected = torch.tensor(quantiles).logit()
    torch.testing.assert_close(interpolate_quantiles(KNOT_LOGITS, quantiles), expected)


def test_requested_quantiles_are_sorted_and_named():
    quantiles = validate_quantiles([0.975, 0.07, 0.1, 0.1, np.float32(0.3)])
    assert [*map(format_quantile_column, quantiles)] == ["q7", "q10", "q30", "q97.5"]


@pytest.mark.parametrize("quantiles", [[10], [0.001], [np.nan], "0.1,0.9", [None]])
def test_invalid_quantiles_are_rejected(quantiles):
    with pytest.raises(UserError, match=r"quantiles: list numbers from 0\.005 to 0\.995"):
        validate_quantiles(quantiles)


def test_head_follows_the_hour_and_the_recent_variation():
    generator = np.random.default_rng(0)
    is_volatile = (generator.random((DAY_COUNT // 5, LOCATION_COUNT)) < 0.3).repeat(120, axis=0)
    scale = np.where(is_volatile, 20, 4) * (1.5 + np.sin(HOURS * np.pi / 12))[:, None]
    evaluator, panel = build_evaluator(generator.logistic(1000, scale))
    head = fit_quantile_head(evaluator, panel.slice_before_step(720), TRAINING)
    calibrated = calibrate_model(evaluator, VALIDATION, head)
    lower, median, upper = compute_test_offsets(calibrated, evaluator, [0.05, 0.5, 0.95])
    residuals = panel.values[TEST + 1, :, 0] - 1000
    is_inside = (lower <= residuals) & (residuals <= upper)
    assert not median.any()
    for mask in (is_volatile[TEST], ~is_volatile[TEST], HOURS[TEST] < 12, HOURS[TEST] >= 12):
        assert is_inside[mask].mean() == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("true_scale", [3, 5, 15])
def test_calibration_recovers_the_scale_of_the_errors(true_scale):
    readings = np.random.default_rng(0).logistic(1000, true_scale, SHAPE)
    evaluator, _ = build_evaluator(readings, scale=5)
    quantiles = np.array([0.05, 0.25, 0.9])
    offsets = compute_test_offsets(calibrate_model(evaluator, VALIDATION), evaluator, quantiles)
    expected = true_scale * np.log(quantiles / (1 - quantiles))
    np.testing.assert_allclose(offsets.mean((1, 2)), expected, rtol=0.07)


def test_two_days_of_two_series_keep_correct_quantiles_close():
    readings = np.random.default_rng(0).logistic(1000, 5, (len(HOURS), 2))
    evaluator, _ = build_evaluator(readings, scale=5)
    (upper,) = compute_test_offsets(calibrate_model(evaluator, VALIDATION[:48]), evaluator, [0.95])
    np.testing.assert_allclose(upper, 5 * np.log(19), rtol=0.25)


def test_sparse_series_do_not_narrow_the_quantiles_of_busy_ones():
    rates = np.array([0.02] * 10 + [100] * 2)
    evaluator, panel = build_evaluator(
        np.random.default_rng(0).poisson(rates, SHAPE), rates.round()
    )
    head = fit_quantile_head(evaluator, panel.slice_before_step(720), TRAINING)
    calibrated = calibrate_model(evaluator, VALIDATION, head)
    offsets = compute_test_offsets(calibrated, evaluator, [0.1, 0.8])
    np.testing.assert_allclose(offsets[..., 10:].mean((1, 2)), [-12.8, 8.4], rtol=0.15)
    assert np.abs(offsets[..., :10]).mean() < 0.02


def test_only_crps_and_coverage_are_sampled_and_neither_depends_on_the_batch_size(monkeypatch):
    evaluator, _ = build_evaluator(np.random.default_rng(0).logistic(1000, 5, SHAPE), scale=5)
    compute_offsets = calibrate_model(evaluator, VALIDATION).compute_offsets
    exact = evaluator.compute_errors(TEST, compute_offsets).compute_metrics()
    monkeypatch.setattr(evaluator_module, "MAX_QUANTILE_TARGETS", 5000)
    sampled = evaluator.compute_errors(TEST, compute_offsets).compute_metrics()
    assert (sampled["count"], sampled["mae"]) == pytest.approx((exact["count"], exact["mae"]))
    assert sampled["crps"] != exact["crps"] and sampled == pytest.approx(exact, rel=0.04)
    evaluator.model.cpu_micro_batch_size = 7
    assert evaluator.compute_errors(TEST, compute_offsets).compute_metrics() == pytest.approx(
        sampled
    )
