"""The inputs of a plain module, and the errors that the contract check finds."""

import copy

import numpy as np
import pytest
import torch

from stforecast import UserError
from stforecast.api.models import check_model
from stforecast.data.batches import Task
from stforecast.models.registry import import_model_settings
from stforecast.storage import open_store
from tests.support import assert_identical, build_fitted_model, build_panel, load_batch
from tests.support.plugins import (
    EXAMPLE,
    IRREGULAR_MODEL,
    KIND,
    format_model,
)


def test_module_receives_z_scores_and_named_inputs(write_module, tmp_path):
    inputs = ", adjacency, day_of_week, time_of_day, mask"
    write_module(format_model(inputs=inputs, before="self.inputs = locals()", result="x[:, -3:]"))
    readings = np.tile([[10.0], [30.0]], (24, 4))  # the mean is 20, and the deviation 10
    readings[24:26, 0] = np.nan
    panel = build_panel(readings)
    settings = import_model_settings(KIND)(history=3)
    model = build_fitted_model(settings, panel, open_store(str(tmp_path)), training_steps=48)
    forecast = model(load_batch(model, panel, [24]))
    received = model.network.inputs
    assert received["x"][0, :, :2, 0].tolist() == [[-1, -1], [1, 1], [1, -1]]
    assert received["mask"][0, :, :2, 0].tolist() == [[True, True], [True, True], [False, True]]
    assert_identical(received["time_of_day"], torch.tensor([[22.0, 23, 0]]) / 24)
    assert received["day_of_week"].tolist() == [[0, 0, 1]]
    assert received["adjacency"][:2].tolist() == pytest.approx(
        np.array([[1, 0.3, 0, 0], [0, 1, 0.9, 0]])
    )
    assert forecast[0, :, 1, 0].tolist() == [10, 30, 10]


def test_lazy_layers_do_not_cache_a_placeholder_graph(write_module, tmp_path):
    write_module(IRREGULAR_MODEL)
    panel = build_panel(np.ones((240, 4)))
    model = build_fitted_model(import_model_settings(KIND)(), panel, open_store(str(tmp_path)))
    model(load_batch(model, panel, [50]))  # BatchNorm has one value for each channel
    assert model.network.graph[0].tolist() == pytest.approx([1 / 1.3, 0.3 / 1.3, 0, 0])
    assert model.adjacency[0].tolist() == pytest.approx([1, 0.3, 0, 0])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_constructor_is_seeded_with_any_generator_and_can_be_copied(write_module):
    constructor = (
        "nn.utils.weight_norm(self.linear); self.draws = random.random(), np.random.rand()"
    )
    write_module("import random, numpy as np\n" + format_model(constructor=constructor))
    settings, task = import_model_settings(KIND)(), Task(5, 1, (0,), 3, 24, 0, None)
    draws = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        draws.append(copy.deepcopy(settings.build_model(task)).network.draws)
    assert draws[0] == draws[2] and set(draws[0]).isdisjoint(draws[1])


@pytest.mark.parametrize("source", [EXAMPLE, IRREGULAR_MODEL], ids=["example", "irregular"])
def test_valid_module_passes_without_changing_the_random_state(write_module, source):
    write_module(source)
    state = torch.get_rng_state()
    result = check_model(KIND, width=4)
    assert result["settings"]["width"] == 4 and len(result["checks"]) == 6
    assert_identical(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"result": "y[..., 0]"}, r"returned \[4, 5, 6\] for x of shape \[4, 12, 6, 2\].*5, 6, 1"),
        ({"result": "y, x"}, "returned tuple"),
        ({"result": "x[:, :5]"}, r"Select the targets with \[..., task.targets\]"),
        ({"result": "y.squeeze()[..., None]"}, r"for x of shape \[1, 12, 6, 2\]"),
        ({"before": "x = x[:, 1:]"}, r"forecast check.*RuntimeError.*my_model\.py:13 \(`y = "),
        ({"constructor": "task.nodes"}, r"construction check.*'nodes', at .*my_model\.py:9"),
        ({"before": "x = x / x.std(1, keepdim=True)"}, "forecast has NaN"),
        ({"before": "self.late = nn.Linear(1, 1)"}, "creates the parameter network.late"),
        ({"result": "F.dropout(y, 0.5)"}, "determinism check.*self.training"),
        ({"before": "x = x - x.mean(0)"}, "independence check.*leak"),
        (
            {"constructor": "self.layers = [nn.Linear(1, 1)]", "result": "self.layers[0](y)"},
            "storage check.*nn.ModuleList",
        ),
        ({"constructor": "self.z = nn.Parameter(torch.ones(1) * 1j)"}, "view_as_complex"),
        ({"constructor": "self.a = nn.Buffer(torch.eye(2).to_sparse())"}, "a is not a dense"),
        ({"result": "y.detach()"}, "No parameter has a gradient"),
        ({"result": "y + (0 * y).sqrt()"}, "gradient of network.linear.weight has NaN"),
    ],
)
def test_contract_violation_is_explained(write_module, changes, message):
    write_module(format_model(**changes))
    with pytest.raises(UserError, match=message):
        check_model(KIND)


def test_loader_that_reads_after_the_origin_fails_the_causality_check(write_module):
    write_module(
        """
        import dataclasses
        import numpy as np
        from stforecast.data.batches import Lags
        from stforecast.models.base import Forecaster, ModelSettings

        class Settings(ModelSettings):
            def build_model(self, task):
                return Leak(task, Lags(task.horizon))

        class Leak(Forecaster):
            def create_loader(self, panel, device="cpu"):
                values = np.roll(panel.values, -self.task.horizon, 0)
                return super().create_loader(dataclasses.replace(panel, values=values), device)

            def forward(self, batch):
                return self.scaler.fill_missing(batch.values)[..., self.targets]
        """
    )
    with pytest.raises(UserError, match="my_model:Settings fails the causality check"):
        check_model("my_model:Settings")
