"""Time and memory for many sensors and long spans. All readings are simulated."""

import ctypes
import math
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.inputs import Inputs
from benchmarks.measure import STFORECAST, measure_command, read_training_throughput
from benchmarks.simulate import START, write_simulation
from stforecast.config import load_config
from stforecast.data.batches import Task
from stforecast.data.snapshot import open_snapshot
from stforecast.runtime.allocator import retain_freed_memory
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store
from stforecast.storage.tables import Row
from stforecast.training.gradients import GradientAccumulator

SENSOR_COUNT = 8600
LONG_DAY_COUNT = 546  # 18 months
SHORT_SPANS = "split={validation: 90min, test: 90min}"
# All other settings are defaults, except that a night reads all 18 months, and not just 26 weeks.
LIMITED_COMMANDS = {
    "train": ["split={validation: 3h, test: 3h}"],
    "evaluate": [],
    "backtest": ["split.validation=3h", "backtest.windows=2"],
    "nightly": [
        "nightly={validation: 3h, gate: 3h}",
        f"nightly.history={LONG_DAY_COUNT}d",
        f"nightly.as_of={START + np.timedelta64(LONG_DAY_COUNT, 'D')}",
    ],
}
MADV_PAGEOUT = 21  # from Linux's mman.h
PYARROW_SCRIPT = """
import sys, time, pyarrow.csv
start_time = time.perf_counter()
pyarrow.csv.read_csv(sys.argv[1])
print(time.perf_counter() - start_time)
"""


def measure_sensor_scaling(inputs: Inputs) -> Iterator[Row]:
    """Time `train` with default settings, limited to a few steps, on six weeks of data."""
    for kind, step_count in {"mixer": 10, "dstgcn": 3}.items():
        overrides = [f"model.kind={kind}", SHORT_SPANS, f"training.max_steps={step_count}"]
        sample_seconds = []
        for sensor_count in (SENSOR_COUNT // 10, SENSOR_COUNT):
            config = inputs.prepare_city(sensor_count, 42)
            measurement = measure_command(STFORECAST, "train", *config, *overrides, "--json")
            sample_seconds.append(1 / read_training_throughput(measurement.parse_json()))
            yield {
                "model": kind,
                "sensors": sensor_count,
                "ms/sample": 1000 * sample_seconds[-1],
                "growth": sample_seconds[-1] / sample_seconds[0],
                **measurement.to_row(),
            }


def measure_small_network(inputs: Inputs) -> Iterator[Row]:
    """Time each command on 860 sensors x 18 months, limited to 2 steps and 3 scored hours."""
    return _measure_commands(inputs, SENSOR_COUNT // 10)


def measure_large_network(inputs: Inputs) -> Iterator[Row]:
    """Time each command on 8,600 sensors x 18 months, limited to 2 steps and 3 scored hours."""
    return _measure_commands(inputs, SENSOR_COUNT)


def _measure_commands(inputs: Inputs, sensor_count: int) -> Iterator[Row]:
    directory = inputs.temporary_directory
    path = write_simulation(
        directory, sensor_count, LONG_DAY_COUNT, "npz", inputs.coordinates, has_faults=True
    )
    overrides = ["model.kind=mixer", "training.max_steps=2"]
    columns = "command", "seconds", "anonymous GB", "disk GB", "samples/s"
    empty_row = {"sensors": sensor_count} | dict.fromkeys(columns)
    commands = {name: [path, *overrides, *limits] for name, limits in LIMITED_COMMANDS.items()}
    commands["report"] = [load_config(path).output, "--to", directory / "report.html"]
    with patch.dict(os.environ, STFORECAST_CACHE=str(directory / "cache")):
        measurements = {}
        for command, arguments in commands.items():
            measurement = measure_command(STFORECAST, command, *arguments, "--json")
            measurements[command] = measurement
            yield empty_row | {
                "command": command,
                "seconds": measurement.seconds,
                "anonymous GB": measurement.anonymous_gb,
                "disk GB": measurement.disk_gb,
            }
        snapshot_id = measurements["nightly"].parse_json()["snapshot"]
        for mode, rate in _compare_throughput(path, overrides, snapshot_id):
            yield empty_row | {"command": f"steps, {mode}", "samples/s": rate}


def _compare_throughput(
    path: Path, overrides: list[str], snapshot_id: str
) -> Iterator[tuple[str, float]]:
    """Yield the samples per second of gradient steps, with the readings in three kinds of memory.

    The modes take turns, on new random origins each time. `evicted` starts each step with none of
    the readings in the page cache, as if they were far larger than memory.
    """
    config, runtime = load_config(path, overrides), Runtime.create_single_process("cpu")
    mapped = open_snapshot(open_store(config.output), snapshot_id)
    model = config.model.build_model(Task.from_panel(mapped, (0,), config.horizon))
    in_memory = replace(mapped, values=mapped.values.copy(), observed=mapped.observed.copy())
    with patch("stforecast.data.panel.MAX_ANONYMOUS_BYTES", math.inf):
        loaders = {"in memory": model.create_loader(in_memory)}
    loaders["mapped"] = model.create_loader(mapped)
    random, batch_size = np.random.default_rng(0), config.training.batch_size

    def time_step(mode: str) -> float:
        loader = loaders.get(mode, loaders["mapped"])
        origins = random.integers(len(mapped) - config.horizon, size=batch_size)
        loader.sampler.count_targets(origins)  # its first call is a pass over the mask
        for array in (mapped.values, mapped.observed) if mode == "evicted" else ():
            padding = array.ctypes.data % os.sysconf("SC_PAGESIZE")
            span = map(ctypes.c_size_t, (array.ctypes.data - padding, array.nbytes + padding))
            if ctypes.CDLL(None).madvise(*span, MADV_PAGEOUT):
                raise OSError("madvise(MADV_PAGEOUT) failed. It needs Linux 5.4.")
        start_time = time.perf_counter()
        GradientAccumulator(model, loader, config.training, runtime).add_batch(origins)
        return time.perf_counter() - start_time

    with retain_freed_memory():
        time_step("in memory")
        for modes in (["in memory", "mapped"], ["evicted"]):
            seconds = np.median([list(map(time_step, modes)) for _ in range(5)], axis=0)
            yield from zip(modes, (batch_size / seconds).tolist(), strict=True)


def measure_long_csv(inputs: Inputs) -> Iterator[Row]:
    """Compare `ingest` of one long CSV file of 1,000 sensors with pyarrow's parse time alone."""
    for day_count in (35, 350):
        (config,) = inputs.prepare_city(1000, day_count, "csv")
        csv_path = Path(config).with_name("simulated.csv")
        pyarrow = measure_command(sys.executable, "-c", PYARROW_SCRIPT, csv_path)
        ingest = measure_command(STFORECAST, "ingest", config, "--json")
        row_count = ingest.parse_json()["observed"]
        yield {"rows": row_count, "pyarrow, s": float(pyarrow.stdout), **ingest.to_row()}
