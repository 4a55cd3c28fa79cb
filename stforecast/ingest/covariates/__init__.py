"""data.covariates: events and time series that are known in advance."""

import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd

from stforecast.data.covariates import ANY_CATEGORY, Covariate, CovariateSpec
from stforecast.data.panel import Panel
from stforecast.data.timeline import Timeline
from stforecast.errors import UserError
from stforecast.ingest.covariates.resampling import bridge_gaps, build_covariate
from stforecast.ingest.covariates.rows import CovariateRows, read_covariate_rows
from stforecast.ingest.names import format_names, match_each_id
from stforecast.ingest.readings import list_files, read_files_concurrently
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.weather import MAX_CATEGORY_COUNT

logger = logging.getLogger(__name__)

MIN_SERIES_LENGTH = 10  # distinct times
MIN_SERIES_COVERAGE = 1 / 3  # of the span of rows with a time
MAX_TILING_ERROR = 0.05  # of the span of rows with a start and an end
MIN_ZERO_SHARE = 0.8  # of the rows of a series that announces events


def read_covariates(
    settings: DataSettings, panel: Panel, zone: str | None, allow_absent: bool
) -> tuple[Covariate, ...]:
    """Return the covariates from the start of `panel` on, sorted by name and category.

    Args:
        settings: Names the files. Columns with the same name are one covariate.
        panel: Gives the time axis and the location ids.
        zone: Of times without an offset.
        allow_absent: Only log a location that `panel` lacks, instead of raising.

    Raises:
        UserError: A file is invalid, or two files disagree on the type of a column.
    """
    files = read_files_concurrently(
        list_files(settings.covariates or (), "data.covariates"),
        lambda file: read_covariate_rows(file, settings, panel.timeline, zone, panel.locations),
    )
    files = [_match_locations(file, settings, panel, allow_absent) for file in files]
    covariates: list[Covariate] = []
    for name in sorted({name for file in files for name in file.values}):
        sources = [file for file in files if name in file.values]
        parts = [file.periods.assign(value=file.values[name]) for file in sources]
        parts = [part for part in parts if (part["value"] != "").any()] or parts[:1]
        if len({pd.api.types.is_numeric_dtype(part["value"]) for part in parts}) > 1:
            raise UserError(
                f"data.covariates: {name!r} holds numbers in one file and text in another. "
                "Rename one of the columns."
            )
        spec = CovariateSpec(name, has_column=sources[0].has_columns)
        covariates += _iter_covariates(spec, pd.concat(parts, ignore_index=True), panel.timeline)
    return tuple(covariates)


def _match_locations(
    file: CovariateRows, settings: DataSettings, panel: Panel, allow_absent: bool
) -> CovariateRows:
    """Spell the ids as `panel` does."""
    known_ids = list(dict.fromkeys(["", *panel.locations, *(settings.retired or ())]))
    codes, ids = pd.factorize(file.periods["location"])
    indices = match_each_id(ids, known_ids)
    if (is_unknown := indices < 0).any():
        row = file.locate_row(file.periods.index[is_unknown[codes].argmax()])
        problem = f"has a location that data.readings lacks: {format_names([*ids[is_unknown]], 5)}"
        if not allow_absent:
            raise row.create_error(
                f"{problem}. Correct the id, list it in data.retired, or leave it blank for the "
                "whole network."
            )
        logger.warning(f"{row} {problem}")
    locations = np.where(is_unknown, ids, np.array(known_ids, object)[indices])[codes]
    return file._replace(periods=file.periods.assign(location=locations))


def _iter_covariates(
    spec: CovariateSpec, rows: pd.DataFrame, timeline: Timeline
) -> Iterator[Covariate]:
    """Yield a numeric column, or the indicators of a text column's categories and of any."""
    is_numeric = pd.api.types.is_numeric_dtype(rows["value"])
    rows = rows.dropna()
    is_event = not _is_time_series(rows[rows["value"] != ""])
    if not is_event:
        rows = bridge_gaps(rows)
    cells = rows["value"]
    columns: dict[str | None, pd.Series] = {None: cells}
    if not is_numeric:
        counts = cells[cells != ""].value_counts().sort_index().nlargest(MAX_CATEGORY_COUNT)
        columns = {category: cells == category for category in sorted(counts.index)}
        columns[ANY_CATEGORY] = cells != ""
    for category, values in columns.items():
        is_flag = (rows["location"] != "").any() or (is_numeric and values.isin((0, 1)).all())
        is_announcement = is_event or bool(is_flag and (values == 0).mean() >= MIN_ZERO_SHARE)
        spec = spec._replace(category=category, is_event=is_event, is_announcement=is_announcement)
        yield build_covariate(spec, rows.assign(value=values.astype(float)), timeline)


def _is_time_series(rows: pd.DataFrame) -> bool:
    """Distinguish varying values that cover their span, such as weather, from a list of events."""
    if rows["start"].nunique() < MIN_SERIES_LENGTH:
        return False
    if rows["value"].nunique() == 1:
        return rows["value"].iloc[0] == 0
    rows = rows.drop_duplicates(["location", "start"])
    span = rows["stop"].max() - rows["start"].min()
    coverage = (rows["stop"] - rows["start"]).sum() / span / rows["location"].nunique()
    if rows["has_end"].all():
        return abs(coverage - 1) <= MAX_TILING_ERROR
    return coverage >= MIN_SERIES_COVERAGE
