"""Checks the CUDA path against the CPU. It needs neither Ray nor node2vec.

    python -m benchmarks.gpu [DEVICE [KIND ...]]

Readings and node vectors are simulated. DEVICE `cpu` tests the script itself. By default, all
networks are checked.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from benchmarks.epochs import prepare_model
from benchmarks.inputs import Inputs
from stforecast.backends.shared_device import SharedDevice
from stforecast.config import load_config
from stforecast.data.node_vectors import Node2VecSettings, get_cache_key
from stforecast.forecasting.bundle import Bundle
from stforecast.models.registry import BUILT_IN_MODELS, PUBLISHED_MODELS
from stforecast.reports.terminal import print_blocks
from stforecast.reports.text import format_rows
from stforecast.runs.execute import execute_run
from stforecast.runs.executor import RunOutcome
from stforecast.runs.run import PreparedData
from stforecast.runtime.process import Runtime
from stforecast.storage import open_store
from stforecast.storage.array_cache import ArrayCache
from stforecast.storage.tables import Row
from stforecast.training.checkpoint import EpochRecord
from stforecast.training.gradients import GradientAccumulator

KINDS = ("dstgcn", "mixer", "stid", "stresnet", *PUBLISHED_MODELS)
GRID_KINDS = ("stresnet", "convlstm", "st3dnet")
# Their random numbers differ between devices.
RANDOM_SETTINGS = ("dropout", "day_dropout", "noise", "level_shifts")
GRADIENT_OVERRIDES = {
    "dstgcn": ["model.form=dense", "model.form=sparse"],
    "stresnet": ["model.units=1"],
}
TOLERANCES = {"float32": 0.005, "bfloat16": 0.2}  # of the gradient's error, relative to its norm
BATCH_COUNT = 6
SHORT_RUN = ["training.epochs=3", "training.batch_size=100", "training.precision=float32"]
WEIGHT_TOLERANCE = 0.01  # relative. Atomic additions round differently from run to run.


def compute_gradient(arguments: list[str], device: str, precision: str) -> torch.Tensor:
    """Return the flattened gradient, summed over several batches."""
    overrides = [f"resources.device={device}", f"training.precision={precision}"]
    evaluator, settings, origins = prepare_model([*arguments, *overrides])
    model = evaluator.model
    gradients = GradientAccumulator(model, evaluator.loader, settings, evaluator.runtime)
    for parameter in model.parameters():
        if not parameter.any():  # a layer that starts at zero would hide those before it
            parameter.data.copy_(0.01 * torch.randn(parameter.shape))
    for batch in np.split(origins[-4 * BATCH_COUNT :], BATCH_COUNT):
        gradients.add_batch(batch)
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).cpu()


def compare_gradients(kind: str, kind_arguments: list[str], device: str) -> Iterator[Row]:
    fields = BUILT_IN_MODELS[kind].model_fields
    deterministic = [f"model.{name}=0" for name in RANDOM_SETTINGS if name in fields]
    for override in GRADIENT_OVERRIDES.get(kind, [""]):
        arguments = [*kind_arguments, *deterministic, *override.split()]
        expected = compute_gradient(arguments, "cpu", "float32")
        for precision, tolerance in TOLERANCES.items():
            error = float(
                (compute_gradient(arguments, device, precision) - expected).norm() / expected.norm()
            )
            yield {
                "model": f"{kind} {override}".strip(),
                "precision": precision,
                "% error": 100 * error,
                "ok": error < tolerance,
            }


def verify_resumed_runs(kind: str, arguments: list[str], device: str) -> Iterator[Row]:
    """Train the default model to a bundle, with dropout and a smaller last batch.

    The run is interrupted after its first epoch and resumed. The second must lower its error.
    """
    config = load_config(arguments[0], [*arguments[1:], "training.epochs=2"])
    dataset, store, runtime = (
        PreparedData(config),
        open_store(config.output),
        Runtime.create_single_process(device),
    )
    run = dataset.create_run(config, kind)
    dataset.write(store)
    with suppress(InterruptedError):
        execute_run(run, runtime, interrupt_run)
    epochs: list[EpochRecord] = []
    execute_run(run, runtime, epochs.append)
    first, second = (epoch.validation_mae for epoch in epochs)
    yield {"model": kind, "validation MAE": first, "after resuming": second, "ok": second < first}


def compare_executions(kind: str, arguments: list[str], device: str) -> Iterator[Row]:
    """Compare the weights after captured and eager training, with dropout and noise."""
    config = load_config(arguments[0], [*arguments[1:], *SHORT_RUN])
    dataset, store, runtime = (
        PreparedData(config),
        open_store(config.output),
        Runtime.create_single_process(device),
    )
    dataset.write(store)
    eager, captured, resumed, shared, *others = (
        dataset.create_run(config.with_changes({f"training.{key}": value}), kind)
        for key, value in [
            ("cuda_graphs", False),
            ("cuda_graphs", True),
            *(("patience", count) for count in (11, 12)),  # which changes only the run id
            *(("seed", seed) for seed in (1, 2, 3)),
        ]
    )
    with suppress(InterruptedError):
        execute_run(resumed, runtime, interrupt_run)
    for run in (eager, captured, resumed):
        execute_run(run, runtime)
    SharedDevice(runtime).execute_runs([*others, shared], 4, 3, raise_error)  # reuses a stream
    expected, *actual = (
        parameters_to_vector(Bundle.read(store, run.id).primary.model.parameters()).detach()
        for run in (eager, captured, resumed, shared, others[0])
    )
    errors = [float((weights - expected).norm() / expected.norm()) for weights in actual]
    row = dict(zip(["captured", "resumed", "shared device", "another seed"], errors, strict=True))
    yield {"model": kind, **row, "ok": max(errors[:-1]) < WEIGHT_TOLERANCE < errors[-1]}


def interrupt_run(epoch: EpochRecord) -> None:
    raise InterruptedError


def raise_error(outcome: RunOutcome) -> None:
    if outcome.error:
        raise outcome.error


def write_simulated_vectors(arguments: list[str]) -> list[str]:
    config = load_config(arguments[0], arguments[1:])
    graph = PreparedData(config).panel.graph
    assert graph
    vectors = np.random.default_rng(0).standard_normal((graph.size, 64), np.float32)
    cache = ArrayCache(open_store(config.output))
    cache.get_or_compute(get_cache_key(graph, Node2VecSettings()), lambda: {"vectors": vectors})
    return arguments


def main(device: str = "cuda", *kinds: str) -> None:
    if unknown := set(kinds) - set(KINDS):
        sys.exit(f"{', '.join(sorted(unknown))}: choose from {', '.join(KINDS)}")
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no GPU here.")
    torch.backends.cudnn.allow_tf32 = False  # so that float32 is float32
    with tempfile.TemporaryDirectory() as directory:
        inputs = Inputs(Path(directory))
        small, grid = (
            write_simulated_vectors(inputs.prepare_city(20, 10)),
            inputs.prepare_grid(side=4),
        )
        print_blocks([torch.cuda.get_device_name() if device == "cuda" else device])
        passed = True
        for check in (compare_gradients, compare_executions, verify_resumed_runs):
            rows: list[Row] = []
            for kind in kinds or KINDS:
                arguments = grid if kind in GRID_KINDS else small
                rows += check(kind, [*arguments, f"model.kind={kind}"], device)
            print_blocks([format_rows(rows)])
            passed &= all(row["ok"] for row in rows)
    sys.exit(not passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
