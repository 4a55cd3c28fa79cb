"""The execution of a run inside a Ray worker."""

from stforecast.backends.compilation import resolve_auto_compilation
from stforecast.backends.in_process import can_adapt_threads
from stforecast.backends.ray.capacity import Allocation
from stforecast.errors import DivergedError, RunCrashedError, UserError
from stforecast.models.plugins.loading import UnavailableSettings
from stforecast.runs.execute import EpochCallback, execute_run
from stforecast.runs.executor import StopRun
from stforecast.runs.run import Run
from stforecast.runtime.process import Runtime
from stforecast.runtime.threads import limit_threads


def execute_on_worker(
    run: Run, runtime: Runtime, allocation: Allocation, on_epoch: EpochCallback
) -> Exception | None:
    """Execute `run`. Return an error that a retry would not fix; raise others, for Ray to retry."""
    is_fixed = allocation.has_fixed_threads or not can_adapt_threads([run], runtime)
    try:
        if isinstance(model := run.config.model, UnavailableSettings):
            raise UserError(f"A worker {model.problem}")
        with limit_threads(allocation.cpus, is_fixed):
            execute_run(run, resolve_auto_compilation([run], runtime), on_epoch)
    except StopRun as stop:
        return stop
    except UserError as error:
        if runtime.workers > 1 and not isinstance(error, DivergedError):
            raise  # it may be this rank's alone, and the others would block in a collective
        return error
    return None


def create_crash_error(traceback: str) -> RunCrashedError:
    """Return the error of a run whose retries are exhausted, from its last traceback."""
    return RunCrashedError(f"It crashed: {traceback.strip().splitlines()[-1]}")
