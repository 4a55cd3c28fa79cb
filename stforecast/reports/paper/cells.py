"""A table's columns and the text of its cells, which every output format shares."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from stforecast.reports.paper.builder import get_column_decimal_places
from stforecast.reports.paper.caption import INCOMPLETE_MARK, list_seed_counts
from stforecast.reports.paper.schema import METRIC_LABELS, PaperRow, PaperTable, Score
from stforecast.storage.tables import ALL_STEPS

NO_VALUE = "\N{EN DASH}"


class Cell(NamedTuple):
    text: str
    deviation: str = ""
    is_bold: bool = False


class Column(NamedTuple):
    group: str  # the heading above several columns, or ""
    heading: str
    cells: list[Cell]


def iter_columns(table: PaperTable) -> Iterator[Column]:
    """Yield the labels, the scores, and each further column that has a value."""
    rows = table["rows"]
    labels = [Cell(row["label"] + f" {INCOMPLETE_MARK}" * bool(row["incomplete"])) for row in rows]
    yield Column("Simulated data" * table["simulated"], "Model", labels)
    for scores in zip(*(row["scores"] for row in rows), strict=True):
        step, places = scores[0]["step"], get_column_decimal_places(scores)
        group = "All steps" if step == ALL_STEPS else f"Step {step}"
        cells = [_format_score(score, places) for score in scores]
        yield Column(group * (table["horizon"] > 1), METRIC_LABELS[scores[0]["metric"]], cells)
    reference = table["significance"] and table["significance"]["reference"]
    has_seed_column = len(list_seed_counts(table)) > 1
    texts = {
        "p": ["ref." if row["label"] == reference else _format_p_value(row) for row in rows],
        "Seeds": [
            str(len(row["runs"])) * (has_seed_column and not row["baseline"]) for row in rows
        ],
        "Parameters": [f"{row['parameters']:,}" if row["parameters"] else "" for row in rows],
        "Epochs": [f"{row['epochs']:.0f}" if row["epochs"] else "" for row in rows],
        "Time": [_format_duration(row["seconds"]) if row["seconds"] else "" for row in rows],
    }
    for heading, column in texts.items():
        if any(column):
            yield Column("", heading, [Cell(text or NO_VALUE) for text in column])


def _format_score(score: Score, places: int) -> Cell:
    if score["mean"] is None:
        return Cell(NO_VALUE)
    deviation = "" if score["std"] is None else f"{score['std']:.{places}f}"
    return Cell(f"{score['mean']:.{places}f}", deviation, score["best"])


def _format_p_value(row: PaperRow) -> str:
    """Round up, so that no value appears to be below a threshold that it exceeds."""
    if (p_value := row["p_value"]) is None:
        return ""
    return "<0.001" if p_value < 0.001 else f"{math.ceil(p_value * 1000) / 1000:.3f}"


def _format_duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 6000 else ("min", 60) if seconds >= 100 else ("s", 1)
    return f"{seconds / size:.{int(seconds / size < 9.95)}f} {unit}"
