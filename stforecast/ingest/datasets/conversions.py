"""Conversions of published files to formats that the readers accept.

files.yaml names these functions. Each takes the paths of its inputs, and then the file to write.
"""

import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd

from stforecast.errors import InputFileError
from stforecast.ingest.names import build_index, format_names, normalise_location_id
from stforecast.ingest.readings.arrays import load_array
from stforecast.ingest.readings.hdf5 import read_hdf5
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.tables import open_table

CONVERSION_VERSION = 1  # increment it when a function's output changes, to invalidate the cache

SUBWAY_STEPS_PER_DAY, SUBWAY_OPEN_STEPS = 96, 72  # of 15 minutes; open from 05:00 to 23:00
LARGEST_INTERVAL = "15min"
LARGEST_COLUMNS = ("ID", "District", "ID2")  # ID2 is the index in the adjacency matrix
LARGEST_CHUNK_SIZE = 256  # sensors that are resampled at once


def extract_archive_member(archive_path: Path, output_file: BinaryIO) -> None:
    """Write the only member of a ZIP archive."""
    with zipfile.ZipFile(archive_path) as archive:
        (member,) = archive.namelist()
        shutil.copyfileobj(archive.open(member), output_file)


def convert_text_matrix(matrix_path: Path, output_file: BinaryIO) -> None:
    """Write space-separated numbers as npy."""
    np.save(output_file, np.loadtxt(matrix_path, np.float32))


def convert_subway_flows(inflow_path: Path, outflow_path: Path, output_file: BinaryIO) -> None:
    """Write [T, N, 2] as npy, from 05:00 on the first Monday, with NaN at night and at weekends.

    Each input has a row for each station, and a column for each open step of whole working weeks.
    """
    paths = inflow_path, outflow_path
    flows = np.stack([np.loadtxt(path, np.float32, delimiter=",").T for path in paths], -1)
    day_indices, slots = np.divmod(np.arange(len(flows)), SUBWAY_OPEN_STEPS)
    weeks, weekdays = np.divmod(day_indices, 5)
    steps = (7 * weeks + weekdays) * SUBWAY_STEPS_PER_DAY + slots
    values = np.full((steps[-1] + 1, *flows.shape[1:]), np.nan, np.float32)
    values[steps] = flows
    np.save(output_file, values)


def convert_largest_flows(
    flow_path: Path, metadata_path: Path, output_file: BinaryIO, districts: Sequence[int]
) -> None:
    """Write the rounded 15-minute means at the sensors of `districts`, as a wide Parquet table."""
    sensors, name = _read_largest_sensors(metadata_path), f"data.readings: {flow_path}"
    ids = sensors.index[sensors.isin(districts)]
    if ids.empty:
        raise InputFileError(
            name,
            f"{metadata_path} has no sensor in the districts {[*districts]}. Download it again.",
        )
    readings = read_hdf5(str(flow_path), name, DataSettings(readings=(str(flow_path),)))
    column_by_id = build_index(readings.locations)
    if absent_ids := [id_ for id_ in ids if id_ not in column_by_id]:
        raise InputFileError(
            name,
            f"{name} lacks the sensors {format_names(absent_ids, 3)}, which {metadata_path} lists. "
            "Download both files again.",
        )
    times = pd.DatetimeIndex(readings.timestamps.to_pandas(), name="time")
    means = []
    for start in range(0, len(ids), LARGEST_CHUNK_SIZE):
        chunk_ids = ids[start : start + LARGEST_CHUNK_SIZE]
        values = readings.values[:, [column_by_id[id_] for id_ in chunk_ids], 0]
        frame = pd.DataFrame(values, times, chunk_ids, dtype=float)
        means.append(frame.resample(LARGEST_INTERVAL).mean().round().astype(np.float32))
    del readings
    pd.concat(means, axis=1).to_parquet(output_file)


def convert_largest_graph(matrix_path: Path, metadata_path: Path, output_file: BinaryIO) -> None:
    """Write the weights as a Parquet edge list by id, from which each region reads its part."""
    ids, name = _read_largest_sensors(metadata_path).index, f"data.graph: {matrix_path}"
    weights = load_array(str(matrix_path), name)
    if weights.shape != (len(ids), len(ids)):
        raise InputFileError(
            name,
            f"{name} has the shape {weights.shape}, but {metadata_path} lists {len(ids)} sensors. "
            "Download both files again.",
        )
    rows, columns = weights.nonzero()
    edges = {"from": ids[rows], "to": ids[columns], "weight": weights[rows, columns]}
    pd.DataFrame(edges).to_parquet(output_file)


def _read_largest_sensors(metadata_path: Path) -> pd.Series:
    """Return each sensor's district by its id, in the order of the adjacency matrix."""
    name = f"data.locations: {metadata_path}"
    table = open_table(str(metadata_path), name, DataSettings(readings=(str(metadata_path),)))
    if absent := [column for column in LARGEST_COLUMNS if column not in table.header]:
        raise InputFileError(name, f"{name} lacks the column {absent[0]}. Download it again.")
    id_column, *numeric_columns = map(table.header.index, LARGEST_COLUMNS)
    (ids,), numbers = table.read_columns([id_column], numeric_columns)
    districts, matrix_indices = numbers.T
    sensors = pd.Series(districts, ids.map_values(normalise_location_id))
    return sensors.iloc[matrix_indices.argsort()]
