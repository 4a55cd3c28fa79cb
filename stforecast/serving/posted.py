"""A forecast from the readings in a request. Nothing is stored, and the live forecast is kept."""

import re
import tempfile
from pathlib import Path

import pyarrow as pa

from stforecast.config import Config
from stforecast.errors import StorageError, UserError
from stforecast.forecasting.alignment import apply_bundle_defaults, get_input_span
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.model import Model
from stforecast.ingest import IngestedData, combine_files
from stforecast.ingest.frames import FRAME_SCHEME
from stforecast.ingest.readings.parsed import parse_files
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.tables.base import HEAD_ROW_COUNT
from stforecast.serving.bodies import MAX_COLUMNS, BodyTooLargeError
from stforecast.serving.forecasts import ServedForecast, predict_knots
from stforecast.serving.served_model import ServedModel
from stforecast.serving.service import ForecastService

MAX_NEW_LOCATIONS = 1000  # each costs a whole input span, however few rows it has


def forecast_posted_readings(
    service: ForecastService, model: ServedModel, readings: bytes | pa.Table
) -> ServedForecast:
    """Forecast from CSV text or a table, with the covariates and weather of the server's config.

    Raises:
        BodyTooLargeError: There are too many columns or locations.
        UserError: The readings are invalid, or do not match the model.
    """
    data = service.config.data
    with tempfile.TemporaryDirectory() as directory:
        source = path = Path(directory, "body.csv")
        if isinstance(readings, bytes):
            _validate_width(readings)
            path.write_bytes(readings)
        else:
            source = readings
        try:
            settings = Model(model.bundle).describe_input(source, data.weather, data.covariates)
            posted = _read_bounded_input(settings, model.bundle, service.config)
            with service.lock_models():
                table = predict_knots(model.bundle, posted, service.config).rows
        except (BodyTooLargeError, StorageError):
            raise
        except UserError as error:
            label = rf"data\.readings(: ({re.escape(str(path))}|{FRAME_SCHEME}\w+))?"
            raise UserError(re.sub(label, "The body", str(error))) from None
    return ServedForecast(model, table, service.config.name)


def _validate_width(text: bytes) -> None:
    for line in text.split(b"\n", HEAD_ROW_COUNT)[:HEAD_ROW_COUNT]:
        if max(map(line.count, b",;\t|")) >= MAX_COLUMNS:
            raise BodyTooLargeError(f"The body has more than {MAX_COLUMNS:,} columns.")


def _read_bounded_input(settings: DataSettings, bundle: Bundle, config: Config) -> IngestedData:
    """Limit the panel before it is allocated.

    The time axis is cut to the input span, so with a limit on locations, any timestamps cost at
    most about as much as a live forecast from scratch.
    """
    settings = settings.model_copy(
        update={"retired": config.data.retired, "holidays": config.data.holidays}
    )
    (file,) = parse_files(settings, None)
    count, limit = len(set(file.load().locations) - {""}), bundle.task.locations + MAX_NEW_LOCATIONS
    if count > limit:
        raise BodyTooLargeError(
            f"The body has {count:,} locations, and the limit for this model is {limit:,}."
        )
    span = get_input_span(bundle, None, config.faults)
    data = combine_files([file], apply_bundle_defaults(settings, bundle), span)
    return data.trim_to_last_reading()
