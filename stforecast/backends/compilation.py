"""Whether a job repays compilation, and the compilation of a study's variants in parallel."""

import logging
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import torch

from stforecast.data.snapshot import open_snapshot
from stforecast.importing import import_without_gc
from stforecast.runs.execute import compile_training_step
from stforecast.runs.run import Run
from stforecast.runtime.process import Runtime
from stforecast.settings import compute_hash
from stforecast.storage import open_store

logger = logging.getLogger(__name__)

# Training samples times locations, over all epochs, at which compiling saves as much time as it
# takes. See docs/speed.md.
BREAK_EVEN_WORK = 200_000_000
CPUS_PER_COMPILER = 2


def resolve_auto_compilation(runs: Sequence[Run], runtime: Runtime) -> Runtime:
    """Return `runtime`, with `compiles_auto` set if it has a GPU on which `runs` repay that."""
    runs = [run for run in runs if run.config.training.compile == "auto"]
    if not runs or runtime.device.type != "cuda" or runtime.workers > 1:
        return runtime
    work = 0
    for _, group in groupby(runs, lambda run: run.comparison_id):
        same_data = list(group)
        panel = open_snapshot(open_store(same_data[0].config.output), same_data[0].snapshot_id)
        origin_count = len(same_data[0].split_panel(panel)[0].origins)
        work += len(panel.locations) * sum(
            run.config.training.count_max_steps(origin_count)
            * min(run.config.training.batch_size, origin_count)
            for run in same_data
        )
    round_count = math.ceil(len(set(map(_get_variant_key, runs))) / _count_compilers())
    return replace(runtime, compiles_auto=work >= BREAK_EVEN_WORK * round_count)


@contextmanager
def precompile_variants(runs: Sequence[Run], runtime: Runtime) -> Iterator[Callable[[Run], None]]:
    """Fill torch's cache on disk from subprocesses, because one process compiles sequentially.

    A subprocess that fails only leaves the compilation to the run itself.

    Yields:
        A function that waits until the subprocess of a run's variant, if any, has ended.
    """
    variants = {
        _get_variant_key(run): run
        for run in runs
        if run.config.training.should_compile(runtime.compiles_auto)
    }
    process_count = min(len(variants), _count_compilers())
    if process_count < 2:
        yield lambda run: None
        return
    logger.info(f"Compiling {len(variants)} variants, {process_count} at a time")
    thread_count = math.ceil(torch.get_num_threads() / process_count)
    pool = ThreadPoolExecutor(process_count)
    futures = {
        key: pool.submit(_compile_in_subprocess, run, runtime, thread_count)
        for key, run in variants.items()
    }

    def wait_for_variant(run: Run) -> None:
        if (future := futures.get(_get_variant_key(run))) and (error := future.exception()):
            logger.debug(f"{run.label}: not precompiled: {error!r}")

    try:
        import_without_gc("torch._dynamo")  # seconds that each run would wait for afterwards
        yield wait_for_variant
    finally:
        pool.shutdown(cancel_futures=True)


def _get_variant_key(run: Run) -> str:
    """Runs with equal keys have the same compiled code."""
    model, training = run.config.model, run.config.training
    return compute_hash(
        run.comparison_id, model, training.batch_size, training.loss, training.precision
    )


def _count_compilers() -> int:
    return max(1, torch.get_num_threads() // CPUS_PER_COMPILER)


def _compile_in_subprocess(run: Run, runtime: Runtime, thread_count: int) -> None:
    """Unlike multiprocessing, this does not import the user's main script again."""
    variables = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TORCHINDUCTOR_COMPILE_THREADS": str(thread_count),
    }
    subprocess.run(
        [sys.executable, "-c", f"import {__name__} as module; module._compile_from_stdin()"],
        input=pickle.dumps((run, runtime)),
        env=os.environ | variables,
        capture_output=True,
        check=True,
    )


def _compile_from_stdin() -> None:
    compile_training_step(*pickle.load(sys.stdin.buffer))
