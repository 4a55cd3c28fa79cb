"""The optimised DSTGCN against its step-by-step reference, in float64."""

import numpy as np
import pytest
import torch

from stforecast.data.batches import Task
from stforecast.errors import UserError
from stforecast.models.dstgcn import DSTGCNSettings
from stforecast.models.dstgcn.attention import TransformAttention
from stforecast.models.dstgcn.blocks import Embedding
from stforecast.models.dstgcn.dynamic_graphs import compute_similarities
from stforecast.models.dstgcn.gru import GRU
from stforecast.storage import open_store
from tests.support import build_fitted_model, build_panel, generate_readings, load_batch
from tests.support.reference import ReferenceDSTGCN

VARIANTS = [
    {},
    {"spatial": False},
    {"temporal": False},
    {"dynamic_graph": False},
    {"gated_fusion": False},
    {"self_term": False},
    {"self_term": False, "layers": 2, "form": "sparse", "nearest": 2},
    {"recency_bias": False, "predict_change": False},
    *({"width": width} for width in (16, 32, 128)),
    *({"layers": layers} for layers in (2, 3)),
    *({"activation": name} for name in ("gelu", "tanh", "sigmoid")),
    *({"similarity": name} for name in ("pearson", "euclidean")),
    {"history": 2, "heads": 1},
    {"form": "sparse", "nearest": 2},
    {"form": "sparse", "nearest": 1, "layers": 2, "dynamic_graph": False},
    {"history": 7, "layers": 2, "temporal": False, "dynamic_graph": False},
]


@pytest.fixture(scope="module")
def build_case(tmp_path_factory):
    store = open_store(str(tmp_path_factory.mktemp("store")))
    panel = build_panel(generate_readings())

    def build_case(**overrides):
        settings = DSTGCNSettings(**overrides)
        model = build_fitted_model(settings, panel, store, targets=(1,), horizon=5).double()
        reference = ReferenceDSTGCN(settings, model.task).double()
        reference.load_state_dict(model.state_dict())
        batch = load_batch(model, panel, [0, 50, 77])
        return model, reference, batch._replace(values=batch.values.double())

    return build_case


@pytest.mark.parametrize("overrides", VARIANTS, ids=str)
def test_outputs_and_gradients_match_the_reference(build_case, overrides):
    assert_matches_reference(*build_case(**overrides))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stforecast.models.linear_maps.PREFERS_ONEDNN", False),
        ("stforecast.models.linear_maps.PREFERS_ONEDNN", True),
        ("stforecast.models.dstgcn.dynamic_graphs.MAX_DENSITY", 1),  # A is multiplied as sparse
        ("torch.compiler.is_dynamo_compiling", lambda: True),  # the GRU is the one that a GPU runs
    ],
)
def test_each_code_path_matches_the_reference(build_case, monkeypatch, name, value):
    monkeypatch.setattr(name, value)
    assert_matches_reference(*build_case())
    assert_bfloat16_matches_reference(*build_case())


def assert_matches_reference(model, reference, batch):
    actual, expected = model(batch), reference(batch)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)
    output_gradient = torch.randn_like(expected)
    actual.backward(output_gradient)
    expected.backward(output_gradient)
    for (name, weight), reference_weight in zip(
        model.named_parameters(), reference.parameters(), strict=True
    ):
        expected_gradient = reference_weight.grad
        assert expected_gradient.abs().max() > 1e-6, f"{name} has a zero gradient"
        torch.testing.assert_close(weight.grad, expected_gradient, rtol=1e-8, atol=1e-10, msg=name)


@pytest.mark.parametrize("overrides", VARIANTS[1:], ids=str)
def test_each_setting_changes_the_forecast(build_case, overrides):
    (base, _, base_batch), (variant, _, batch) = build_case(), build_case(**overrides)
    assert not torch.equal(variant(batch), base(base_batch))


def assert_bfloat16_matches_reference(model, reference, batch):
    with torch.autocast("cpu", torch.bfloat16):
        actual = model.float()(batch._replace(values=batch.values.float()))
    expected = reference(batch)
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0.1)
    actual_gradient, expected_gradient = (
        torch.cat([g.flatten() for g in torch.autograd.grad(y.sum(), network.parameters())])
        for y, network in [(actual, model), (expected, reference)]
    )
    assert (actual_gradient - expected_gradient).norm() < 0.03 * expected_gradient.norm()


def test_forecast_compiles_without_graph_breaks(build_case):
    model, _, batch = build_case(history=2)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(batch), model(batch))


def test_extreme_attention_scores_give_finite_outputs_and_gradients(build_case):
    model, _, batch = build_case()
    model.float().attention.key.weight.data *= 1e6
    forecast = model(batch._replace(values=batch.values.float()))
    forecast.sum().backward()
    assert forecast.isfinite().all() and all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("scale", [1, 30, 300])
def test_attention_gradients_match_finite_differences_at_any_score_range(scale):
    torch.manual_seed(0)
    attention = TransformAttention(DSTGCNSettings(width=4, heads=2, history=5), horizon=3).double()
    x, node = torch.randn(5, 6, 2, 4).double(), scale * torch.randn(6, 4).double()
    past, future = torch.randn(5, 2, 4).double(), scale * torch.randn(3, 2, 4).double()

    def apply_attention(past, future, node):
        return attention(x, Embedding(past, node), Embedding(future, node))

    inputs = [tensor.requires_grad_() for tensor in (past, future, node)]
    assert torch.autograd.gradcheck(apply_attention, inputs)


def test_both_graphs_have_normalised_rows(build_case):
    graphs = build_case()[0].graphs
    assert graphs.distance[0].tolist() == pytest.approx([1 / 1.3, 0.3 / 1.3, 0, 0, 0])
    assert graphs.distance[4].tolist() == [0, 0, 0, 0, 1]
    assert graphs.similarity.sum(1).tolist() == pytest.approx([1] * 5)
    assert graphs.similarity[0, 1] > graphs.similarity[0, 4]


def test_sparse_form_keeps_road_edges_and_nearest_neighbours(build_case, monkeypatch):
    monkeypatch.setattr("stforecast.models.dstgcn.dynamic_graphs.CHUNK_ROWS", 2)
    dense = build_case()[0].graphs
    is_road_edge = dense.distance > 0
    nearest = dense.similarity.masked_fill(is_road_edge, 0).argmax(1, keepdim=True)
    for count, edge_mask in [(1, is_road_edge.scatter(1, nearest, True)), (16, True)]:
        _, sparse, _ = build_case(form="sparse", nearest=count)
        torch.testing.assert_close(sparse.to_dense(sparse.graphs.distance), dense.distance)
        expected = torch.nn.functional.normalize(dense.similarity * edge_mask, p=1)
        torch.testing.assert_close(
            sparse.to_dense(sparse.graphs.similarity), expected, rtol=1e-5, atol=1e-7
        )


def test_large_networks_use_the_sparse_form_whose_size_is_linear():
    def count_elements(node_count):
        task = Task(node_count, 1, (0,), 12, 288, 0, None, edges=8 * node_count)
        model = DSTGCNSettings().build_model(task)
        return sum(tensor.numel() for tensor in model.state_dict().values())

    small, medium, large = map(count_elements, (1000, 2000, 3000))
    assert large - medium == medium - small
    with pytest.raises(UserError, match="at most 2,000"):
        DSTGCNSettings(form="dense").validate_panel(build_panel(np.ones((2, 2001))))


@pytest.mark.parametrize(
    ("measure", "expected"),
    [("cosine", 10 / 14), ("pearson", -1), ("euclidean", 1 - (8 / 3) ** 0.5)],
)
def test_similarity_measures_give_known_values(measure, expected):
    scores = compute_similarities(torch.tensor([[1.0, 2, 3], [3, 2, 1]]), measure)
    assert scores[0].tolist() == pytest.approx([1, expected])


def test_gru_matches_torch_gru():
    gru, torch_gru, x = GRU(4), torch.nn.GRU(4, 4), torch.randn(6, 3, 4)
    torch_gru.load_state_dict(
        {
            "weight_ih_l0": gru.input.weight,
            "bias_ih_l0": gru.input.bias,
            "weight_hh_l0": gru.state.weight,
            "bias_hh_l0": torch.zeros(12),
        }
    )
    torch.testing.assert_close(gru(x), torch_gru(x)[0])
