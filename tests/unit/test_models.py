"""The contract of every model, and the naive baselines' known values."""

from dataclasses import replace
from datetime import date

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from stforecast.data.batches import Task
from stforecast.data.snapshot import PanelMetadata
from stforecast.evaluation.calibrated_model import CalibratedModel
from stforecast.forecasting.bundle import FALLBACK_SETTINGS, Bundle, BundleMetadata
from stforecast.models.plugins.contract import check_on_simulated_data
from stforecast.models.registry import BUILT_IN_MODELS, PUBLISHED_MODELS, describe_models
from stforecast.storage import open_store
from stforecast.version import __version__
from tests.support import (
    HOURLY,
    assert_identical,
    build_fitted_model,
    build_panel,
    generate_readings,
    load_batch,
    randomise_zero_parameters,
)
from tests.support.published import build_small_settings

TRAINABLE_KINDS = ["mixer", "dstgcn", "stresnet", "stid", *PUBLISHED_MODELS]
PARAMETER_FREE_KINDS = [k for k in BUILT_IN_MODELS if k not in (*TRAINABLE_KINDS, "chronos")]
MIN_GRADIENT = 1e-9  # far above the rounding error of float64


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return open_store(str(tmp_path_factory.mktemp("store")))


def build_randomised_model(kind, panel, store, **options):
    model = build_fitted_model(build_small_settings(kind), panel, store, **options)
    return randomise_zero_parameters(model)


def compute_forecast(model, panel, origins):
    with torch.no_grad():
        return model.eval().predict(load_batch(model, panel, origins))


@pytest.mark.parametrize("kind", BUILT_IN_MODELS)
class TestEveryModel:
    def test_passes_the_contract_check(self, kind):
        check_on_simulated_data(build_small_settings(kind))

    def test_is_causal_when_the_horizon_exceeds_the_weekly_lag(self, kind):
        check_on_simulated_data(build_small_settings(kind), 170, ["causality"])

    def test_bundle_round_trip_preserves_the_forecast(self, kind, store):
        panel = build_panel(generate_readings())
        model = build_randomised_model(kind, panel, store, targets=(0, 1))
        fallback = build_fitted_model(FALLBACK_SETTINGS, panel, store, targets=(0, 1))
        calibrated = (CalibratedModel(member, torch.zeros(1)) for member in (model, fallback))
        settings = build_small_settings(kind)
        metadata = BundleMetadata(
            run_id=kind,
            snapshot_id="",
            model_version=settings.model_version,
            package_version=__version__,
            task=model.task,
            config={
                "model": settings.model_dump(),
                "training": {"precision": "auto"},
                "data": {"interval": None},
            },
            panel=PanelMetadata.from_panel(panel),
            fitted_steps=0,
            untrained=[],
        )
        Bundle(metadata, settings, *calibrated, profile=None).write(store)
        loaded = Bundle.read(store, kind).primary.model
        expected = compute_forecast(model, panel, [0, 220])
        assert_identical(compute_forecast(loaded, panel, [0, 220]), expected)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        *((kind, {}) for kind in TRAINABLE_KINDS),
        ("mixer", {"days": 0, "weeks": 0}),
        ("mixer", {"days": 0, "weeks": 0, "averages": False}),
        ("dstgcn", {"form": "sparse", "nearest": 2}),
        ("stresnet", {"batch_norm": False}),
    ],
    ids=str,
)
def test_every_parameter_has_a_finite_nonzero_gradient(kind, overrides, store):
    timeline = replace(HOURLY, holidays=(date(2024, 1, 3),))
    panel = build_panel(generate_readings(400), timeline)
    settings = BUILT_IN_MODELS[kind](**overrides)
    model = build_fitted_model(settings, panel, store, training_steps=400)
    model = randomise_zero_parameters(model).double()
    batch = load_batch(model, panel, [210, 220, 300, 390])
    forecast = model(
        tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, batch)
    )
    forecast.backward(torch.randn_like(forecast))

    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert gradients and all(gradient.isfinite().all() for gradient in gradients.values())
    zero_names = {name for name, grad in gradients.items() if grad.abs().max() < MIN_GRADIENT}
    expected_zero_names = set()
    if kind == "stresnet" and settings.batch_norm:
        # The first convolution of a residual unit feeds only a BatchNorm, which subtracts the
        # batch mean and so cancels that convolution's bias.
        expected_zero_names = {
            f"branches.{branch}.units.{unit}.2.bias" for branch, unit in np.ndindex(3, 4)
        }
    assert zero_names == expected_zero_names


def test_listed_requirements_are_those_of_the_settings():
    listed = {row["kind"]: row["requires"] for row in describe_models()}
    for kind, settings in BUILT_IN_MODELS.items():
        expected = "graph" if settings.needs_graph else "grid" if settings.needs_grid else None
        assert listed[kind] == expected, kind


@pytest.mark.parametrize("kind", TRAINABLE_KINDS)
def test_every_parameter_is_in_the_autograd_graph_with_one_step(kind, store):
    """DDP and Muon require this. A gradient may be 0: attention over one step is constant."""
    overrides = {"history": 1} if "history" in BUILT_IN_MODELS[kind].model_fields else {}
    panel = build_panel(generate_readings())
    model = build_fitted_model(BUILT_IN_MODELS[kind](**overrides), panel, store, horizon=1)
    model(load_batch(model, panel, [210, 220])).sum().backward()
    assert model.is_trainable
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name


@pytest.mark.parametrize("kind", PARAMETER_FREE_KINDS)
def test_parameter_free_model_forecasts_constant_readings_after_fit_buffers(kind, store):
    levels = torch.tensor([10.0, 20, 30, 40, 50])
    panel = build_panel(np.tile(levels, (240, 1)))
    overrides = {"history": 1} if "history" in BUILT_IN_MODELS[kind].model_fields else {}
    model = build_fitted_model(BUILT_IN_MODELS[kind](**overrides), panel, store, horizon=1)
    forecast = model(load_batch(model, panel, [210, 220]))
    assert not model.is_trainable and not forecast.requires_grad
    assert list(model.parameters()) == model.get_muon_parameters() == []
    tolerance = 0.2 if kind == "svr" else 1e-3  # SVR ignores errors below epsilon * std = 0.14
    torch.testing.assert_close(forecast[:, 0, :, 0], levels.expand(2, -1), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "expected_count"),
    [
        ("mixer", 2 + 3 * 3),  # input and time projections, and 3 matrices in each block
        ("dstgcn", 4 + 1 + 2 * 7 + 3),  # embeddings, input projection, blocks, attention
        ("stresnet", 2),  # the external factors' MLP
        ("stid", 1 + 3 * 2),  # input projection, and 2 matrices in each block
    ],
)
def test_muon_parameters_are_the_linear_weights_outside_the_output_head(kind, expected_count):
    task = Task.from_panel(build_panel(generate_readings()), (0,), 2)
    model = BUILT_IN_MODELS[kind]().build_model(task)
    names = {parameter: name for name, parameter in model.named_parameters()}
    muon_names = [names[parameter] for parameter in model.get_muon_parameters()]
    assert len(muon_names) == expected_count
    # Checkpoints of the first release hold Muon's state for exactly these weights.
    assert muon_names == [
        f"{name}.weight"
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and "head" not in name
    ]
    assert model.get_output_head() is getattr(model, "head", None)


def test_last_week_falls_back_to_the_latest_observed_reading(store):
    readings = np.arange(240.0)
    readings[[44, 209, 210]] = np.nan
    panel = build_panel(readings)
    model = build_fitted_model(BUILT_IN_MODELS["last_week"](), panel, store)
    assert compute_forecast(model, panel, [210]).ravel().tolist() == [43, 208, 45]


def test_historical_average_falls_back_from_weekday_to_slot_to_location(store):
    readings = np.full(400, np.nan)
    readings[[1, 169]] = 10, 20  # two Mondays at 01:00
    readings[[25, 26]] = 90, 60  # a Tuesday at 01:00 and 02:00
    readings[200:] = 1000  # after the training span
    panel = build_panel(readings)
    model = build_fitted_model(BUILT_IN_MODELS["historical_average"](), panel, store)
    location_mean = (10 + 20 + 90 + 60) / 4
    assert compute_forecast(model, panel, [336]).ravel().tolist() == [15, 60, location_mean]
