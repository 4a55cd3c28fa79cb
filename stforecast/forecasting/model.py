"""Forecasts from a stored model. They need no labels, no training data and no Ray."""

import logging
import os
from collections.abc import Iterable
from datetime import date, datetime
from typing import Any

import pyarrow as pa
from pydantic import ValidationError

from stforecast.errors import UserError
from stforecast.evaluation.levels import DEFAULT_LEVEL
from stforecast.faults.settings import FaultSettings
from stforecast.forecasting.alignment import apply_bundle_defaults, get_input_span
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.covariates import validate_covariates
from stforecast.forecasting.predict import predict_horizon
from stforecast.ingest import read_data
from stforecast.ingest.columns.kinds import LOCATION_NAME_PATTERNS
from stforecast.ingest.names import find_name
from stforecast.ingest.readings import format_file_label
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.tables import open_table
from stforecast.runtime.threads import limit_threads
from stforecast.storage import Store
from stforecast.storage.formats import describe_validation_error

logger = logging.getLogger(__name__)

Origin = str | date | None
# The keys of a training config's `data` that apply to any readings, and to its own columns only.
READING_KEYS = (
    "interval",
    "timezone",
    "missing",
    "decimal",
    "encoding",
    "duplicates",
    "aggregate",
    "events",
    "grid",
    "retired",
    "weather_location",
)
COLUMN_KEYS = ("columns", "time_format", "utc", "date_order", "time_convention", "day_start")


class Model:
    """A stored model, as `stforecast.load` returns it.

    Attributes:
        run: The id of the run that trained it.
    """

    def __init__(self, bundle: Bundle, faults: FaultSettings | None = None) -> None:
        self.bundle, self.run = bundle, bundle.run_id
        self._faults = faults or bundle.fault_settings

    def forecast(
        self,
        table: Any,
        origin: Origin = None,
        level: int = DEFAULT_LEVEL,
        weather: Any = None,
        quantiles: Iterable[float] = (),
        covariates: Any = None,
    ) -> pa.Table:
        """Forecast the horizon after the latest reading in `table`. Nothing is stored.

        The locations in the training config's data.retired are omitted. Without `origin`, readings
        at a few locations that are hours ahead of all others are ignored, with a warning.

        Args:
            table: Recent readings as a pandas, Polars or Arrow frame, or a path. Its columns
                are named as in the training files, or else `time`, `location` and the channels.
            origin: Forecast from this time instead, ignoring later readings.
            level: The interval's coverage in percent: 50, 80, 90, 95 or 99.
            weather: Recent weather as a frame or a path, for a model that was trained with it.
            quantiles: Levels from 0.005 to 0.995. Each adds a column, such as `q10` for 0.1.
            covariates: A frame, a path or a list of these, for a model that was trained with
                data.covariates. They must cover the horizon, and should cover the readings.

        Returns:
            A row for each location, target channel and step, with the columns origin, time, step,
            location, channel, value, lower, upper, source and in_sample, and those of `quantiles`.

        Raises:
            UserError: The readings are invalid, or do not match the model.
        """
        settings = self.describe_input(table, weather, covariates)
        with limit_threads():
            return self.forecast_files(settings, None, origin, level, quantiles)

    def describe_input(self, table: Any, weather: Any, covariates: Any) -> DataSettings:
        """Return the settings with which `forecast` reads these arguments."""
        data_config = self.bundle.metadata.config["data"]  # older bundles lack some keys
        fields = {key: data_config.get(key) for key in READING_KEYS}
        fields |= {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in (
                ("readings", table),
                ("weather", weather),
                ("covariates", covariates),
            )
        }
        settings = _validate_settings(fields | {"channels": self.bundle.panel.channels})
        file, *_ = settings.readings or ()
        frame = open_table(file, format_file_label(file), settings)
        columns = [
            name
            for key, names in data_config["columns"].items()
            if key != "ignore"
            for name in names or ()
        ]
        fields = dict(settings)
        if all(find_name(name, frame.header, by_word=False) is not None for name in columns):
            fields |= {key: data_config.get(key) for key in COLUMN_KEYS}
            ignored_names = [
                name for name in data_config["columns"].get("ignore") or () if name in frame.header
            ]
            fields["columns"] = data_config["columns"] | {"ignore": ignored_names or None}
        if data_config["layout"] in ("wide", "periods") and not frame.match_columns(
            "|".join(LOCATION_NAME_PATTERNS)
        ):
            fields["layout"] = data_config["layout"]
        return _validate_settings(fields)

    def forecast_files(
        self,
        settings: DataSettings,
        store: Store | None,
        origin: Origin = None,
        level: int = DEFAULT_LEVEL,
        quantiles: Iterable[float] = (),
    ) -> pa.Table:
        """Forecast from the files that `settings` names, using the parse cache in `store`."""
        span = get_input_span(self.bundle, _parse_origin(origin), self._faults)
        data = read_data(settings, store, span, apply_bundle_defaults(settings, self.bundle))
        data = data if origin else data.trim_to_last_reading()
        validate_covariates(data, self.bundle)
        table = predict_horizon(self.bundle, data, level, self._faults, quantiles)
        if any(table["in_sample"][:1].to_pylist()):
            logger.warning(
                f"This forecast is in-sample: run {self.run} was fitted on its targets, so its "
                "errors are too small. `stforecast backtest` gives out-of-sample forecasts"
            )
        return table


def _validate_settings(fields: dict[str, Any]) -> DataSettings:
    try:
        return DataSettings.model_validate(fields)
    except ValidationError as error:
        raise UserError(describe_validation_error(error).replace("Value error, ", "")) from None


def _parse_origin(origin: Origin) -> datetime | None:
    if origin is None:
        return None
    try:
        return datetime.fromisoformat(str(origin))
    except ValueError:
        raise UserError(
            f"origin: {origin!r} is not an ISO 8601 timestamp, such as 2024-03-31T08:00."
        ) from None
