"""Runs that share a device as threads of this process."""

import logging
import threading
import traceback
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

import torch

from stforecast.runs.execute import EpochCallback, execute_run
from stforecast.runs.executor import OutcomeCallback, RunOutcome, StopRun
from stforecast.runs.run import Run
from stforecast.runtime.process import Runtime
from stforecast.runtime.slot_pool import SlotPool
from stforecast.training.checkpoint import EpochRecord

logger = logging.getLogger(__name__)


class SharedDevice:
    """Executes runs in threads, each with its own stream, random numbers and outcome.

    Args:
        runtime: Of a single worker.
        before_run: Called in a run's thread before it starts.
        on_epoch: Called in a run's thread after each epoch. It may raise StopRun.
    """

    def __init__(
        self,
        runtime: Runtime,
        before_run: Callable[[Run], None] = lambda run: None,
        on_epoch: Callable[[Run, EpochRecord], None] = lambda run, epoch: None,
    ) -> None:
        self._runtime, self._before_run, self._on_epoch = runtime, before_run, on_epoch

    def execute_runs(
        self, runs: Iterable[Run], run_count: int, concurrency: int, on_outcome: OutcomeCallback
    ) -> None:
        """Execute `concurrency` runs at a time. One that runs out of memory resumes alone.

        Args:
            runs: The next run is requested only when it can start.
            run_count: Their expected number, for the log.
            concurrency: The maximum number of runs in progress.
            on_outcome: Called in the calling thread as each run ends.
        """
        slots, deferred = SlotPool(self._runtime, min(concurrency, run_count)), []
        logger.info(f"{run_count} run(s) in this process, {slots.size} at a time")
        with closing(self._iter_outcomes(runs, slots)) as outcomes:
            for number, outcome in enumerate(outcomes, 1):
                run, error = outcome.run, outcome.error
                if is_out_of_memory(error) and slots.size > 1:
                    deferred.append(run)
                    logger.warning(f"{run.label}: out of GPU memory; it will resume alone")
                else:
                    on_outcome(outcome)
                    log_outcome(outcome, number, run_count)
        if deferred:
            self.execute_runs(deferred, len(deferred), 1, on_outcome)

    def _iter_outcomes(
        self, runs: Iterable[Run], slots: SlotPool
    ) -> Generator[RunOutcome, None, None]:
        """Yield outcomes as runs end. Once closed, runs in progress stop after their epoch."""
        cancelled, queued = threading.Event(), iter(runs)

        def execute_in_slot(run: Run) -> RunOutcome:
            def handle_epoch(epoch: EpochRecord) -> None:
                if cancelled.is_set():
                    raise StopRun
                self._on_epoch(run, epoch)

            self._before_run(run)
            with slots.acquire_slot() as runtime:
                return try_execute_run(run, runtime, handle_epoch)

        futures: set[Future[RunOutcome]] = set()
        with ThreadPoolExecutor(slots.size) as pool:
            try:
                while True:
                    for run in islice(queued, slots.size - len(futures)):
                        futures.add(pool.submit(execute_in_slot, run))
                    if not futures:
                        return
                    done, futures = wait(futures, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in done)
            finally:
                cancelled.set()


def try_execute_run(
    run: Run, runtime: Runtime, on_epoch: EpochCallback | None = None
) -> RunOutcome:
    """Call `execute_run`, and return any exception as part of the outcome."""
    try:
        execute_run(run, runtime, on_epoch)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they hold the run's GPU memory
        return RunOutcome(run, error)
    return RunOutcome(run)


def log_outcome(outcome: RunOutcome, number: int, total: int) -> None:
    """Log that the run of `outcome` is the `number`th of `total` to end."""
    error = outcome.error
    summary = error if isinstance(error, StopRun) else "failed" if error else "ended"
    log = logger.info if isinstance(error, StopRun | None) else logger.warning
    log(f"{outcome.run.label}: {summary} ({number}/{total})")


def is_out_of_memory(error: Exception | None) -> bool:
    """CUDA and its libraries allocate outside torch's allocator, and raise a RuntimeError."""
    messages = ("out of memory", "_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(m in str(error) for m in messages)
