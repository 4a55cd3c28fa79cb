"""Conversion of input files to a Panel."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stforecast.data.panel import Panel
from stforecast.data.snapshot import has_snapshot, open_snapshot
from stforecast.errors import UserError
from stforecast.ingest.assembly import AssemblyResult, assemble_panel
from stforecast.ingest.assembly.axis import Span
from stforecast.ingest.covariates import read_covariates
from stforecast.ingest.datasets import resolve_dataset_files
from stforecast.ingest.graphs import read_graph
from stforecast.ingest.graphs.base import Nodes
from stforecast.ingest.graphs.coordinates import build_nearest_neighbour_graph, read_coordinates
from stforecast.ingest.groups import read_groups
from stforecast.ingest.holidays import read_holidays
from stforecast.ingest.names import build_index, get_natural_sort_key, lookup_ids
from stforecast.ingest.readings.parsed import ParsedFile, parse_files
from stforecast.ingest.retired import drop_retired_locations, select_subgraph
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.simulation import simulate_city
from stforecast.ingest.times.end import count_steps_until_end, slice_until_end
from stforecast.ingest.times.zones import OffsetSample
from stforecast.ingest.weather import read_weather
from stforecast.storage import Store


class Provenance(NamedTuple):
    """Properties of the input files and settings that the panel does not record."""

    has_ids: bool = True  # otherwise the locations are numbered from 0
    zone: str | None = None  # of the timestamps; a timeline of long steps has none
    ignored_description: str | None = (
        None  # describes the readings that `Span.before` excluded, if any
    )
    holidays: str | None = None  # the value of data.holidays
    trailing_description: str | None = None  # of ignored readings that are ahead of all others
    offsets: OffsetSample | None = None  # of the timestamps, if they have any
    interpretation: dict[str, Any] | None = None  # of the files
    inferred_settings: dict[str, Any] | None = None  # which a short input may not reveal
    fills_zeros: bool = False  # whether a location without rows has the reading 0
    retired_ids: tuple[str, ...] = ()  # the value of data.retired


class IngestedData(NamedTuple):
    panel: Panel
    repeats: np.ndarray  # [N, C] count of duplicate readings
    provenance: Provenance = Provenance()

    def trim_to_last_reading(self) -> "IngestedData":
        """Drop trailing steps without readings, such as one with an incomplete sum."""
        end = self.panel.find_observed_steps()[-1] + 1
        return self._replace(panel=self.panel.slice_before_step(end))


def read_data(
    settings: DataSettings,
    store: Store | None = None,
    span: Span | None = None,
    assembly_settings: DataSettings | None = None,
) -> IngestedData:
    """Read the files, the snapshot or the simulated data that `settings` names.

    Args:
        settings: The `data` section of the config.
        store: Holds the parse cache and the snapshots.
        span: The time range to read; by default, all of the data.
        assembly_settings: Replaces `settings` after the files are parsed.

    Raises:
        InputFileError: One input file is invalid.
        UserError: The settings do not match the data.
    """
    if settings.snapshot:
        if span:
            raise UserError("data.snapshot: a forecast reads data.readings. Remove data.snapshot.")
        if not (store and has_snapshot(store, settings.snapshot)):
            raise UserError(f"data.snapshot: `output` has no {settings.snapshot}.")
        stop_step = None
        if settings.end:  # so that no later chunk is fetched
            timeline = open_snapshot(store, settings.snapshot, stop_step=0).timeline
            stop_step = count_steps_until_end(
                timeline, settings.end, timeline.timezone or settings.timezone
            )
        panel = open_snapshot(store, settings.snapshot, stop_step=stop_step)
        if settings.retired:
            panel = drop_retired_locations(panel, settings.retired)
    elif settings.simulated:
        panel = simulate_city(settings.simulated, span.end if span else None)
    else:
        return combine_files(parse_files(settings, store), assembly_settings or settings, span)
    zone = panel.timeline.timezone or settings.timezone
    if settings.end:
        panel = slice_until_end(panel, settings.end, zone)
    panel = _add_groups_and_covariates(panel, assembly_settings or settings, span, zone)
    repeats = np.zeros(panel.values.shape[1:], np.int64)
    return _select_input_channels(IngestedData(panel, repeats), settings)


def combine_files(
    files: list[ParsedFile], settings: DataSettings, span: Span | None
) -> IngestedData:
    """Build a panel from the readings of `files` in `span`, with its graph, holidays and weather.

    Raises:
        InputFileError: One file is invalid. For readings, `path` is its `ParsedFile.name`.
        UserError: The settings do not match the data.
    """
    settings = resolve_dataset_files(settings)
    return complete_assembly(assemble_panel(files, settings, span), settings, span)


def complete_assembly(
    result: AssemblyResult, settings: DataSettings, span: Span | None
) -> IngestedData:
    """Add the graph, holidays, weather, groups and covariates of `settings` to `result`."""
    panel, axis = _add_graph_and_coordinates(settings, result), result.axis
    panel = replace(panel, simulated=settings.simulated_readings)
    if settings.holidays:
        holidays = read_holidays(settings, panel.timeline, len(panel))
        panel = replace(panel, timeline=replace(panel.timeline, holidays=holidays))
    if settings.weather:
        weather = read_weather(settings, axis)
        panel = replace(
            panel, weather=np.ascontiguousarray(weather), weather_names=(*weather.columns,)
        )
    panel = _add_groups_and_covariates(panel, settings, span, axis.zone)
    # data.retired uses the numbers of an array's locations as ids.
    has_ids = result.first_readings.has_ids or bool(result.retired_ids)
    provenance = Provenance(
        has_ids,
        axis.zone,
        axis.ignored,
        settings.holidays,
        axis.trailing,
        result.offsets,
        result.interpretation,
        result.inferred_settings,
        "events" in result.inferred_settings and "mean" not in settings.aggregation_methods,
        settings.retired or (),
    )
    return _select_input_channels(IngestedData(panel, result.repeats, provenance), settings)


def _select_input_channels(data: IngestedData, settings: DataSettings) -> IngestedData:
    """Drop the channels that are not targets, if data.inputs is `targets`."""
    if settings.inputs == "all":
        return data
    panel = data.panel
    indices = settings.get_target_indices(panel.channels)
    if len(indices) == len(panel.channels):
        return data
    panel = panel.select_channels(indices)
    if not panel.observed.any():
        raise UserError(f"data.target: {', '.join(panel.channels)} has no reading.")
    return data._replace(panel=panel, repeats=data.repeats.take(indices, axis=1))


def _add_groups_and_covariates(
    panel: Panel, settings: DataSettings, span: Span | None, zone: str | None
) -> Panel:
    """A location may have no row in a night's `span`, which must not stop all forecasts."""
    if settings.groups:
        panel = replace(panel, groups=read_groups(settings, panel.locations, bool(span)))
    if settings.covariates:
        covariates = read_covariates(settings, panel, zone, bool(span or settings.end))
        panel = replace(panel, covariates=covariates)
    return panel


def _add_graph_and_coordinates(settings: DataSettings, result: AssemblyResult) -> Panel:
    """Match the files before retired locations are removed, since they may match by position."""
    panel, first_readings = result.panel, result.first_readings
    if not (settings.graph or settings.locations):
        return replace(panel, graph=panel.grid.build_graph() if panel.grid else None)
    ids = {*panel.locations, *result.retired_ids}
    is_wide = first_readings.location_indices is None
    has_file_order = is_wide and len(first_readings.locations) == len(ids)
    if not is_wide:  # a matrix with the ids 0 to N - 1 may list one that has left the readings
        ids.update(settings.retired or ())
    nodes = Nodes(
        tuple(sorted(ids, key=get_natural_sort_key)),
        first_readings.locations if has_file_order else None,
        first_readings.has_ids,
    )
    in_panel = lookup_ids(nodes.ids, build_index(panel.locations)) >= 0
    graph = select_subgraph(read_graph(settings, nodes), in_panel) if settings.graph else None
    if settings.locations:
        coordinates = read_coordinates(settings, nodes)[in_panel]
        graph = graph or build_nearest_neighbour_graph(coordinates)
        return replace(panel, graph=graph, coordinates=coordinates)
    return replace(panel, graph=graph)
