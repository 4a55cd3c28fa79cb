"""Seconds a PeMSD8 epoch on one GPU, for a run alone and for each of several that share it.

    python -m benchmarks.gpu_speed PEMS08_DIRECTORY [key=value ...]

The overrides apply to every run. Node vectors are simulated.
"""

import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.epochs import prepare_model
from benchmarks.gpu import write_simulated_vectors
from benchmarks.inputs import Inputs
from stforecast.reports.terminal import print_blocks
from stforecast.reports.text import format_rows
from stforecast.runtime.slot_pool import SlotPool
from stforecast.storage import open_store
from stforecast.training.trainer import Trainer

KINDS = ("dstgcn", "mixer", "stid")
CONCURRENCIES = (1, 8)


def time_epochs(arguments: list[str], concurrency: int) -> float:
    """Return the wall-clock seconds of a second epoch, with its checkpoint, over `concurrency`.

    The first epoch compiles and captures. Validation is on one sample.
    """
    arguments = [*arguments, "training.epochs=2"]
    models = [prepare_model(arguments) for _ in range(concurrency)]
    slots, times = SlotPool(models[0][0].runtime, concurrency), []
    barrier = threading.Barrier(concurrency, lambda: times.append(time.perf_counter()), timeout=600)

    def train_model(index: int) -> None:
        evaluator, settings, origins = models[index]
        with slots.acquire_slot() as evaluator.runtime, tempfile.TemporaryDirectory() as directory:
            # Without the smaller last batch, which is captured only in the second epoch.
            store, origins = open_store(directory), origins[len(origins) % settings.batch_size :]
            trainer = Trainer(evaluator, settings, origins, origins[:1], store, "checkpoint")
            for _ in trainer.run_epochs():
                barrier.wait()

    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(train_model, range(concurrency)))
    return (times[1] - times[0]) / concurrency


def main(pems08: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        inputs = Inputs(Path(directory), Path(pems08))
        arguments = write_simulated_vectors([*inputs.prepare_sensors(), *overrides])
        rows = [
            {"model": kind, "compile": value}
            | {
                f"{n} run(s)": time_epochs(
                    [*arguments, f"model.kind={kind}", f"training.compile={value}"], n
                )
                for n in CONCURRENCIES
            }
            for kind in KINDS
            for value in ("false", "true")
        ]
    print_blocks([torch.cuda.get_device_name(), format_rows(rows)])


if __name__ == "__main__":
    main(*sys.argv[1:])
