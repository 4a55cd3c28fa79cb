"""The live forecast, which two background threads keep current.

One follows the store and the other the source, so that an outage of either does not delay the
other. Requests read only `ForecastService.state`, which is replaced atomically.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from stforecast.config import Config
from stforecast.config.status import StatusConfig
from stforecast.data.buffer_pool import BufferPool
from stforecast.data.panel import Panel
from stforecast.errors import StorageError, UserError
from stforecast.faults.detection import FaultDetector
from stforecast.forecasting.alignment import apply_bundle_defaults, get_input_span
from stforecast.forecasting.display_loading import load_display
from stforecast.forecasting.pointer import Pointer, VersionedPointer, read_last_trained
from stforecast.reports.forecast_view import read_accuracy
from stforecast.retraining.status import get_status
from stforecast.runtime.allocator import release_free_memory
from stforecast.runtime.threads import limit_threads
from stforecast.serving.alerts import combine_alerts
from stforecast.serving.forecasts import ServedForecast, predict_knots
from stforecast.serving.served_model import ServedModel
from stforecast.serving.source import ReadingsSource
from stforecast.serving.unusual_traffic import UnusualTrafficTracker
from stforecast.storage import open_store
from stforecast.storage.alerts import select_open_alerts

logger = logging.getLogger(__name__)

RETRY_SECONDS = 60  # before a failed forecast is repeated with unchanged inputs
STATUS_SECONDS = 60  # between reads of the nightly status, while the pointer is unchanged
REWIND_SECONDS = 60  # for which readings that end earlier are assumed to be half-written


@dataclass(frozen=True, eq=False)
class LiveState:
    forecast: ServedForecast
    panel: Panel  # the readings that it was made from
    alerts: pa.Table  # with the closed sensor faults
    open_alerts: pa.Table
    compute_seconds: float


@dataclass
class ComponentStatus:
    """The outcome of a repeated background task. Times are those of `time.monotonic`."""

    name: str
    error: str | None = None
    success_time: float | None = None
    attempt_time: float | None = field(default=None, repr=False)  # while one is in progress

    @contextmanager
    def record_attempt(self) -> Iterator[None]:
        """Record and suppress any exception. An error is logged once, until it changes."""
        self.attempt_time = time.monotonic()
        try:
            yield
        except Exception as error:
            is_expected = isinstance(error, UserError)
            message = str(error) if is_expected else f"Unexpected {type(error).__name__}."
            if message != self.error:
                logger.warning(
                    f"The {self.name} has a problem. {message}", exc_info=not is_expected
                )
            self.error = message
        else:
            if self.error:
                logger.info(f"The {self.name} has recovered")
            self.error, self.success_time = None, time.monotonic()
        finally:
            self.attempt_time = None


class ForecastService:
    """Keeps the forecast of a config's current model and latest readings.

    Attributes:
        model: The last one that was loaded. `state` may still be of an earlier one.
        state: None until there is a forecast.
        nightly_status: As `stforecast status` last gave it; empty before the first night.
        accuracy: Of the published forecasts, for the page, as of `pointer_version`.
        components: The statuses of the store, the source and the forecast.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.store = config, open_store(config.output)
        self.state: LiveState | None = None
        self.nightly_status: dict[str, Any] = {}
        self.accuracy: Mapping[str, Any] = {}
        self.display, self.pointer_version = load_display(config.display, config.data), ""
        self.components = {name: ComponentStatus(name) for name in ("store", "source", "forecast")}
        self.refresh_count = self.switch_count = 0
        self._source, self._tracker = (
            ReadingsSource(config.data, self.store),
            UnusualTrafficTracker(),
        )
        self._detector, self._buffers = FaultDetector(), BufferPool()
        self.model: ServedModel | None = None
        self._model_key: object = None
        self._status_key: object = None
        self._inputs_key: object = None
        self._rewind_time: float | None = None
        self._model_lock = threading.Lock()
        self._is_stopping, self._has_new_model = threading.Event(), threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, timeout: float) -> None:
        """Start the threads. Wait for at most `timeout` seconds for the first attempt to end."""
        is_store_checked, is_refreshed = threading.Event(), threading.Event()

        def follow_store() -> None:
            self.refresh_model()
            is_store_checked.set()
            self._is_stopping.wait(self.config.serve.poll_seconds)

        def follow_source() -> None:
            is_store_checked.wait(timeout)
            is_store_checked.set()
            self._has_new_model.clear()
            self.refresh_forecast()
            is_refreshed.set()
            if not self._is_stopping.is_set():
                self._has_new_model.wait(self.config.serve.poll_seconds)

        def repeat_until_stopped(function: Callable[[], None]) -> None:
            while not self._is_stopping.is_set():
                function()

        for function in (follow_store, follow_source):
            thread = threading.Thread(target=repeat_until_stopped, args=(function,), daemon=True)
            thread.start()
            self._threads.append(thread)
        is_refreshed.wait(timeout)

    def stop(self, timeout: float) -> None:
        """Stop the threads. One that is retrying a request is abandoned after `timeout` seconds."""
        self._is_stopping.set()
        self._has_new_model.set()
        deadline = time.monotonic() + timeout
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    @contextmanager
    def lock_models(self) -> Iterator[None]:
        """Run one forecast at a time: a plug-in may not be thread-safe."""
        with self._model_lock, limit_threads(self.config.resources.cpus):
            yield

    def refresh_model(self) -> None:
        """Load the current model if it has changed. After a failure, the last one is kept."""
        with self.components["store"].record_attempt():
            pointer, version = VersionedPointer.read(self.store, self.config.name)
            self._load_current_model(pointer)
            status_key = version, time.monotonic() // STATUS_SECONDS
            if pointer and status_key != self._status_key:
                self.nightly_status = get_status(StatusConfig.from_config(self.config), self.store)
                self._status_key = status_key
            if version and version != self.pointer_version:
                self.accuracy = read_accuracy(self.store, self.config.name)
                self.pointer_version = version

    def refresh_forecast(self) -> None:
        """Forecast if the readings or the model have changed. After a failure, the last is kept."""
        if not (model := self.model):
            return
        with self.components["source"].record_attempt():
            self._source.poll()
            if errors := list(self._source.file_errors.values()):
                raise UserError(f"{len(errors):,} file(s) cannot be used. {errors[0]}")
        status = self.components["forecast"]
        key, retry_period = (self._source.revision, model), time.monotonic() // RETRY_SECONDS
        if self._inputs_key in ((key, None), (key, retry_period)):
            return
        with status.record_attempt(), self._buffers.activate():
            try:
                self._update_state(model)
            except Exception:
                if self.state and self.state.forecast.model is not model:
                    with suppress(UserError):  # the previous model may accept the new readings
                        self._update_state(self.state.forecast.model)
                raise
        self._inputs_key = key, retry_period if status.error else None
        pa.default_memory_pool().release_unused()
        release_free_memory()

    def _load_current_model(self, pointer: Pointer | None) -> None:
        config = self.config
        if not pointer:
            is_explicit = config.has_explicit_horizon
            self._load_model(
                read_last_trained(self.store, config.name, config.horizon, is_explicit)
            )
            return
        try:
            self._load_model(pointer.run_id, pointer.calibration_id, pointer.snapshot_id)
        except UserError as error:
            if pointer.previous_run_id and not (self.model or isinstance(error, StorageError)):
                self._load_model(pointer.previous_run_id, None, pointer.snapshot_id)
            raise

    def _load_model(
        self, run_id: str, calibration_id: str | None = None, snapshot_id: str | None = None
    ) -> None:
        if (key := (run_id, calibration_id, snapshot_id)) != self._model_key:
            self.model, self._model_key = ServedModel.read(self.store, *key), key
            self._has_new_model.set()

    def _update_state(self, model: ServedModel) -> None:
        config, bundle, start_time = self.config, model.bundle, time.perf_counter()
        span = get_input_span(bundle, None, config.faults)
        settings = apply_bundle_defaults(config.data, bundle)
        data = self._source.read_span(span, settings).trim_to_last_reading()
        with self.lock_models():
            result = predict_knots(bundle, data, config, self._detector)
            forecast = ServedForecast(model, result.rows, config.name)
            self._validate_origin(forecast)
            unusual_traffic = self._tracker.update_alerts(bundle, result)
        alerts = combine_alerts(config.name, result.faults, unusual_traffic)
        forecast.prepare_default_query()
        previous = self.state
        open_alerts, seconds = select_open_alerts(alerts), time.perf_counter() - start_time
        self.state = LiveState(forecast, data.panel, alerts, open_alerts, seconds)
        self.refresh_count += 1
        if not previous or previous.forecast.bundle.run_id != bundle.run_id:
            self.switch_count += bool(previous)
            logger.info(f"Serving run {bundle.run_id}, from the readings up to {forecast.origin}")
        self._source.discard_old_rows(data, span, settings)

    def _validate_origin(self, forecast: ServedForecast) -> None:
        """A file that is being rewritten in place is valid, but lacks its last rows."""
        if not self.state or forecast.origin.timestamp() >= self.state.forecast.origin.timestamp():
            self._rewind_time = None
            return
        self._rewind_time = self._rewind_time or time.monotonic()
        if time.monotonic() < self._rewind_time + REWIND_SECONDS:
            raise UserError(
                f"data.readings now ends at {forecast.origin}, before the last forecast's origin. "
                f"It is accepted if that lasts for {REWIND_SECONDS} seconds."
            )
        self._rewind_time = None
