"""The speedup of a second DDP worker, and a study's overhead outside its runs."""

import os
import tempfile
from collections.abc import Iterator
from itertools import product

import stforecast
from benchmarks.inputs import Inputs
from benchmarks.measure import STFORECAST, measure_command, read_training_throughput
from stforecast.storage.tables import Row

RUN_SECONDS, RUNS_PER_CORE = 30, 5
SAMPLE_COUNTS = {"dstgcn": 1600, "mixer": 9600}
DEFAULT_BATCH_SIZE = 16
CALIBRATION_STEPS = 20
SHORT_SPANS = "split={validation: 3h, test: 3h}"


def measure_ddp_speedup(inputs: Inputs) -> Iterator[Row]:
    """Compare the samples per second of two DDP workers with one, each on one core."""
    for kind, batch_size in product(SAMPLE_COUNTS, (DEFAULT_BATCH_SIZE, 64)):
        row: Row = {"model": kind, "batch": batch_size}
        step_count = SAMPLE_COUNTS[kind] // batch_size
        training = f"training={{batch_size: {batch_size}, max_steps: {step_count}}}"
        for worker_count in (1, 2):
            resources = f"resources={{workers: {worker_count}, cpus: 1, device: cpu}}"
            result = _run_training(inputs, f"model.kind={kind}", SHORT_SPANS, training, resources)
            row[f"{worker_count} worker(s)"] = read_training_throughput(result)
        yield row | {"ratio": row["2 worker(s)"] / row["1 worker(s)"]}


def measure_study_overhead(inputs: Inputs) -> Iterator[Row]:
    """Compare the time of a `study` command with the time in its mixer runs of about 30 s each."""
    core_count, output = os.cpu_count() or 1, str(inputs.temporary_directory / "study")
    calibration = _run_training(
        inputs, "model.kind=mixer", f"training.max_steps={CALIBRATION_STEPS}", "resources.cpus=1"
    )
    (seconds,) = stforecast.results(calibration["output"], "runs")["seconds"].to_pylist()
    extra_samples = max(0, RUN_SECONDS - seconds) * read_training_throughput(calibration)
    overrides = [
        "model.kind=mixer",
        "resources.device=cpu",
        f"output={output}",
        f"training.max_steps={CALIBRATION_STEPS + round(extra_samples / DEFAULT_BATCH_SIZE)}",
        f"study.seeds={RUNS_PER_CORE * core_count}",
    ]
    study = measure_command(STFORECAST, "study", *inputs.prepare_sensors(), *overrides)
    run_seconds = stforecast.results(output, "runs")["seconds"].to_numpy()
    overhead = 100 * (1 - run_seconds.sum() / core_count / study.seconds)
    row: Row = {"runs": len(run_seconds), "s/run": run_seconds.mean(), "% overhead": overhead}
    yield row | study.to_row()


def _run_training(inputs: Inputs, *overrides: str) -> Row:
    output = f"output={tempfile.mkdtemp(dir=inputs.temporary_directory)}"
    arguments = [*inputs.prepare_sensors(), *overrides, output]
    return measure_command(STFORECAST, "train", *arguments, "--json").parse_json()
