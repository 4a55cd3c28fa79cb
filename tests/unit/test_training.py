"""The parts of training: the forecast cache, the schedule, precision, Muon and warm starts."""

import numpy as np
import pytest
import torch

from stforecast.evaluation.evaluator import Evaluator
from stforecast.models.mixer import MixerSettings
from stforecast.models.stid import STIDSettings
from stforecast.models.stresnet import STResNetSettings
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store
from stforecast.training.muon import Muon
from stforecast.training.settings import TrainingSettings
from stforecast.training.trainer import Trainer, compute_learning_rate
from stforecast.training.warm_start import has_compatible_parameter_shapes, warm_start
from tests.support import (
    assert_identical,
    build_fitted_model,
    build_panel,
    generate_readings,
    load_batch,
    randomise_zero_parameters,
)

PANEL = build_panel(generate_readings())


def test_forecasts_are_cached_only_while_the_weights_are_unchanged(tmp_path, monkeypatch):
    model, origins, calls = build_fitted_model(STIDSettings(), PANEL, None), np.arange(20), []
    evaluator = Evaluator(model, PANEL, Runtime.create_single_process("cpu"))
    model.register_forward_hook(lambda *_: calls.append(1))

    def compute_mae():
        return evaluator.compute_errors(origins).compute_metrics()["mae"]

    initial_mae = compute_mae()
    assert compute_mae() == initial_mae and len(calls) == 1

    # Select the first epoch as the best, so that the trainer restores its weights at the end.
    settings = TrainingSettings(epochs=2, precision="float32")
    trainer = Trainer(evaluator, settings, origins, origins, open_store(str(tmp_path)), "state")
    monkeypatch.setattr(trainer.state, "get_score", lambda record: record.epoch)
    first, second = (record.validation_mae for record in trainer.run_epochs())
    assert len({initial_mae, first, second}) == 3
    assert compute_mae() == first


def test_the_one_cycle_schedule_warms_up_and_decays_to_zero():
    rates = np.array(
        [compute_learning_rate(TrainingSettings(learning_rate=2), n, 1000) for n in range(1000)]
    )
    assert rates[[0, 50, 100, 550, 999]] == pytest.approx([0, 1, 2, 1, 0], abs=0.011)
    assert rates.min() > 0 and compute_learning_rate(TrainingSettings(), 0, 1) > 0


@pytest.mark.parametrize(("is_native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_auto_precision_is_bfloat16_only_with_hardware_support(is_native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    with Runtime.create_single_process("cpu").autocast("auto"):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == getattr(torch, expected)


def test_muon_matches_torch_muon_on_matrices_and_adamw_on_other_parameters():
    torch.manual_seed(0)
    actual, expected = (torch.nn.Sequential(torch.nn.Linear(6, 20)) for _ in range(2))
    expected.load_state_dict(actual.state_dict())
    initial_weight = actual[0].weight.detach().clone()
    optimisers = [
        Muon(actual.parameters(), [actual[0].weight], weight_decay=0.1),
        torch.optim.Muon([expected[0].weight], weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([expected[0].bias], weight_decay=0.1),
    ]
    for x in torch.randn(3, 50, 6):
        (actual(x).sin().sum() + expected(x).sin().sum()).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    torch.testing.assert_close(
        actual[0].weight - initial_weight, expected[0].weight - initial_weight, rtol=0, atol=5e-5
    )
    torch.testing.assert_close(actual[0].bias, expected[0].bias)


def test_a_warm_start_matches_locations_by_id():
    parent, model = (
        build_fitted_model(
            MixerSettings(neighbours=2), build_panel(generate_readings(nodes=n)), None
        )
        for n in (4, 3)
    )
    initial = model.node.detach().clone()
    warm_start(model, "dxa", parent, "abcd")
    assert torch.equal(model.node, torch.stack([parent.node[3], initial[1], parent.node[0]]))
    assert torch.equal(model.blocks[0].to_hubs[:, 0], parent.blocks[0].to_hubs[:, 3])
    assert torch.equal(model.lift.weight, parent.lift.weight)
    assert has_compatible_parameter_shapes(model, parent)
    assert not has_compatible_parameter_shapes(
        MixerSettings(neighbours=2, width=8).build_model(model.task), parent
    )


def test_a_warm_start_copies_the_mixers_neighbours_with_its_edge_weights():
    parent, model = (
        build_fitted_model(
            MixerSettings(neighbours=2), build_panel(generate_readings(seed=n)), None
        )
        for n in (0, 1)
    )
    parent.neighbours[:] = torch.tensor([[1, 2], [4, 0], [3, 1], [0, 2], [1, 3]])
    initial = model.neighbours.tolist()
    warm_start(model, "dcbax", parent, "abcde")
    assert model.neighbours.tolist() == [[3, 1], [0, 2], [initial[2][0], 3], [2, 1], initial[4]]


def test_a_warm_start_copies_batch_norm_statistics():
    parent, model = (
        randomise_zero_parameters(
            build_fitted_model(STResNetSettings(units=1, width=4), PANEL, None)
        )
        for _ in range(2)
    )
    batch = load_batch(model, PANEL, range(180, 196))
    parent.train()(batch)  # updates only the statistics
    assert not torch.equal(model.eval()(batch), parent.eval()(batch))
    warm_start(model, PANEL.locations, parent, PANEL.locations)
    assert_identical(model.state_dict(), parent.state_dict())
    assert_identical(model(batch), parent(batch))
