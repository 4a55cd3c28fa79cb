"""The data quality section of a snapshot."""

from collections.abc import Iterator
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from stforecast.reports.page import plotting
from stforecast.reports.page.elements import (
    Cell,
    Chart,
    Section,
    Table,
    create_bar_cell,
    create_integer_cell,
    format_count,
    format_truncation_note,
    sanitise_text,
)

MAX_LISTED_SERIES = 10
FINDING_LABELS = {
    "dead": "dead",
    "stuck": "stuck",
    "copied_days": "copied days",
    "negative": "negative readings",
    "repeats": "repeated times",
    "isolated": "isolated",
}


def build_quality_section(rows: pd.DataFrame) -> Iterator[Section]:
    """Yield the section for one snapshot's rows of the `quality` table, if there are any."""
    if not len(rows):
        return
    findings = (rows[list(FINDING_LABELS)].astype(float) > 0).rename(columns=FINDING_LABELS)
    location_findings = findings.groupby(rows.location).any()
    finding_counts = ", ".join(
        f"{label}: {count:,}" for label, count in location_findings.sum().items() if count
    )
    summary = {
        "Locations": Cell(
            f"{len(location_findings):,}", format_count(rows.channel.nunique(), "channel")
        ),
        "Coverage": Cell(
            f"{rows.coverage.mean():.2%}", format_count(rows.readings.sum(), "reading")
        ),
        "Gaps": Cell(
            f"{rows.gaps.sum():,}",
            f"the longest of {format_count(rows.longest_gap.max(), 'step')}"
            * bool(rows.gaps.any()),
        ),
        "Locations with a finding": Cell(
            f"{location_findings.any(axis=1).sum():,}", finding_counts
        ),
    }
    elements: list[Table | Chart] = []
    coverage = rows.groupby("location").coverage.mean().sort_values()
    if coverage.max() - coverage.min() > 0.02:  # otherwise the curve is flat
        elements.append(
            Chart("quality", "Coverage by location", partial(_draw_coverage, coverage), 2.7)
        )
    flagged = rows.assign(findings=findings.sum(axis=1)).query("findings > 0 or coverage < 0.95")
    if len(flagged):
        flagged = flagged.sort_values(["dead", "findings", "coverage"], ascending=[0, 0, 1])
        table_rows = [
            {
                "Location": Cell(sanitise_text(row.location, 80)),
                "Channel": Cell(sanitise_text(row.channel, 40)),
                "Coverage": Cell(f"{row.coverage:.1%}", css_class="number"),
                "": create_bar_cell(row.coverage),
                "Gaps": create_integer_cell(row.gaps),
                "Longest gap": create_integer_cell(row.longest_gap),
                "Findings": Cell(", ".join(findings.columns[findings.loc[row.Index]])),
            }
            for row in flagged[:MAX_LISTED_SERIES].itertuples()
        ]
        note = format_truncation_note(len(flagged), MAX_LISTED_SERIES, "flagged series", "quality")
        elements.append(Table(table_rows, note))
    description = "Missing readings are excluded from all scores. Findings do not modify the data."
    yield Section("Data quality", description, elements, summary)


def _draw_coverage(coverage: pd.Series, figure: Figure) -> None:
    axes = figure.subplots()
    plotting.plot_line(
        axes, 100 * coverage.set_axis(range(1, len(coverage) + 1)), color=plotting.BLUE
    )
    axes.set(xlabel="Locations, by ascending coverage", ylabel="Coverage, %")
