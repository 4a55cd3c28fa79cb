"""Training speed compared with BasicTS's STID and Torch Spatiotemporal's Graph WaveNet.

The two scripts here run in the peers' own environment, which docs/speed.md sets up.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import typer

from benchmarks.epochs import measure_speed
from benchmarks.inputs import Inputs
from benchmarks.measure import measure_command
from stforecast.config import load_config
from stforecast.runs.run import PreparedData
from stforecast.storage.tables import Row

# The peer's script, stforecast's overrides, and its steps in each timed epoch (None: all).
COMPARISONS = [
    ("basicts_stid", ["model.kind=stid", "model.dropout=0"], None),  # BasicTS's has no dropout
    ("basicts_stid", ["model.kind=stid"], None),
    ("tsl_graph_wavenet", ["model.kind=dstgcn"], 20),
]


def compare_with_peers(inputs: Inputs) -> Iterator[Row]:
    """Compare training samples per second on the same readings and graph, after a warm-up."""
    if not inputs.peer_python:
        raise typer.BadParameter("this part needs --peers")
    arguments = [*inputs.prepare_sensors(), "resources.device=cpu"]
    panel = PreparedData(load_config(arguments[0], arguments[1:])).panel
    assert panel.graph
    panel_path, peer_measurements = inputs.temporary_directory / "panel.npz", {}
    readings = np.nan_to_num(panel.values[..., 0])
    np.savez(panel_path, readings=readings, graph=panel.graph.to_adjacency())
    for script, overrides, step_count in COMPARISONS:
        if script not in peer_measurements:
            script_path = Path(__file__).with_name(f"{script}.py")
            peer_measurements[script] = measure_command(inputs.peer_python, script_path, panel_path)
        peer, result = (
            peer_measurements[script],
            measure_speed([*arguments, *overrides], step_count),
        )
        peer_throughput = float(peer.stdout.split()[-1])
        yield {
            "model": " ".join(overrides),
            "precision": result.precision,  # the peers use float32
            "samples/s": result.training_throughput,
            "peak GB": result.peak_memory_gb,
            "peer": script,
            "peer samples/s": peer_throughput,
            "peer peak GB": peer.peak_memory_gb,
            "ratio": result.training_throughput / peer_throughput,
        }
