"""A panel as an immutable manifest and content-addressed chunks, which snapshots share."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime
from functools import cached_property
from math import isnan
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import PositiveInt

from stforecast.data.covariates import Covariate, CovariateSpec
from stforecast.data.graph import EdgeLists, Graph
from stforecast.data.grid import Grid
from stforecast.data.groups import Group
from stforecast.data.panel import Panel
from stforecast.data.snapshot_chunks import (
    Arrays,
    decode_arrays,
    decode_chunk,
    encode_arrays,
    encode_chunk,
    get_filled_values,
    map_readings,
    split_into_chunks,
)
from stforecast.data.timeline import Timeline
from stforecast.errors import UserError
from stforecast.settings import Duration, compute_hash
from stforecast.storage import Store
from stforecast.storage.chunks import (
    ChunkName,
    delete_unreferenced_chunks,
    list_chunks,
    map_concurrently,
    open_chunk_writer,
    read_chunk,
)
from stforecast.storage.formats import JsonFormat, StoredMetadata
from stforecast.storage.retry import mark_reachable

MANIFEST_NAME_PATTERN = re.compile(r"(\w+)\.json")  # not macOS's ._ID.json
SNAPSHOT_ID_VERSION = 1  # apart from the format version, so that a new format keeps the ids
GRAPH_FIELDS = "sources", "targets", "weights"


class PanelMetadata(StoredMetadata, frozen=True):
    """All of a panel except its arrays, as snapshots and bundles store it."""

    start: datetime
    interval: Duration
    timezone: str | None
    holidays: tuple[date, ...]
    locations: tuple[str, ...]
    channels: tuple[str, ...]
    weather: tuple[str, ...]  # column names
    grid: tuple[int, int] | None
    graph: EdgeLists | None
    simulated: bool
    coordinates: list[tuple[float | None, float | None]] | None = None
    groups: tuple[Group, ...] = ()
    covariates: tuple[CovariateSpec, ...] = ()

    @classmethod
    def from_panel(cls, panel: Panel) -> Self:
        coordinates = None
        if panel.coordinates is not None:  # JSON has no NaN
            pairs = panel.coordinates.tolist()
            coordinates = [(None, None) if isnan(y + x) else (y, x) for y, x in pairs]
        return cls(
            start=panel.timeline.start,
            interval=panel.timeline.interval,
            timezone=panel.timeline.timezone,
            holidays=panel.timeline.holidays,
            locations=panel.locations,
            channels=panel.channels,
            weather=panel.weather_names,
            grid=panel.grid,
            graph=panel.graph.to_lists() if panel.graph else None,
            simulated=panel.simulated,
            coordinates=coordinates,
            groups=panel.groups,
            covariates=tuple(covariate.spec for covariate in panel.covariates),
        )

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.start, self.interval, self.timezone, self.holidays)

    def to_fields(self) -> dict[str, Any]:
        """Return JSON values. Defaults are omitted, so a new optional field changes no id."""
        return self.model_dump(mode="json", exclude_defaults=True)


class Manifest(StoredMetadata, frozen=True):
    """Lists the chunks of a snapshot. Version 1 had none: one Arrow file held all arrays.

    Attributes:
        panel: Since version 2, without the graph.
        time_chunks: The name and the step count of each chunk of readings, in order.
        array_chunks: The chunks with all other arrays, such as the graph's.
    """

    panel: PanelMetadata
    time_chunks: tuple[tuple[ChunkName, PositiveInt], ...]
    array_chunks: tuple[ChunkName, ...]

    @property
    def chunk_names(self) -> set[str]:
        return {*self.array_chunks, *(name for name, _ in self.time_chunks)}


SNAPSHOT_FORMAT = JsonFormat(
    version=2,
    remedy="Delete it, and run the job again.",
    metadata_type=Manifest,
    migrations={1: lambda fields: {"panel": fields, "time_chunks": (), "array_chunks": ()}},
)


def compute_snapshot_id(panel: Panel) -> str:
    parts: list[Any] = [
        array.ravel().data for array in (panel.values, panel.observed, panel.weather)
    ]
    for covariate in panel.covariates:
        parts += covariate.locations, covariate.change_times.data, covariate.table.ravel().data
    return compute_hash(SNAPSHOT_ID_VERSION, PanelMetadata.from_panel(panel).to_fields(), *parts)


def write_snapshot(store: Store, snapshot_id: str, panel: Panel, pinned: bool = False) -> None:
    """Store the chunks of `panel` that `store` lacks. Retention never deletes it if `pinned`."""
    if pinned and not is_pinned(store, snapshot_id):
        store.write(f"pins/{snapshot_id}", b"")
    if manifest := _read_manifest(store, snapshot_id):
        if manifest.chunk_names <= list_chunks(store):
            return
    elif store.exists(_get_version_1_key(snapshot_id)):
        return
    chunks = split_into_chunks(panel)
    with open_chunk_writer(store) as writer:
        names = map_concurrently(
            lambda steps: writer.write_chunk(encode_chunk(panel, steps)), chunks
        )
        manifest = Manifest(
            panel=PanelMetadata.from_panel(replace(panel, graph=None)),
            time_chunks=tuple(zip(names, map(len, chunks), strict=True)),
            array_chunks=tuple(
                writer.write_chunk(encode_arrays(arrays))
                for arrays in _iter_array_groups(panel, chunks)
            ),
        )
        store.write(get_snapshot_key(snapshot_id), SNAPSHOT_FORMAT.serialise_metadata(manifest))


def open_snapshot(
    store: Store, snapshot_id: str, start_step: int = 0, stop_step: int | None = None
) -> Panel:
    """Memory-map a snapshot, so that all processes on a machine share one read-only copy.

    Args:
        store: The output.
        snapshot_id: The snapshot.
        start_step: Becomes step 0. Its gaps are filled from the earlier steps.
        stop_step: By default, the end. Only the chunks between the two steps are read, so 0 gives
            the locations, the graph and the other metadata without any readings.

    Raises:
        UserError: A file is missing, corrupt, or from a newer release.
    """
    mark_reachable(store.root)  # a new worker's driver has already reached the endpoint
    steps, url = slice(start_step, stop_step), store.get_url(get_snapshot_key(snapshot_id))
    if manifest := _read_manifest(store, snapshot_id):
        with SNAPSHOT_FORMAT.translate_parse_errors(url, ValueError, LookupError):
            return _open_chunks(store, manifest, steps)
    if store.exists(key := _get_version_1_key(snapshot_id)):
        path = str(store.get_local_path(key))
        with SNAPSHOT_FORMAT.translate_parse_errors(path, OSError, ValueError, LookupError):
            return _open_version_1_file(path, steps)
    raise UserError(
        f"output: this machine cannot see {url}. Use an s3:// URL or a shared directory."
    )


def has_snapshot(store: Store, snapshot_id: str) -> bool:
    return any(map(store.exists, (get_snapshot_key(snapshot_id), _get_version_1_key(snapshot_id))))


def delete_unpinned_snapshot(store: Store, snapshot_id: str) -> None:
    """Delete the manifest unless it is pinned. `collect_garbage` then deletes its own chunks."""
    if is_pinned(store, snapshot_id):
        return
    content = store.read(key := get_snapshot_key(snapshot_id))
    store.delete(key if content is not None else _get_version_1_key(snapshot_id))
    if content and is_pinned(store, snapshot_id):  # by a job that has found it still stored
        store.write(key, content)


def collect_garbage(store: Store) -> None:
    """Delete the chunks that no stored or half-written snapshot needs.

    Raises:
        UserError: A manifest is corrupt or from a newer release. Nothing is deleted.
    """

    def list_referenced() -> set[str]:
        matches = map(MANIFEST_NAME_PATTERN.fullmatch, store.list_names("snapshots"))
        ids = [match[1] for match in matches if match]
        manifests = map_concurrently(lambda id_: _read_manifest(store, id_), ids)
        return {name for manifest in manifests if manifest for name in manifest.chunk_names}

    delete_unreferenced_chunks(store, list_referenced)


def is_pinned(store: Store, snapshot_id: str) -> bool:
    return store.exists(f"pins/{snapshot_id}")


def get_snapshot_key(snapshot_id: str) -> str:
    return f"snapshots/{snapshot_id}.json"


def _get_version_1_key(snapshot_id: str) -> str:
    return f"snapshots/{snapshot_id}.arrow"


def _read_manifest(store: Store, snapshot_id: str) -> Manifest | None:
    content = store.read(key := get_snapshot_key(snapshot_id))
    return None if content is None else SNAPSHOT_FORMAT.parse_metadata(content, store.get_url(key))


def _iter_array_groups(panel: Panel, chunks: list[range]) -> Iterator[dict[str, Any]]:
    """Yield the arrays other than the readings. Those that change together share a chunk."""
    filled_values = [get_filled_values(panel, steps.start) for steps in chunks]
    yield {
        "filled_values": np.concatenate(filled_values),
        "filled_offsets": np.cumsum([0, *map(len, filled_values)]),
        "weather": panel.weather.ravel(),
    }
    if graph := panel.graph:
        yield {f"graph/{field}": getattr(graph, field) for field in GRAPH_FIELDS}
    for index, covariate in enumerate(panel.covariates):
        yield {
            f"covariates/{index}/change_times": covariate.change_times,
            f"covariates/{index}/locations": pa.array(covariate.locations, pa.string()),
            f"covariates/{index}/table": covariate.table.ravel(),
        }


def _open_chunks(store: Store, manifest: Manifest, steps: slice) -> Panel:
    metadata, arrays = manifest.panel, Arrays()
    for name in manifest.array_chunks:
        arrays |= decode_arrays(read_chunk(store, name))
    names, lengths = zip(*manifest.time_chunks, strict=True)
    chunks = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))
    shape = sum(lengths), len(metadata.locations), len(metadata.channels)
    index_by_id = {id_: index for index, id_ in enumerate(metadata.locations)}

    def load_chunk(index: int) -> tuple[np.ndarray, np.ndarray]:
        filled_values = arrays["filled_values"][slice(*arrays["filled_offsets"][index : index + 2])]
        content = read_chunk(store, names[index])
        return decode_chunk(content, (lengths[index], *shape[1:]), index_by_id, filled_values)

    cache_key = compute_hash(SNAPSHOT_FORMAT.version, manifest)
    values, observed = map_readings(cache_key, shape, chunks, range(shape[0])[steps], load_chunk)
    return _build_panel(metadata, values, observed, arrays, steps)


def _open_version_1_file(path: str, steps: slice) -> Panel:
    file = pa.memory_map(path)
    header = pa.ipc.open_file(file).schema.metadata or {}
    fields, version = json.loads(header.get(b"panel", "{}")), header.get(b"format", b"")
    metadata = SNAPSHOT_FORMAT.validate_metadata(fields, version.decode(), path).panel
    arrays, shape = decode_arrays(file), (-1, len(metadata.locations), len(metadata.channels))
    values, observed = arrays["values"].reshape(shape), arrays["observed"].view(bool).reshape(shape)
    return _build_panel(metadata, values, observed, arrays, steps)


def _build_panel(
    metadata: PanelMetadata, values: np.ndarray, observed: np.ndarray, arrays: Arrays, steps: slice
) -> Panel:
    """Return the `steps` of a stored panel. `values` and `observed` have all of its steps."""
    location_count, timeline = len(metadata.locations), metadata.timeline
    graph = Graph.from_lists(location_count, metadata.graph) if metadata.graph else None
    if "graph/weights" in arrays:
        graph = Graph(location_count, *(arrays[f"graph/{name}"].copy() for name in GRAPH_FIELDS))
    covariates = []
    for index, spec in enumerate(metadata.covariates):
        times, ids, table = (
            arrays[f"covariates/{index}/{field}"]
            for field in ("change_times", "locations", "table")
        )
        covariates.append(Covariate(spec, times, tuple(ids), table.reshape(len(times) + 1, -1)))
    start = timeline.start + range(len(values))[steps].start * timeline.interval
    return Panel(
        values=values[steps],
        observed=observed[steps],
        weather=arrays["weather"].reshape(len(values), len(metadata.weather))[steps],
        timeline=replace(timeline, start=start),
        locations=metadata.locations,
        channels=metadata.channels,
        graph=graph,
        weather_names=metadata.weather,
        grid=Grid(*metadata.grid) if metadata.grid else None,
        simulated=metadata.simulated,
        coordinates=np.array(metadata.coordinates, float) if metadata.coordinates else None,
        groups=metadata.groups,
        covariates=tuple(covariates),
    )
