"""Builders and assertions that several test modules use."""

import socket
import subprocess
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from stforecast.data.batches import Task
from stforecast.data.graph import Graph
from stforecast.data.grid import Grid
from stforecast.data.panel import Panel
from stforecast.data.timeline import Timeline
from stforecast.errors import UserError
from stforecast.forecasting.bundle import Bundle
from stforecast.ingest import read_data
from stforecast.ingest.settings import DataSettings
from stforecast.storage import open_store
from stforecast.storage.array_cache import ArrayCache

REPOSITORY = Path(__file__).parents[2]
HOURLY = Timeline(datetime(2024, 1, 1), timedelta(hours=1))  # starts on a Monday


def build_panel(readings, timeline=HOURLY):
    """Return a panel of `readings` [T], [T, N] or [T, N, C], in which NaN is a missing value.

    Its graph is a chain whose last node is isolated, and its grid has one row.
    """
    readings = np.array(readings, np.float32)
    readings = readings.reshape(readings.shape + (1,) * (3 - readings.ndim))
    _, node_count, channel_count = readings.shape
    chain = np.arange(max(node_count - 2, 0))
    return Panel.from_readings(
        readings,
        timeline=timeline,
        locations=tuple(map(str, range(node_count))),
        channels=tuple(f"c{k}" for k in range(channel_count)),
        graph=Graph.from_weights(node_count, chain, chain + 1, np.linspace(0.3, 0.9, len(chain))),
        grid=Grid(1, node_count),
    )


def generate_readings(steps=240, nodes=5, channels=2, seed=0):
    """Return [T, N, C]. The missing fraction varies by step, so batches have uneven masks."""
    random = np.random.default_rng(seed)
    readings = random.uniform(10, 100, (steps, nodes, channels))
    readings[random.random(readings.shape) < random.uniform(0, 0.7, (steps, 1, 1))] = np.nan
    return readings


def build_fitted_model(settings, panel, store, targets=(0,), horizon=3, training_steps=200):
    torch.manual_seed(0)
    model = settings.build_model(Task.from_panel(panel, targets, horizon))
    model.fit_buffers(panel.slice_before_step(training_steps), ArrayCache(store))
    return model


def randomise_zero_parameters(model):
    """Randomise zero-initialised parameters, which make the output independent of the input."""
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.01)
    return model


def read_panel(files, **settings):
    return read_data(DataSettings(readings=files, **settings)).panel


def get_readings(panel):
    return np.where(panel.observed, panel.values, np.nan)


def write_text(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return str(path)


def read_weights(output, run_id):
    return Bundle.read(open_store(str(output)), run_id).primary.model.state_dict()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def write_config(config, directory):
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return str(path)


def run_command(*command, timeout=400, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=120, interval=0.02):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"{condition.__name__} is false after {timeout} s"
        time.sleep(interval)


def load_batch(model, panel, origins):
    return model.create_loader(panel).load_inputs(np.array(origins))


def list_choices(error):
    """Return the `data` settings of each choice that the message of `error` prints."""
    choices = []
    for line in str(error).partition("in the config:\n")[2].splitlines():
        if "  # " in line:
            choices.append({})
        choices[-1] |= yaml.safe_load(line.strip())
    return choices


def read_choices(files, match, **settings):
    """Assert that `files` are refused with a message that matches, and return its choices."""
    with pytest.raises(UserError, match=match) as caught:
        read_panel(files, **settings)
    return list_choices(caught.value)


def get_frame(panel, channel=0):
    """Return one channel as a wide frame, with NaN where there is no reading."""
    times = panel.timeline.get_timestamps(np.arange(len(panel)))
    return pd.DataFrame(get_readings(panel)[..., channel], times, panel.locations)


def assert_readings(panel, expected, channel=0):
    """Assert that `panel` has exactly the times, locations and values of the frame `expected`."""
    actual = get_frame(panel, channel)
    assert actual.index.tolist() == expected.index.tolist()
    assert actual.columns.tolist() == expected.columns.tolist()
    np.testing.assert_array_equal(actual, expected)
