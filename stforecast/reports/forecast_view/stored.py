"""Read a name's published forecast, and only the recent span of its snapshot."""

from collections.abc import Iterator
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stforecast.data.panel import Panel
from stforecast.data.snapshot import open_snapshot
from stforecast.forecasting.display import read_display
from stforecast.forecasting.pointer import Pointer, VersionedPointer, to_unix_time
from stforecast.reports.forecast_view.accuracy import Accuracy, GateAccuracy, score_forecasts
from stforecast.reports.forecast_view.series import (
    USUAL_WEEK_COUNT,
    WEEK,
    select_horizon_steps,
)
from stforecast.reports.forecast_view.view import ForecastData
from stforecast.storage import Store
from stforecast.storage.alerts import read_alerts
from stforecast.storage.schemas import TABLE_FORMAT
from stforecast.storage.tables import get_table_key, migrate_rows

MAX_SCORED_FORECASTS = 7
COLUMNS = ["origin", "time", "step", "location", "channel", "value"]
DISPLAY_COLUMNS = ["lower", "upper", "source", "level"]


def read_forecast_data(store: Store, name: str, notices: list[str]) -> ForecastData | None:
    """Return the data of the latest published forecast of `name`, or None if there is none.

    Raises:
        UserError: A stored file is missing or corrupt.
    """
    pointer, _ = VersionedPointer.read(store, name)
    if not pointer or not (panel := _open_recent_span(store, pointer)):
        return None
    stored = _read_forecast(store, pointer.forecast_keys[-1], panel, COLUMNS + DISPLAY_COLUMNS)
    if not stored:
        return None
    (rows, horizon), alerts = stored, read_alerts(store, name)
    return ForecastData(
        name=name,
        forecast=rows,
        panel=panel,
        alerts=alerts,
        accuracy=_compute_accuracy(store, pointer, panel, alerts),
        display=read_display(store, name),
        notices=notices,
        level=rows["level"][0].as_py(),
        horizon=horizon,
        zone=pointer.timezone,
    )


def read_accuracy(store: Store, name: str) -> dict[str, Accuracy | GateAccuracy]:
    """Return the accuracy of the latest published forecasts by channel, or else the gate's."""
    pointer, _ = VersionedPointer.read(store, name)
    if not pointer or not (panel := _open_recent_span(store, pointer)):
        return {}
    return _compute_accuracy(store, pointer, panel, read_alerts(store, name))


def _open_recent_span(store: Store, pointer: Pointer) -> Panel | None:
    """Open the weeks of usual traffic before a week of scored forecasts, and all later steps."""
    if not (pointer.snapshot_id and pointer.forecast_keys and pointer.data_end):
        return None
    timeline = open_snapshot(store, pointer.snapshot_id, stop_step=0).timeline
    end = datetime.fromisoformat(pointer.data_end)
    start = to_unix_time(end - (USUAL_WEEK_COUNT + 1) * WEEK) - to_unix_time(timeline.start)
    start_step = int(start // timeline.interval.total_seconds())
    return open_snapshot(store, pointer.snapshot_id, max(0, start_step))


def _compute_accuracy(
    store: Store, pointer: Pointer, panel: Panel, alerts: pa.Table
) -> dict[str, Accuracy | GateAccuracy]:
    def iter_earlier_forecasts() -> Iterator[pa.Table]:
        for key in pointer.forecast_keys[:-1][-MAX_SCORED_FORECASTS:]:
            if stored := _read_forecast(store, key, panel, COLUMNS):
                yield stored[0]

    if accuracy := score_forecasts(iter_earlier_forecasts(), panel, alerts):
        return dict(accuracy)
    gate = GateAccuracy.from_decision(pointer.decision)
    return dict.fromkeys(panel.channels, gate) if gate else {}


def _read_forecast(
    store: Store, key: str, panel: Panel, columns: list[str]
) -> tuple[pa.Table, int] | None:
    """Return the rows at the steps that the view shows, and the horizon. No other row is kept."""
    if (content := store.read(store_key := get_table_key("forecasts", key))) is None:
        return None
    url = store.get_url(store_key)
    with TABLE_FORMAT.translate_parse_errors(url, pa.ArrowInvalid, OSError):
        file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False)
        horizon = max(pc.max(x["step"]).as_py() for x in file.iter_batches(columns=["step"]))
        series_count = file.metadata.num_rows // horizon
        steps = pa.array(select_horizon_steps(horizon, series_count, panel.timeline))
        rows = pa.Table.from_batches(
            batch.filter(pc.is_in(batch["step"], steps))
            for batch in file.iter_batches(columns=columns)
        )
    return migrate_rows(rows, url), horizon
