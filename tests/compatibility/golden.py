"""Golden outputs: what each model's defaults give on fixed, simulated data, at its versions.

    python -m tests.compatibility.golden

updates golden.json. It rejects a changed output or default unless a version was incremented.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stforecast
from stforecast.config import load_config
from stforecast.data.node_vectors import get_cache_key
from stforecast.models.registry import BUILT_IN_MODELS
from stforecast.runs.run import PreparedData
from stforecast.settings import flatten_keys
from stforecast.storage import open_store
from stforecast.storage.array_cache import ArrayCache
from stforecast.training.settings import TRAINING_VERSION
from tests.support.grids import format_slots, write_h5

GOLDEN_PATH = Path(__file__).with_name("golden.json")
# chronos needs a download, and its own tests compare it with its library.
CASES = {kind: {"kind": kind} for kind in BUILT_IN_MODELS if kind != "chronos"}
CASES["dstgcn, sparse"] = {"kind": "dstgcn", "form": "sparse"}
# Adam amplifies rounding at STJGCN's threshold, which is a discontinuity. It does so in the input
# bias too, whose gradient is zero on a regular graph such as the grid's.
CASES["stjgcn"] |= {"learned_threshold": 0}
IRREGULAR_GRAPH = pd.DataFrame(
    {"from": "r0c0", "to": ["r0c1", "r1c0", "r1c1"], "weight": [1, 0.99, 0.98]}
)
TRAINING = {"max_steps": 6, "batch_size": 16, "precision": "float32"}
TOLERANCE = 1e-4  # relative; CPUs round differently
# Calibration counts the targets beyond each quantile, so rounding moves a width by discrete steps.
TOLERANCES = {"interval width": 0.01}
EXECUTION_KEYS = ("training.compile", "training.cuda_graphs")  # which change only the rounding


def write_simulated_grid(path):
    """16 days of hourly counts on 2 x 2 cells, with 5% missing. Every kind accepts a grid."""
    generator = np.random.RandomState(0)  # whose stream numpy keeps fixed
    times = pd.date_range("2024-01-01", periods=16 * 24, freq="h")
    cycle = 100 + 60 * np.sin(np.arange(len(times)) * np.pi / 12)
    counts = generator.poisson(cycle[:, None, None, None] * generator.uniform(1, 3, (2, 2, 2)))
    is_missing = generator.rand(*counts.shape) < 0.05
    write_h5(path, format_slots(times), data=np.where(is_missing, np.nan, counts))


def compute_entry(case, directory):
    """Train one case in `directory`, and return its versions, defaults and outputs."""
    write_simulated_grid(directory / "grid.h5")
    tree = {"data": {"readings": str(directory / "grid.h5")}, "horizon": 2, "model": CASES[case]}
    tree["output"] = str(directory / "output")
    if case == "stjgcn":
        tree["data"]["graph"] = IRREGULAR_GRAPH
    config = load_config(tree)
    if config.model.kind == "dstgcn":  # simulated node vectors, since node2vec's depend on the CPU
        key = get_cache_key(PreparedData(config).panel.graph, config.model.node2vec)
        vectors = np.random.RandomState(0).randn(4, 64).astype(np.float32)
        ArrayCache(open_store(config.output)).get_or_compute(key, lambda: {"vectors": vectors})
    result = stforecast.train(tree | {"training": TRAINING})
    losses = stforecast.results(config.output, "epochs")["train_loss"].to_pylist()
    examples = stforecast.results(config.output, "examples").to_pandas()
    defaults = flatten_keys(config.model_dump(mode="json", include={"model", "training"}))
    return {
        "versions": [config.model.model_version, TRAINING_VERSION],
        "run_id": result["run"],
        "defaults": {key: value for key, value in defaults.items() if key not in EXECUTION_KEYS},
        "outputs": {
            **{f"loss {epoch}": loss for epoch, loss in enumerate(losses, 1)},
            **{f"test {metric}": result["test"][metric] for metric in ("mae", "rmse", "mape")},
            "interval width": (examples.upper - examples.lower).mean(),
        },
    }


def find_changes(entry, golden):
    """Return the names of the changed values. A new setting is no change."""
    defaults, outputs = entry["defaults"], entry["outputs"]
    changes = [key for key, value in golden["defaults"].items() if defaults.get(key) != value]
    changes += [
        key
        for key, value in golden["outputs"].items()
        if outputs.get(key) != pytest.approx(value, rel=TOLERANCES.get(key, TOLERANCE))
    ]
    return changes + ["run_id"] * (entry["run_id"] != golden["run_id"])


def update_golden_file():
    stored, entries = json.loads(GOLDEN_PATH.read_text()), {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as directory:
            entries[case] = entry = compute_entry(case, Path(directory))
        if (golden := stored.get(case)) and golden["versions"] == entry["versions"]:
            if changes := find_changes(entry, golden):
                sys.exit(f"{case}: {changes} changed. Increment model_version or TRAINING_VERSION.")
            entry["outputs"] = golden["outputs"]
    GOLDEN_PATH.write_text(json.dumps(entries, indent=1) + "\n")


if __name__ == "__main__":
    update_golden_file()
