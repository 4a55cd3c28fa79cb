"""ST-ResNet, with a regression test for each bug of a well-known tutorial implementation."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from stforecast.config import load_config
from stforecast.models.stresnet import STResNetSettings
from stforecast.runs.run import PreparedData
from tests.support import (
    build_fitted_model,
    build_panel,
    generate_readings,
    load_batch,
    randomise_zero_parameters,
    read_panel,
)
from tests.support.grid_dataset import CONFIG_DIRECTORY, SMALL_MODEL, TIMES, write_grid_dataset
from tests.support.grids import format_slots, write_h5
from tests.support.reference import ReferenceSTResNet

NEW_YEAR_STEP = 14 * 24


@pytest.fixture
def grid_config(tmp_path):
    return write_grid_dataset(tmp_path)


def capture_external_factors(origins, config, training_steps=300):
    panel = read_panel(config["data"].pop("readings"), **config["data"])
    model = build_fitted_model(
        STResNetSettings(**SMALL_MODEL), panel, None, horizon=1, training_steps=training_steps
    )
    captured = []
    model.external.register_forward_pre_hook(lambda _, inputs: captured.extend(inputs))
    model(load_batch(model, panel, origins))
    return captured[0][:, 0]


def test_first_of_january_is_encoded_as_a_holiday(grid_config):
    factors = capture_external_factors(
        [NEW_YEAR_STEP - 2, NEW_YEAR_STEP - 1, NEW_YEAR_STEP + 22, NEW_YEAR_STEP + 23], grid_config
    )
    assert factors[:, :7].argmax(1).tolist() == [6, 0, 0, 1]
    assert factors[:, 7:9].tolist() == [[0, 0], [0, 1], [0, 1], [1, 0]]  # working day, holiday


def test_weather_is_read_at_the_origin_and_scaled_by_its_training_range(grid_config):
    temperatures = capture_external_factors([0, 101, 103, 299, 598], grid_config)[:, 9]
    np.testing.assert_allclose(
        (temperatures - temperatures[0])[[1, 3, 4]], [99 / 299, 1, 2], rtol=1e-5
    )
    assert temperatures[2] == 0  # the latest report has expired


@pytest.mark.parametrize(
    ("lengths", "expected_steps"),
    [
        ((3, 1, 1), [[398, 399, 400], [377], [233]]),
        ((0, 2, 0), [[377, 353]]),
        ((1, 0, 2), [[400], [233, 65]]),
    ],
)
def test_each_branch_reads_its_frames(lengths, expected_steps):
    panel = build_panel(np.arange(500.0))
    settings = STResNetSettings(
        **SMALL_MODEL, **dict(zip(("closeness", "period", "trend"), lengths, strict=True))
    )
    model, captured = build_fitted_model(settings, panel, None, horizon=1), []
    for branch in model.branches:
        branch.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0][0].ravel()))
    model(load_batch(model, panel, [400, 401]))
    floor = 0.1 * model.scaler.std
    steps = [
        ((x / 1.5).exp() * (model.usual[0] + floor) - floor).round().tolist() for x in captured
    ]
    assert steps == expected_steps


def test_run_id_depends_on_trend_and_file_contents(grid_config):
    def compute_run_id(*overrides):
        config = load_config(grid_config, overrides)
        return PreparedData(config).create_run(config, "").id

    ids = {compute_run_id(), compute_run_id("model.trend=2")}
    write_h5(grid_config["data"]["weather"], format_slots(TIMES), Temperature=np.ones(len(TIMES)))
    ids.add(compute_run_id())
    write_h5(
        grid_config["data"]["readings"], format_slots(TIMES), data=np.ones((len(TIMES), 3, 3, 4))
    )
    assert len({*ids, compute_run_id()}) == 4


def test_initial_forecast_is_the_training_mean_of_each_cell():
    readings = generate_readings()
    panel = build_panel(readings)
    model = build_fitted_model(STResNetSettings(**SMALL_MODEL), panel, None, targets=(1,))
    forecast = model(load_batch(model, panel, [210, 220]))
    expected = np.broadcast_to(np.nanmean(readings[:200, :, 1:], axis=0), forecast.shape)
    np.testing.assert_allclose(forecast.detach(), expected, rtol=1e-5)


def test_outputs_and_gradients_match_the_reference():
    panel = replace(build_panel(generate_readings(nodes=6)), grid=(2, 3))
    settings = STResNetSettings(**SMALL_MODEL)
    model = randomise_zero_parameters(build_fitted_model(settings, panel, None, targets=(0, 1)))
    reference = ReferenceSTResNet(settings, model.task)
    reference.load_state_dict(model.state_dict())
    batch, results = load_batch(model, panel, range(200, 208)), []
    for network in (model, reference):
        (forecast := network(batch)).mean().backward()
        results.append([forecast, *(parameter.grad for parameter in network.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_receptive_field_follows_the_grid_layout():
    panel = replace(build_panel(generate_readings(nodes=21)), grid=(3, 7))
    model = randomise_zero_parameters(
        build_fitted_model(STResNetSettings(units=0), panel, None)
    ).eval()
    batch = load_batch(model, panel, [210])
    model(batch._replace(values=batch.values.requires_grad_()))[0, 2, 0].backward()
    input_cells = batch.values.grad.abs().sum((0, 1, 3)).nonzero().ravel()
    assert input_cells.tolist() == [0, 1, 2, 7, 8, 9, 14, 15, 16]


def test_bike_nyc_config_builds_the_expected_branches(tmp_path):
    file = write_h5(
        tmp_path / "bikes.h5", format_slots(TIMES), data=np.ones((len(TIMES), 2, 16, 8))
    )
    config = load_config(CONFIG_DIRECTORY / "bikenyc.yaml", [f"data.readings={file}"])
    model = build_fitted_model(config.model, PreparedData(config).panel, None, horizon=1)
    assert [branch.first.in_channels for branch in model.branches] == [6, 8, 8]
    assert isinstance(model.branches[0].units[3][0], torch.nn.BatchNorm2d)
