"""Array files and simulated data."""

import io
import zipfile

import numpy as np
import pytest

from stforecast import UserError, api
from stforecast.ingest import read_data
from stforecast.ingest.settings import CitySettings, DataSettings


def test_zero_is_a_reading_unless_configured_as_missing(config):
    assert api.ingest(config, "data.missing=null")["coverage"] == 1
    assert api.ingest(config)["coverage"] == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": np.array([[{}]], object)}, "not a valid npz"),
        ({"x": np.ones((9, 5)), "y": np.ones((9, 5))}, r"\['x', 'y'\]"),
        ({"data": np.ones(9)}, r"shape \(9,\)"),
        ({"data": np.zeros((9, 5))}, "no reading"),
        ({"data": np.array([[1, 1], [1, np.inf]])}, "row 1, .*infinite.*location 1"),
    ],
)
def test_invalid_array_is_rejected(arrays, message, config):
    np.savez(config["data"]["readings"], **arrays)
    with pytest.raises(UserError, match=message):
        api.ingest(config)


def test_oversized_array_is_rejected_from_its_header(config):
    header = io.BytesIO()
    shape = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)}
    np.lib.format.write_array_header_1_0(header, shape)
    with zipfile.ZipFile(config["data"]["readings"], "w") as archive:
        archive.writestr("data.npy", header.getvalue())
    with pytest.raises(UserError, match=r"\(10000000, 1000000\).*beyond the limit"):
        api.ingest(config)


def test_simulation_has_rush_hours_gaps_and_spreading_congestion():
    panel = read_data(DataSettings(simulated=CitySettings(sensors=16, days=56))).panel
    flow = np.where(panel.observed, panel.values, np.nan).reshape(8, 7, 48, 16)
    median_flow = np.nanmedian(flow, axis=0)
    assert median_flow[:5, 16].mean() > 3 * median_flow[:5, 6].mean()  # 08:00 against 03:00
    assert median_flow[:5, 16].mean() > 1.5 * median_flow[5:, 16].mean()  # against the weekend
    assert 0.95 < panel.observed.mean() < 0.995
    assert panel.simulated and not len(panel.graph.find_isolated_nodes())

    log_change = np.diff(np.log(flow / median_flow).reshape(-1, 16), axis=0)
    steps, sensors = np.nonzero(log_change[:-1] < -0.8)  # incidents
    is_adjacent = (panel.graph.to_adjacency() > 0)[sensors]
    is_neighbour = is_adjacent & ~np.eye(16, dtype=bool)[sensors]
    assert np.nanmean(log_change[steps + 1][is_neighbour]) < -0.04
    assert abs(np.nanmean(log_change[steps + 1][~is_adjacent])) < 0.01
