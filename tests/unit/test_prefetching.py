"""Prefetching requests the pages that a batch reads, and no others."""

import mmap
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from stforecast.data import prefetching
from stforecast.data.batches import BatchLoader, Lags, Task
from tests.support import build_panel

STEP_COUNT, HORIZON = 100, 3
LAGS = Lags(recent=4, days=(1, 2), margin=1)


@pytest.fixture
def panel(monkeypatch):
    """Hourly readings that equal their step."""
    monkeypatch.setattr(prefetching, "MIN_PREFETCH_BYTES", 0)
    return build_panel(np.arange(STEP_COUNT)[:, None, None] * np.ones((1, 3 * mmap.PAGESIZE, 1)))


@pytest.mark.parametrize("origins", [[0], [30, 96], [70, 71, 50]])
def test_the_requested_rows_are_those_of_the_batch(panel, origins, monkeypatch):
    libc = SimpleNamespace(madvise=Mock())
    monkeypatch.setattr(prefetching.ctypes, "CDLL", lambda _: libc)
    loader = BatchLoader(panel, Task.from_panel(panel, (0,), HORIZON), LAGS)
    loader.prefetch_samples(origins := np.array(origins))
    steps = torch.cat([loader.load_inputs(origins).values, loader.load_targets(origins).values], 1)
    requests = np.array([call.args for call in libc.madvise.call_args_list])
    assert not (requests[:, 0] % mmap.PAGESIZE).any()
    for table in (panel.values, panel.observed):
        row_starts = table.ctypes.data + table.strides[0] * np.arange(STEP_COUNT)[:, None]
        is_covered = (requests[:, 0] <= row_starts) & (
            row_starts + table.strides[0] <= requests[:, 0] + requests[:, 1]
        )
        assert set(np.flatnonzero(is_covered.any(1))) == set(steps[steps == steps].tolist())


def test_prefetching_leaves_a_mapped_file_unchanged(tmp_path):
    np.save(tmp_path / "table.npy", expected := np.arange(60_000).reshape(60, -1))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    prefetching.prefetch_rows([table], np.array([-1, 0, 1, 59, 60, 7]))
    prefetching.prefetch_rows([table], np.array([-1]))
    np.testing.assert_array_equal(table, expected)
