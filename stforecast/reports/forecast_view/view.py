"""The JSON document that the page's scripts draw."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stforecast.data.panel import Panel
from stforecast.data.timeline import to_local_time
from stforecast.forecasting.display import Display
from stforecast.reports.forecast_view import series
from stforecast.reports.forecast_view.accuracy import Accuracy, GateAccuracy
from stforecast.reports.forecast_view.layout import build_layout
from stforecast.storage.alerts import select_open_alerts, serialise_alerts

MIN_PAST_TIME_COUNT = 48
MAX_ALERTS = 20_000
ALERT_FIELDS = ("location", "channel", "kind", "start", "observed", "expected")


@dataclass(frozen=True, eq=False)
class ForecastData:
    """All that the view shows.

    Attributes:
        name: The config's name.
        forecast: The rows of one origin, with the columns of the `forecasts` table from `origin`
            to `source`. It may have only the steps that `select_horizon_steps` selects.
        panel: The recent readings. Usual traffic needs four weeks of them.
        alerts: Rows of the `alerts` table. Open ones are listed, and readings under any sensor
            fault are excluded from usual traffic.
        accuracy: By channel, from `read_accuracy`.
        display: The title, the units, the names and the tile server.
        notices: Sentences that are shown as warnings.
        level: The interval's nominal coverage, in percent.
        horizon: In steps. By default, the last step in `forecast`.
        zone: The data's time zone, for a panel whose timeline has none because its steps are long.
    """

    name: str
    forecast: pa.Table
    panel: Panel
    alerts: pa.Table
    accuracy: Mapping[str, Accuracy | GateAccuracy] = field(default_factory=dict)
    display: Display = field(default_factory=Display)
    notices: Sequence[str] = ()
    level: int = 90
    horizon: int | None = None
    zone: str | None = None


def encode_view(data: ForecastData) -> bytes:
    """Return JSON that is also safe inside a script element.

    Arrays are base64 of [times, series, channels]. `readings` covers the first `pastCount` times,
    `usual` all times, and the forecast's arrays the remaining ones.
    """
    panel, timeline, rows, display = data.panel, data.panel.timeline, data.forecast, data.display
    ids, channels = (rows[name].unique().to_pylist() for name in ("location", "channel"))
    horizon = data.horizon or pc.max(rows["step"]).as_py()
    series_count = len(rows) // len(rows["step"].unique())
    horizon_steps = series.select_horizon_steps(horizon, series_count, timeline)
    if (stride := horizon_steps.step) > 1:
        rows = rows.filter(pc.field("step").isin(horizon_steps))
    origin = int(series.convert_to_steps(rows["origin"][:1], timeline)[0])
    past_count = min(
        max(MIN_PAST_TIME_COUNT, 2 * len(horizon_steps)),
        series.get_max_time_count(series_count),
    )
    steps = origin + 1 + stride * np.arange(-past_count, len(horizon_steps))
    sources = ["", *rows["source"].unique().to_pylist()]
    arrays = _scatter_forecast(rows, horizon_steps, ids, channels, sources)
    has_forecast = arrays["source"].any(0)
    targets = [panel.channels.index(channel) for channel in channels]
    for name, values in {
        "readings": series.gather_readings(panel, steps[:past_count], targets),
        "usual": series.compute_usual(panel, steps, origin, targets, data.alerts),
    }.items():
        arrays[name] = series.aggregate_groups(values, panel, ids, has_forecast)
    issued, end = timeline.get_timestamps(origin + 1 + np.array([0, horizon]))
    utc_offset = to_local_time(issued, timeline.timezone or data.zone).utcoffset()
    view = {
        "title": display.title or data.name,
        "simulated": panel.simulated,
        "timezone": timeline.timezone,
        "utcOffsetSeconds": None if utc_offset is None else utc_offset.total_seconds(),
        "intervalSeconds": timeline.interval.total_seconds(),
        "stride": stride,
        "level": data.level,
        "start": issued.isoformat(),
        "end": end.isoformat(),
        "times": [time.isoformat() for time in timeline.get_timestamps(steps)],
        "pastCount": past_count,
        "ids": ids,
        "names": display.names,
        "groups": {
            group.name: {"method": group.method, "members": group.locations}
            for group in panel.groups
        },
        "channels": [
            {
                "name": name,
                "unit": display.units.get(name, ""),
                "accuracy": _describe_accuracy(data, name, len(channels)),
            }
            for name in channels
        ],
        "sources": sources,
        "layout": build_layout(panel, ids),
        "tiles": display.tile_origin and {"url": display.tiles, "credit": display.attribution},
        "notices": list(data.notices),
        **_describe_alerts(data.alerts),
        "arrays": {name: base64.b64encode(x.tobytes()).decode() for name, x in arrays.items()},
    }
    return json.dumps(view, separators=(",", ":")).replace("<", r"\u003c").encode()


def _scatter_forecast(
    rows: pa.Table, steps: range, ids: list[str], channels: list[str], sources: list[str]
) -> dict[str, np.ndarray]:
    """Return float32 arrays with NaN where there is no row, and `source` as uint8 indices."""
    shape = len(steps), len(ids), len(channels)
    indices = (
        (rows["step"].to_numpy() - 1) // steps.step,
        series.find_indices(rows["location"], ids),
        series.find_indices(rows["channel"], channels),
    )
    arrays: dict[str, np.ndarray] = {"source": np.zeros(shape, np.uint8)}
    arrays["source"][indices] = series.find_indices(rows["source"], sources)
    for name in ("value", "lower", "upper"):
        arrays[name] = np.full(shape, np.nan, np.float32)
        arrays[name][indices] = rows[name].to_numpy()
    return arrays


def _describe_accuracy(data: ForecastData, channel: str, channel_count: int) -> str | None:
    if not (accuracy := data.accuracy.get(channel)):
        return None
    if isinstance(accuracy, Accuracy):
        return accuracy.describe(data.display.units.get(channel, ""))
    return accuracy.describe(channel_count)


def _describe_alerts(alerts: pa.Table) -> dict[str, Any]:
    open_alerts = select_open_alerts(alerts)
    listed = serialise_alerts(open_alerts[:MAX_ALERTS])
    return {
        "alerts": [{key: alert[key] for key in ALERT_FIELDS} for alert in listed],
        "alertCount": len(open_alerts),
    }
