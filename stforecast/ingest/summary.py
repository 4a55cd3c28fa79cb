"""The summary of a panel and its data quality that `stforecast ingest` prints."""

from typing import Any

import numpy as np

from stforecast.data.covariates import ANY_CATEGORY
from stforecast.data.panel import Panel
from stforecast.settings import format_duration
from stforecast.storage.tables import Row


def summarise_panel(panel: Panel, quality: list[Row]) -> dict[str, Any]:
    """Return the dimensions of `panel` and the totals of its `quality` rows."""

    def find_flagged_locations(column: str) -> list[str]:
        return list(dict.fromkeys(row["location"] for row in quality if row[column]))

    def sum_column(column: str, channel: str | None = None) -> Any:
        return sum(row[column] for row in quality if channel in (None, row["channel"]))

    start, end = panel.timeline.get_timestamps(np.array([0, len(panel) - 1]))
    active_locations = {row["location"] for row in quality if not row["dead"]}
    return {
        "steps": len(panel),
        "filled_steps": len(panel.find_observed_steps()),
        "interval": format_duration(panel.timeline.interval),
        "start": start.isoformat(),
        "end": end.isoformat(),
        "locations": len(panel.locations),
        "grid": panel.grid,
        "channels": list(panel.channels),
        "observed": sum_column("readings"),
        "total": sum_column("total"),
        "by_channel": {
            channel: {
                "observed": sum_column("readings", channel),
                "total": sum_column("total", channel),
            }
            for channel in panel.channels
        },
        "coverage": sum_column("readings") / panel.observed.size,
        "gaps": sum_column("gaps"),
        "longest_gap": max(row["longest_gap"] for row in quality),
        "repeats": sum_column("repeats"),
        "negative": sum_column("negative"),
        "dead": [location for location in panel.locations if location not in active_locations],
        "stuck": find_flagged_locations("stuck"),
        "copied": find_flagged_locations("copied_days"),
        "edges": len(panel.graph.weights) if panel.graph else None,
        "isolated": find_flagged_locations("isolated"),
        "holidays": len(panel.timeline.holidays),
        "weather": list(panel.weather_names),
        "covariates": [
            f"{spec.label} ({'events' if spec.is_event else 'time series'})"
            for spec in (covariate.spec for covariate in panel.covariates)
            if spec.category != ANY_CATEGORY
        ],
        "groups": [group.name for group in panel.groups],
        "simulated": panel.simulated,
    }
