"""An immutable forecast, from which any interval, quantile and format is derived."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch

from stforecast.config import Config
from stforecast.errors import UserError
from stforecast.evaluation.levels import (
    DEFAULT_LEVEL,
    KNOTS,
    format_quantile_column,
    get_interval_quantiles,
    interpolate_quantiles,
)
from stforecast.faults.detection import FaultDetector
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.covariates import validate_covariates
from stforecast.forecasting.export import encode_csv
from stforecast.forecasting.forecast import select_horizon
from stforecast.forecasting.predict import DetailedForecast, predict_with_faults
from stforecast.ingest import IngestedData
from stforecast.ingest.names import build_index, format_names, normalise_location_id
from stforecast.reports.forecast_view import encode_geojson
from stforecast.serving.encoding import JsonRows, encode_arrow, encode_json
from stforecast.serving.queries import ForecastQuery
from stforecast.serving.served_model import ServedModel

KNOT_COLUMNS = [format_quantile_column(knot) for knot in KNOTS]


class UnknownLocationError(UserError):
    """A request names a location or group that has no forecast."""


def predict_knots(
    bundle: Bundle, data: IngestedData, config: Config, detector: FaultDetector | None = None
) -> DetailedForecast:
    """Return the rows of `stforecast forecast` with KNOT_COLUMNS, and their inputs.

    Raises:
        UserError: The data does not match the model, or a whole channel is wrong.
    """
    validate_covariates(data, bundle)
    result = predict_with_faults(bundle, data, DEFAULT_LEVEL, config.faults, KNOTS, detector)
    if not len(rows := select_horizon(result.rows, config.horizon, config.has_explicit_horizon)):
        raise UserError("No location has a usable reading. See `stforecast ingest`.")
    return result._replace(rows=rows.combine_chunks())


class ServedForecast:
    """The rows from `predict_knots`, and its encodings."""

    def __init__(self, model: ServedModel, table: pa.Table, name: str) -> None:
        self.model, self.bundle, self.table = model, (bundle := model.bundle), table
        encoded = table["location"].combine_chunks().dictionary_encode()
        self._location_codes = build_index(encoded.dictionary.to_pylist())
        codes = encoded.indices.to_numpy()
        self._runs: list[list[tuple[int, int]]] = [[] for _ in self._location_codes]  # of rows
        edges = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
        for code, run in zip(codes[edges[:-1]].tolist(), pairwise(edges.tolist()), strict=True):
            self._runs[code].append(run)
        self.origin = table["origin"][0].as_py()
        self.fields = {
            "run": bundle.run_id,
            "origin": self.origin.isoformat(),
            "name": name,
            "simulated": bundle.panel.simulated,
        }

    def encode(self, query: ForecastQuery) -> bytes:
        """Return the body of the response to `query`, or raise UnknownLocationError."""
        codes, fields = self._find_locations(query.location), self.fields | {"level": query.level}
        runs = [run for code in codes for run in self._runs[code]] or [(0, len(self.table))]
        if query.is_default_json:
            return encode_json(fields, [self._json_rows.get_text(*run) for run in runs])
        table = self.table
        if codes:
            table = table.take(np.concatenate([np.arange(*run) for run in runs]))
        table = select_quantiles(table, query.level, query.quantiles)
        if query.format == "json":
            return encode_json(fields, [JsonRows(table).get_text()])
        if query.format == "geojson":
            return encode_geojson(table, self.model.locations, self.model.coordinates, fields)
        if query.format == "csv":
            return encode_csv(table)
        return encode_arrow(table, {key: str(value) for key, value in fields.items()})

    def prepare_default_query(self) -> None:
        """Build the caches after which JSON with the default columns is only a copy."""
        _ = self._json_rows

    @cached_property
    def _json_rows(self) -> JsonRows:
        return JsonRows(self.table.drop_columns(KNOT_COLUMNS))

    def _find_locations(self, locations: Sequence[str]) -> list[int]:
        codes = self._location_codes
        ids = [id_ if id_ in codes else normalise_location_id(id_) for id_ in locations]
        if unknown := [id_[:80] for id_ in ids if id_ not in codes]:
            raise UnknownLocationError(
                f"location: there is no forecast for {format_names(unknown, 5)}. "
                f"Choose from {format_names(list(codes), 5)}."
            )
        return [codes[id_] for id_ in dict.fromkeys(ids)]


def select_quantiles(table: pa.Table, level: int, quantiles: Sequence[float]) -> pa.Table:
    """Replace the KNOT_COLUMNS of `table` with `quantiles`, and its interval with `level`'s."""
    knots = np.array([table[name].to_numpy() for name in KNOT_COLUMNS], np.float32)
    requested = [*get_interval_quantiles(level), *quantiles]
    values = interpolate_quantiles(torch.from_numpy(knots), requested).numpy()
    names = ["lower", "upper", *map(format_quantile_column, quantiles)]
    columns = {name: table[name] for name in table.column_names if name not in KNOT_COLUMNS}
    for name, column in zip(names, values, strict=True):
        columns[name] = pa.array(column, from_pandas=True).cast(pa.float64())
    return pa.table(columns)
