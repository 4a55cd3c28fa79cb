"""The alerts section of a name. The table may have millions of rows, so it stays in Arrow."""

import pyarrow as pa
import pyarrow.compute as pc

from stforecast.reports.page.elements import (
    Cell,
    Section,
    Table,
    create_score_cell,
    format_truncation_note,
    sanitise_text,
)
from stforecast.storage.alerts import ALERT_KINDS, select_open_alerts, serialise_alerts
from stforecast.storage.tables import Row

MAX_LISTED_ALERTS = 20


def build_alerts_section(alerts: pa.Table) -> Section:
    """Build the section from one name's rows of the `alerts` table, which must not be empty."""
    open_alerts = select_open_alerts(alerts)
    counts, open_counts = _count_by_kind(alerts), _count_by_kind(open_alerts)
    summary = {
        sanitise_text(kind, 40): Cell(f"{counts[kind]:,}", f"{open_counts.get(kind, 0):,} open")
        for kind in dict.fromkeys([*ALERT_KINDS, *counts])
        if kind in counts
    }
    order = [("end", "descending"), ("start", "descending")]  # nulls are last
    closed_count = min(len(alerts) - len(open_alerts), MAX_LISTED_ALERTS)
    closed_alerts = alerts.take(pc.sort_indices(alerts, order)[:closed_count])
    listed = pa.concat_tables([open_alerts, closed_alerts])[:MAX_LISTED_ALERTS]
    note = format_truncation_note(len(alerts), MAX_LISTED_ALERTS, "alerts", "alerts")
    description = (
        "An alert is one episode of a sensor fault or of unusual traffic. Open alerts are listed "
        "first, then those that ended last. Times are local."
    )
    table = Table([_build_row(alert) for alert in serialise_alerts(listed)], note)
    return Section("Alerts", description, [table], summary)


def _count_by_kind(alerts: pa.Table) -> dict[str, int]:
    return {row["values"]: row["counts"] for row in alerts["kind"].value_counts().to_pylist()}


def _build_row(alert: Row) -> dict[str, Cell]:
    def create_time_cell(time: str | None) -> Cell:
        if time is None:
            return Cell("", warning="open")
        return Cell(time[:16].replace("T", " "), css_class="id")

    location = alert["location"]
    return {
        "Location": Cell(sanitise_text(location, 80), "all locations" * (location is None)),
        "Channel": Cell(sanitise_text(alert["channel"], 40)),
        "Kind": Cell(sanitise_text(alert["kind"], 40), css_class="id"),
        "Start": create_time_cell(alert["start"]),
        "End": create_time_cell(alert["end"]),
        "Observed": create_score_cell(alert["observed"]),
        "Expected": create_score_cell(alert["expected"]),
    }
