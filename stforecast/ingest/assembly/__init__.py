"""Assembly of the readings of all files into one Panel."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from stforecast.data.panel import Panel, allocate_file_backed
from stforecast.errors import InputFileError, UserError
from stforecast.ingest.ambiguity import format_choices
from stforecast.ingest.assembly.aggregation import accumulate_events, aggregate_readings
from stforecast.ingest.assembly.axis import Span, TimeAxis, build_time_axis
from stforecast.ingest.assembly.blocks import BlockedRows
from stforecast.ingest.assembly.events import find_unknown_steps
from stforecast.ingest.assembly.interpretation import (
    describe_interpretation,
    list_inferred_settings,
)
from stforecast.ingest.assembly.intervals import validate_uniform_interval
from stforecast.ingest.assembly.merge import (
    CellMerger,
    merge_readings,
)
from stforecast.ingest.assembly.rows import (
    FileRows,
    log_skipped_times,
    resolve_repeated_times,
)
from stforecast.ingest.assembly.spellings import find_misspelt_ids
from stforecast.ingest.assembly.timestamp_index import TimestampIndex
from stforecast.ingest.limits import describe_excess_size, get_panel_limit
from stforecast.ingest.names import build_index, format_names, get_natural_sort_key
from stforecast.ingest.readings.base import Readings
from stforecast.ingest.readings.parsed import ParsedFile
from stforecast.ingest.retired import exclude_retired_timestamps
from stforecast.ingest.row_arrays import iter_slices
from stforecast.ingest.settings import DataSettings, get_channel_index
from stforecast.ingest.times.zones import Instants, OffsetSample


class AssemblyResult(NamedTuple):
    panel: Panel
    axis: TimeAxis
    repeats: np.ndarray  # [N, C] count of duplicate readings
    first_readings: Readings  # a graph without ids follows its order of locations
    retired_ids: set[str]  # those of data.retired that the files have
    offsets: OffsetSample | None  # of the timestamps
    interpretation: dict[str, Any]
    inferred_settings: dict[str, Any]  # which a short input may not reveal


def assemble_panel(
    parsed_files: Sequence[ParsedFile], settings: DataSettings, span: Span | None
) -> AssemblyResult:
    """Merge `parsed_files` on one time axis, within `span` if it is given.

    Locations are sorted, so that the result does not depend on the order of rows and columns.
    """
    if retired_ids := set(settings.retired or ()):
        parsed_files = exclude_retired_timestamps(parsed_files, retired_ids)
    timestamps = TimestampIndex(parsed_files, settings)
    last_readings = parsed_files[-1].load()
    values_per_step = (len(set(last_readings.locations) - {""}) or 1) * len(last_readings.channels)
    limit = get_panel_limit(sum(file.value_count for file in parsed_files))
    axis = build_time_axis(timestamps, settings, span, limit // values_per_step)
    is_partial = bool(span or settings.end)
    selected_files = [
        (file, instants)
        for file, instants in zip(parsed_files, axis.instants, strict=True)
        if not is_partial or (axis.find_steps(instants.earliest) >= 0).any()
    ]
    if not selected_files:
        raise UserError("data.readings has no reading in the days up to the origin.")
    first_readings = selected_files[0][0].load()
    present_ids: set[str] = set()
    for file, instants in selected_files:
        _validate_same_layout(file.load(), first_readings)
        present_ids.update(_get_present_locations(file.load(), instants, axis, is_partial))
    usual_ids = (
        {}
        if settings.layout == "per_file"
        else find_misspelt_ids([file for file, _ in selected_files])
    )
    retired_ids = {usual_ids.get(id_, id_) for id_ in retired_ids}
    present_ids = {usual_ids.get(id_, id_) for id_ in present_ids}
    ids = _sort_ids(frozenset(present_ids - {""} - retired_ids))
    shape = (len(axis.edges) - 1, len(ids), len(first_readings.channels))
    if math.prod(shape) > limit:
        subject = "data.readings, as steps, locations and channels,"
        raise UserError(describe_excess_size(subject, shape, limit))

    index_by_id = build_index([*ids, *sorted(retired_ids)])
    index_by_id |= {
        id_: index_by_id[usual] for id_, usual in usual_ids.items() if usual in index_by_id
    }
    files = [
        FileRows(file, instants, axis, index_by_id, len(ids)) for file, instants in selected_files
    ]
    log_skipped_times(files, axis.zone)
    methods = _get_aggregation_methods(settings, first_readings.channels)
    values, repeats = allocate_file_backed(shape), np.zeros(shape[1:], np.int64)
    if not timestamps.has_events:
        resolve_repeated_times(files)
    rows = BlockedRows(files, shape[:2], bool(settings.aggregate) and not timestamps.has_events)
    for index, (channel, method) in enumerate(methods.items()):
        out = values[..., index]
        if method and timestamps.has_events:
            accumulate_events(rows, channel, method, out)
            continue
        merger = CellMerger(files, ids, settings)
        if method:
            repeats[:, index] = aggregate_readings(rows, channel, merger, axis, method, out)
        else:
            repeats[:, index] = merge_readings(rows, channel, merger, out)
    if timestamps.has_events:
        instants = Instants(
            timestamps.earliest[timestamps.has_reading], timestamps.latest[timestamps.has_reading]
        )
        values[find_unknown_steps(instants, axis.edges)] = np.nan
    panel = Panel.from_readings(
        values,
        timeline=axis.timeline,
        locations=ids,
        channels=first_readings.channels,
        grid=first_readings.grid,
    )
    if not settings.interval:
        validate_uniform_interval(panel.observed[..., 0], axis, ids)
    if not panel.observed.any():
        raise InputFileError(
            first_readings.name,
            f"{first_readings.name} yields no reading. Check data.interval and data.aggregate.",
        )
    interpretation = describe_interpretation(files[0], timestamps, axis, panel)
    return AssemblyResult(
        panel,
        axis,
        repeats,
        first_readings,
        retired_ids & present_ids,
        timestamps.offsets,
        interpretation,
        list_inferred_settings(first_readings, timestamps, settings),
    )


@lru_cache(1)  # a server assembles the same locations for each step
def _sort_ids(ids: frozenset[str]) -> tuple[str, ...]:
    return tuple(sorted(ids, key=get_natural_sort_key))


def _get_present_locations(
    readings: Readings, instants: Instants, axis: TimeAxis, is_partial: bool
) -> Sequence[str]:
    """Return the location ids, except those of a long table that have no row on `axis`."""
    if not is_partial or readings.location_indices is None or readings.grid:
        return readings.locations
    in_span, is_present = (
        axis.find_steps(instants.earliest) >= 0,
        np.zeros(len(readings.locations), bool),
    )
    for _, (times, locations) in iter_slices(readings.timestamp_indices, readings.location_indices):
        is_present[locations[in_span.take(times)]] = True
        if is_present.all():
            break
    return list(compress(readings.locations, is_present))


def _validate_same_layout(readings: Readings, first_readings: Readings) -> None:
    if set(readings.channels) != set(first_readings.channels):
        raise InputFileError(
            readings.name,
            f"{readings.name} has the channels {format_names(readings.channels)}, "
            f"but {first_readings.name} has {format_names(first_readings.channels)}. "
            "List the common channels in data.columns.values.",
        )
    keys, first_keys = readings.location_columns, first_readings.location_columns
    if len(keys) != len(first_keys) and not {readings.layout, first_readings.layout} & {
        "wide",
        "array",
    }:
        choice = {"columns": {"location": max(keys, first_keys, key=len)}}
        raise InputFileError(
            readings.name,
            f"{readings.name} has the location columns {keys}, but {first_readings.name} has "
            f"{first_keys}. {format_choices({'so that all files have the same ids': choice})}",
        )
    if readings.grid != first_readings.grid:
        raise InputFileError(
            readings.name,
            f"{readings.name} has a different grid from {first_readings.name}. "
            "All files must have the same grid.",
        )


def _get_aggregation_methods(
    settings: DataSettings, channels: tuple[str, ...]
) -> dict[str, str | None]:
    if not isinstance(settings.aggregate, dict):
        return dict.fromkeys(channels, settings.aggregate)
    methods = {
        channels[get_channel_index(name, channels, "data.aggregate")]: method
        for name, method in settings.aggregate.items()
    }
    if missing_channels := [channel for channel in channels if channel not in methods]:
        raise UserError(
            f"data.aggregate has no method for {format_names(missing_channels)}. Set sum, mean or "
            "count."
        )
    return {channel: methods[channel] for channel in channels}
