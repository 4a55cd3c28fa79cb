"""The published networks: their sizes, layers, settings and training.

test_models.py checks the model contract, and test_workers.py checks DDP.
"""

import itertools
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pydantic import ValidationError

from stforecast.data.batches import Task
from stforecast.errors import UserError
from stforecast.evaluation.evaluator import Evaluator
from stforecast.models.published.graphs import build_hop_operators, propagate
from stforecast.models.published.layers import BatchNorm, Dropout, GatedConvolution, attend
from stforecast.models.registry import BUILT_IN_MODELS, PUBLISHED_MODELS
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store
from stforecast.training.settings import TrainingSettings
from stforecast.training.trainer import Trainer
from stforecast.training.warm_start import has_compatible_parameter_shapes, warm_start
from tests.support import (
    assert_identical,
    build_fitted_model,
    build_panel,
    generate_readings,
    load_batch,
)
from tests.support.published import build_small_settings

PANEL = build_panel(generate_readings())
PEMS08 = Task(170, 1, (0,), horizon=12, slots_per_day=288, weather=0, grid=None)
BIKE_NYC = Task(128, 2, (0, 1), horizon=1, slots_per_day=24, weather=0, grid=(16, 8))
MOVING_MNIST = Task(256, 16, tuple(range(16)), 10, slots_per_day=24, weather=0, grid=(16, 16))


def build_small_model(kind, panel=PANEL, **overrides):
    return build_fitted_model(build_small_settings(kind, **overrides), panel, None)


@pytest.mark.parametrize(
    ("kind", "task", "fields", "expected_count"),
    [  # the authors' count, less the parameters that cannot change their model's output
        ("gwnet", PEMS08, {}, 308_660 - 15_712),
        ("mtgnn", PEMS08, {}, 352_764 - 3_168),
        ("agcrn", PEMS08, {}, 150_112),
        ("staeformer", PEMS08, {}, 1_223_460),
        ("dcrnn", PEMS08, {}, 372_352),
        ("dgcrn", PEMS08, {}, 196_481 - 3_280),
        ("stjgcn", replace(PEMS08, channels=3), {}, 310_284 - 2_112),
        ("dmstgcn", replace(PEMS08, channels=2), {}, 539_468 - 30_560),
        ("astgnn", PEMS08, {}, 462_145 - 768),
        ("stmetanet", PEMS08, {}, 84_869),
        ("convlstm", MOVING_MNIST, {"widths": (128, 64, 64), "kernel_size": 5}, 7_585_296),
        ("st3dnet", BIKE_NYC, {}, 540_696),
    ],
)
def test_parameter_count_matches_the_authors(kind, task, fields, expected_count):
    model = BUILT_IN_MODELS[kind](**fields).build_model(task)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected_count


@pytest.mark.parametrize("kind", PUBLISHED_MODELS)
class TestEveryNetwork:
    def test_resumed_training_gives_the_weights_of_an_uninterrupted_run(self, kind, tmp_path):
        defaults, store = BUILT_IN_MODELS[kind].training_defaults, open_store(str(tmp_path))
        settings, origins = TrainingSettings(**defaults | {"epochs": 2}), np.arange(180, 190)

        def train_model(key, epoch_count=2):
            evaluator = Evaluator(build_small_model(kind), PANEL, Runtime(torch.device("cpu")))
            trainer = Trainer(evaluator, settings, origins, origins, store, key)
            assert list(itertools.islice(trainer.run_epochs(), epoch_count))
            return {name: x.clone() for name, x in evaluator.model.state_dict().items()}

        interrupted = train_model("resumed", epoch_count=1)
        resumed = train_model("resumed", epoch_count=1)
        assert_identical(resumed, train_model("uninterrupted"))
        assert any(not torch.equal(resumed[name], interrupted[name]) for name in resumed)

    def test_bfloat16_approximates_the_forecast_and_reaches_every_parameter(self, kind):
        model = build_small_model(kind, dropout=0)
        batch = load_batch(model, PANEL, range(200, 216))
        with torch.autocast("cpu", torch.bfloat16):
            forecast = model(batch)
        forecast.sum().backward()
        assert [name for name, x in model.named_parameters() if x.grad is None] == []
        assert forecast.dtype == torch.float32
        assert (forecast - model(batch)).abs().mean() < 0.02 * model.scaler.std[0]

    def test_a_warm_start_accepts_other_locations(self, kind):
        parent = build_small_model(kind, neighbours=2)
        model = build_small_model(kind, build_panel(generate_readings(nodes=4)), neighbours=2)
        is_tied_to_the_grid = kind == "st3dnet"  # it has weights for each cell
        assert has_compatible_parameter_shapes(model, parent) != is_tied_to_the_grid
        if not is_tied_to_the_grid:
            warm_start(model, "dxab", parent, "abcde")
            assert_identical(model.head.state_dict(), parent.head.state_dict())


def test_a_network_is_imported_only_when_its_kind_is_looked_up(monkeypatch):
    module_name = "stforecast.models.published.gwnet"
    monkeypatch.setitem(sys.modules, module_name, None)  # so that importing it fails
    assert "gwnet" in list(BUILT_IN_MODELS) and "gwnet" in BUILT_IN_MODELS
    assert BUILT_IN_MODELS["st3dnet"].plugin_hash is None
    with pytest.raises(ImportError, match=module_name):
        BUILT_IN_MODELS["gwnet"]


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("gwnet", {"history": 14}, "receptive field of 4 blocks, 13 steps; set blocks to 5"),
        ("dmstgcn", {"history": 25}, "set blocks to 8"),
        ("staeformer", {"heads": 5}, r"heads \(5\) must divide .*embedding_width \(152\)"),
        ("astgnn", {"width": 12}, r"heads \(8\) must divide width \(12\)"),
    ],
)
def test_inconsistent_settings_are_rejected(kind, fields, message):
    with pytest.raises(ValidationError, match=message):
        BUILT_IN_MODELS[kind](**fields)


def test_batch_norm_networks_reject_a_single_location():
    with pytest.raises(UserError, match="stjgcn needs at least 2 locations, but the data has 1"):
        BUILT_IN_MODELS["stjgcn"]().validate_panel(build_panel(generate_readings(nodes=1)))


def test_hop_operators_equal_repeated_propagation():
    generator = torch.Generator().manual_seed(0)
    graph, x = torch.rand(5, 5, generator=generator), torch.rand(5, 3, generator=generator)
    first_hop = 0.1 * x + graph @ x
    expected = torch.cat([x, first_hop, 0.1 * x + graph @ first_hop], 1)
    torch.testing.assert_close(propagate(x, build_hop_operators(graph[None], 2, 0.1)[0]), expected)


def test_gated_convolution_equals_a_dilated_conv1d():
    torch.manual_seed(0)
    layer, x = GatedConvolution(width=3, dilation=2), torch.randn(4, 7, 3)
    kernel = layer.weight.unflatten(1, (2, 3)).mT
    filters, gates = F.conv1d(x.mT, kernel, layer.bias, dilation=2).mT.chunk(2, -1)
    torch.testing.assert_close(layer(x), filters.tanh() * gates.sigmoid())


@pytest.mark.parametrize("length", [12, 40])  # unfused and fused
def test_attention_equals_its_definition(length):
    query, key, value = torch.randn(3, 2, 3, 2, length, 4, dtype=torch.float64)
    mask = query.new_full((length, length), -torch.inf).triu(1)
    weights = torch.einsum("...qd,...kd->...qk", query, key).exp().tril()
    expected = weights / weights.sum(-1, keepdim=True) @ value
    torch.testing.assert_close(attend(query, key, value, mask), expected)


def test_dropout_keeps_the_mean_and_is_off_in_evaluation():
    torch.manual_seed(0)
    layer, x = Dropout(0.25), torch.ones(100_000)
    assert layer(x).unique().tolist() == pytest.approx([0, 4 / 3])
    assert layer(x).mean() == pytest.approx(1, abs=0.01)
    assert_identical(layer.eval()(x), x)


def test_batch_norm_has_unbiased_statistics_after_two_batches():
    torch.manual_seed(0)
    layer, x = BatchNorm(3), 5 + 0.1 * torch.randn(100, 50, 3)
    expected, _ = layer(x), layer(x)
    torch.testing.assert_close(layer.eval()(x), expected, rtol=0, atol=0.01)


def test_astgnn_decodes_all_steps_at_once_as_it_does_one_by_one():
    model = build_fitted_model(build_small_settings("astgnn", layers=2), PANEL, None, horizon=5)
    batch = load_batch(model, PANEL, [210, 220])
    torch.testing.assert_close(model.train()(batch), model.eval()(batch))


def test_stjgcn_computes_only_the_steps_that_reach_the_output():
    model = BUILT_IN_MODELS["stjgcn"]().build_model(PEMS08)
    assert model.steps == [list(range(12)), [1, 3, 5, 7, 9, 11], [3, 7, 11], [7, 11], [11]]


def test_stmetanet_reads_the_heaviest_edges_in_each_direction():
    coordinates = np.array([[1, 5], [3, 5], [1, 5], [3, 5], [np.nan, np.nan]])
    model = build_small_model("stmetanet", replace(PANEL, coordinates=coordinates), neighbours=1)
    assert model.neighbours[:, 1].tolist() == [[1, 0], [1, 2]]  # the chain is 0, 1, 2, 3
    torch.testing.assert_close(model.edge_weights[:, 1], torch.tensor([[1, 0.3], [1, 0.6]]))
    assert model.edge_weights[:, 4].tolist() == [[1, 0], [1, 0]]
    assert model.coordinates.T.tolist() == [[-1, 1, -1, 1, 0], [0] * 5]


def test_convlstm_cell_follows_the_papers_equations():
    layer = build_small_model("convlstm").encoder[0]
    torch.nn.init.normal_(layer.peepholes)
    x, hidden, cell = torch.randn(3, 2, 5, 6), torch.randn(3, 4, 5, 6), torch.randn(3, 4, 5, 6)
    w_x, w_h = layer.convolution.weight.split([2, 4], 1)
    terms = F.conv2d(x, w_x, layer.convolution.bias, padding=1) + F.conv2d(hidden, w_h, padding=1)
    (i, f, c, o), (w_ci, w_cf, w_co) = terms.chunk(4, 1), layer.peepholes[..., None, None]
    next_cell = (f + w_cf * cell).sigmoid() * cell + (i + w_ci * cell).sigmoid() * c.tanh()
    next_hidden = (o + w_co * next_cell).sigmoid() * next_cell.tanh()
    actual = layer([x.movedim(1, -1)], (hidden.movedim(1, -1), cell.movedim(1, -1)))
    torch.testing.assert_close([state.movedim(-1, 1) for state in actual], [next_hidden, next_cell])
