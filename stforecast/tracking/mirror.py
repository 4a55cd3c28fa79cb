"""Threads of a job's driver that copy its runs from the result tables to the trackers.

Workers write only the tables. So a tracker works alike on every backend, has one writer, and can
neither delay nor fail a run.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from stforecast.extras import require_extra
from stforecast.storage import Store
from stforecast.storage.tables import Row, read_rows
from stforecast.tracking.base import RunState, Tracker
from stforecast.tracking.settings import TrackingSettings
from stforecast.tracking.state import read_run_state

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 2.0
MAX_BUSY_FRACTION = 0.1  # of the time, because the driver may be training too
MAX_POLL_INTERVAL_SECONDS = 30.0
FLUSH_TIMEOUT_SECONDS = 30.0  # without progress, at the end of a job

LabelLister = Callable[[], Mapping[str, str]]


@contextmanager
def track_runs(
    settings: TrackingSettings, store: Store, name: str, list_labels: LabelLister
) -> Iterator[None]:
    """Keep the trackers up to date while the context is open, and once more at its end.

    Args:
        settings: The trackers. Without any, this does nothing.
        store: The output.
        name: The config's name.
        list_labels: Returns the label of each run so far, by run id. Other threads call it.

    Raises:
        UserError: A tracker's library is not installed, or its directory is not writable.
    """
    mirrors = [_Mirror(tracker, store, name, list_labels) for tracker in _create_trackers(settings)]
    for mirror in mirrors:
        mirror.start()
    try:
        yield
    finally:
        for mirror in mirrors:
            mirror.flush_and_stop()


def _create_trackers(settings: TrackingSettings) -> Iterator[Tracker]:
    if settings.tensorboard:
        with require_extra("tensorboard", "tracking.tensorboard"):
            from stforecast.tracking.tensorboard import TensorBoardTracker
        yield TensorBoardTracker(settings.tensorboard)
    if settings.mlflow:
        with require_extra("mlflow", "tracking.mlflow"):
            from stforecast.tracking.mlflow import MlflowTracker
        yield MlflowTracker(settings.mlflow.get_secret_value())


class _Mirror(threading.Thread):
    """Serves one tracker. It is a daemon, so that a blocked tracker cannot prevent an exit."""

    def __init__(self, tracker: Tracker, store: Store, name: str, list_labels: LabelLister) -> None:
        super().__init__(name=tracker.key, daemon=True)
        self._tracker, self._store = tracker, store
        self._config_name, self._list_labels = name, list_labels
        self._sent: dict[str, tuple[Row, RunState]] = {}  # by run id
        self._stop_event, self._progress_time = threading.Event(), time.monotonic()
        self._is_complete = self._has_warned = False

    def run(self) -> None:
        while not self._stop_event.is_set():
            start_time = time.monotonic()
            self._try_update_runs()
            interval = (time.monotonic() - start_time) / MAX_BUSY_FRACTION
            self._stop_event.wait(
                min(max(POLL_INTERVAL_SECONDS, interval), MAX_POLL_INTERVAL_SECONDS)
            )
        self._is_complete = self._try_update_runs()

    def flush_and_stop(self) -> None:
        """Wait for the last update for as long as it makes progress."""
        self._progress_time = time.monotonic()
        self._stop_event.set()
        while self.is_alive() and time.monotonic() < self._progress_time + FLUSH_TIMEOUT_SECONDS:
            self.join(0.1)
        if not self._is_complete:
            logger.warning(
                f"{self._tracker.key} is incomplete. The results are stored, and repeating "
                "`train`, `study` or `backtest` sends them."
            )

    def _try_update_runs(self) -> bool:
        try:
            for run_id, label in self._list_labels().items():
                self._update_run(run_id, label)
        except Exception as error:
            if not self._has_warned:
                cause = self._tracker.describe_error(error)
                logger.warning(f"{self._tracker.key} failed; the job continues. {cause}")
            self._has_warned = True
            return False
        return True

    def _update_run(self, run_id: str, label: str) -> None:
        sent_record, sent_state = self._sent.get(run_id, (None, None))
        for record in read_rows(self._store, "runs", run_id):
            if record == sent_record and record["status"] != "running":
                continue
            state = read_run_state(self._store, record, self._config_name, label)
            if state != sent_state:
                self._tracker.update_run(state)
                self._progress_time = time.monotonic()
            self._sent[run_id] = record, state
