"""Properties of the GPU code path that a CPU can check. benchmarks/gpu.py checks the others."""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stforecast.data.snapshot import open_snapshot, write_snapshot
from stforecast.evaluation.evaluator import Evaluator
from stforecast.models.registry import BUILT_IN_MODELS
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store
from stforecast.training.gradients import GradientAccumulator
from stforecast.training.muon import _orthogonalise_
from stforecast.training.settings import TrainingSettings
from stforecast.training.trainer import Trainer
from tests.support import assert_identical, build_fitted_model, build_panel, generate_readings

PANEL = build_panel(generate_readings())
TRAINABLE_MODELS = [
    *({"kind": kind} for kind, settings in BUILT_IN_MODELS.items() if settings.training_defaults),
    {"kind": "dstgcn", "form": "sparse"},
    {"kind": "mixer", "days": 0, "weeks": 0},
    {"kind": "mixer", "decoder_after": None},
    {"kind": "mixer", "sampled_steps": 2},
]
STRESNET = {"kind": "stresnet", "units": 0, "external": False}
LONG_RANGE_MIXER = {"kind": "mixer", "width": 8, "layers": 1, "sampled_steps": 2}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return open_store(str(tmp_path_factory.mktemp("store")))


def build_evaluator(model, store, device="cpu"):
    network = build_fitted_model(BUILT_IN_MODELS[model["kind"]](**model), PANEL, store)
    write_snapshot(store, "panel", PANEL)  # whose arrays compiled code cannot read
    return Evaluator(network, open_snapshot(store, "panel"), Runtime(torch.device(device)))


def build_accumulator(evaluator, **training):
    settings = TrainingSettings(precision="float32", **training)
    evaluator.loader.sampler.draw_steps(np.random.default_rng(0))
    return GradientAccumulator(evaluator.model, evaluator.loader, settings, evaluator.runtime)


class ForbidHostTransfers(TorchDispatchMode):
    """Rejects host-to-device copies. Device-to-host copies of meta tensors fail anyway."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten.lift_fresh.default, "a tensor is built from a list"
        for tensor in filter(torch.is_tensor, tree_leaves(arguments)):
            assert tensor.is_meta or tensor.ndim == 0, f"{operation} takes a tensor from the CPU"
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("model", TRAINABLE_MODELS, ids=str)
def test_a_micro_batch_needs_no_transfer_between_host_and_device(model, store, monkeypatch):
    evaluator = build_evaluator(model, store, "meta")
    accumulator = build_accumulator(evaluator)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # unsupported on meta
    origins, weight = torch.arange(4, device="meta"), torch.ones((), device="meta")
    with ForbidHostTransfers():
        accumulator.add_micro_batch(origins, weight)
    assert all(parameter.grad.is_meta for parameter in evaluator.model.parameters())


@pytest.mark.parametrize(
    "model, is_captured",
    [({"kind": "mixer", "decoder_after": None}, True), (LONG_RANGE_MIXER, False)],
)
def test_the_mixers_decoder_is_not_captured(model, is_captured, store, monkeypatch):
    monkeypatch.setattr("stforecast.training.trainer.CudaGraphRunner", Mock())
    evaluator, origins = build_evaluator(model, store), np.arange(20, 30)
    trainer = Trainer(evaluator, TrainingSettings(), origins, origins)
    evaluator.loader.data_device = torch.device("cuda")
    with trainer._open_graph_runner() as runner:
        assert (runner is not None) == is_captured


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_weights_and_optimiser_state_keep_their_addresses(optimiser, store):
    evaluator = build_evaluator({"kind": "mixer"}, store)
    settings = TrainingSettings(precision="float32", optimiser=optimiser, epochs=2)
    origins, tensors = np.arange(100), []
    trainer = Trainer(evaluator, settings, origins, origins, store, f"checkpoints/{optimiser}")
    for _ in trainer.run_epochs():
        state = trainer.state.optimiser.state
        tensors.append([(p.data, dict(state[p])) for p in evaluator.model.parameters()])
        assert all(parameter.grad is None for parameter in evaluator.model.parameters())
    first, second = ([tensor.data_ptr() for tensor in tree_leaves(epoch)] for epoch in tensors)
    assert first == second


@pytest.mark.parametrize("model", [{}, {"self_term": False}, {"history": 1}], ids=str)
def test_gpu_formulas_of_dstgcn_give_the_cpu_gradient(model, store, monkeypatch):
    def compute_gradient():
        evaluator = build_evaluator({"kind": "dstgcn", **model}, store)
        build_accumulator(evaluator).add_batch(np.arange(20, 24))
        return [parameter.grad for parameter in evaluator.model.parameters()]

    expected = compute_gradient()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(compute_gradient(), expected)


def test_padding_matrices_into_one_batch_changes_no_muon_update():
    generator = torch.Generator().manual_seed(0)
    shapes = [(4, 9), (12, 3), (6, 6), (1, 5)]
    batched = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
    unbatched = [matrix.clone() for matrix in batched]
    _orthogonalise_(batched)
    for matrix in unbatched:
        _orthogonalise_([matrix])
    torch.testing.assert_close(batched, unbatched)
    assert all(abs(torch.linalg.svdvals(matrix) - 1).max() < 0.35 for matrix in batched)


def compute_gradients(model, store, *batch_sizes, **training):
    evaluator = build_evaluator(model, store)
    accumulator = build_accumulator(evaluator, **training)
    for size in batch_sizes:
        accumulator.add_batch(200 + np.arange(size))
    return [parameter.grad for parameter in evaluator.model.parameters()]


@pytest.mark.parametrize("model", [STRESNET, LONG_RANGE_MIXER], ids=str)
def test_without_a_compiler_the_model_runs_uncompiled(model, store, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_identical(
        compute_gradients(model, store, 8, compile=True), compute_gradients(model, store, 8)
    )
    assert "runs uncompiled" in capsys.readouterr().err


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Record the graphs that `torch.compile` traces, without generating code."""
    graphs, torch_compile = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda *a, **k: torch_compile(*a, **k, backend=record_graph)
    )
    monkeypatch.setenv("CXX", "true")
    return graphs


@pytest.mark.parametrize("model", [STRESNET, LONG_RANGE_MIXER], ids=str)
def test_only_the_first_micro_batch_size_is_compiled(model, store, compiled_graphs):
    torch.testing.assert_close(
        compute_gradients(model, store, 8, 3, 8, compile=True),
        compute_gradients(model, store, 8, 3, 8),
    )
    assert len(compiled_graphs) == 1


def test_variants_beyond_the_recompile_limit_are_compiled(store, compiled_graphs):
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (8, 16):
            evaluator = build_evaluator(
                {"kind": "mixer", "width": width, "layers": 1, "decoder_after": None}, store
            )
            build_accumulator(evaluator, compile=True).add_batch(np.arange(20, 24))
    assert len(compiled_graphs) == 2
