"""HDF5 in DeepST's layout (TaxiBJ, BikeNYC, TaxiNYC) and in pandas' (METR-LA, PEMS-BAY).

It is read with h5py, since PyTables, which pandas uses, unpickles parts of a file.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from zoneinfo import available_timezones

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa

from stforecast.data.grid import Grid
from stforecast.data.panel import allocate_file_backed, iter_row_slices
from stforecast.data.timeline import DAY, SECONDS_PER_DAY
from stforecast.errors import InputFileError
from stforecast.ingest.limits import MAX_SMALL_VALUE_COUNT, MAX_VALUE_COUNT, validate_size
from stforecast.ingest.names import build_index, format_names, normalise_location_id
from stforecast.ingest.readings.base import Readings, resolve_channel_names
from stforecast.ingest.settings import DataSettings
from stforecast.ingest.times.clock import SLOT_COUNTS
from stforecast.ingest.times.parsing import format_timestamps
from stforecast.storage import open_file

READ_VALUE_COUNT = 2**23  # per read: more than a typical compressed chunk


def read_hdf5(file: str, name: str, settings: DataSettings) -> Readings:
    with open_hdf5(file, name) as hdf5_file:
        if "data" in hdf5_file and "date" in hdf5_file:
            return _read_grid(hdf5_file, name, settings)
        frames = [
            group
            for group in hdf5_file.values()
            if isinstance(group, h5py.Group) and "axis1" in group
        ]
        if len(frames) != 1:
            raise InputFileError(
                name,
                f"{name} holds {format_names(list(hdf5_file))}. "
                "It must hold `data` and `date`, as DeepST's "
                "files do, or one pandas frame in the default (fixed) format.",
            )
        return _read_frame(frames[0], name, settings)


@contextmanager
def open_hdf5(file: str, name: str) -> Iterator[h5py.File]:
    with open_file(file) as stream:
        try:
            with h5py.File(stream) as hdf5_file:
                yield hdf5_file
        except (OSError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputFileError(
                name, f"{name} is not a valid HDF5 file of numbers ({error})."
            ) from error


def read_dataset(group: h5py.Group, key: str, name: str) -> np.ndarray:
    return _open_dataset(group, key, name, MAX_SMALL_VALUE_COUNT)[()]


def _open_dataset(
    group: h5py.Group, key: str, name: str, limit: int = MAX_VALUE_COUNT
) -> h5py.Dataset:
    """Open a dataset. Reject references to other files, whose content would reach `output`."""
    link = group.get(key, getlink=True)
    if isinstance(link, h5py.ExternalLink) or group[key].external or group[key].is_virtual:
        raise InputFileError(name, f"{name} keeps `{key}` in another file. Save it as one file.")
    validate_size(group[key].shape, name, key, limit)
    return group[key]


def read_slot_timestamps(
    hdf5_file: h5py.File, name: str, settings: DataSettings | None = None
) -> pa.Array:
    """Parse the dataset `date`: YYYYMMDD and the slot of the day, counted from 0 or from 1."""
    texts = pd.Series(_decode_strings(read_dataset(hdf5_file, "date", name)), dtype=object)
    days = pd.to_datetime(texts.str[:8], format="%Y%m%d", errors="coerce")
    slots = pd.to_numeric(texts.str[8:].where(texts.str[8:].str.fullmatch(r"\d{1,4}")))
    if len(invalid_rows := np.flatnonzero(days.isna() | slots.isna())):
        raise InputFileError(
            name,
            f"{name}, row {invalid_rows[0]}, has the date {texts[invalid_rows[0]]!r}. "
            "Write YYYYMMDD and a slot.",
        )
    slots -= int(slots.min() > 0)
    slots_per_day = min((count for count in SLOT_COUNTS if count > slots.max()), default=0)
    if settings and settings.interval and not settings.aggregate:
        slots_per_day = DAY // settings.interval
    # Complete days determine the slot count: the last slot is then in use, and none beyond it.
    has_complete_days = days.nunique() > 2
    is_certain = slots.max() == slots_per_day - 1 or (
        settings and settings.interval and not has_complete_days
    )
    if slots.max() >= slots_per_day or not (is_certain or slots.max() >= 0.75 * slots_per_day):
        row = int(slots.argmax())
        raise InputFileError(
            name,
            f"{name}, row {row}, has the highest slot of any day ({texts[row]}), "
            "which does not "
            f"fit {slots_per_day or 'a usual number of'} slots a day. "
            "Check that row and data.interval.",
        )
    seconds = (slots * (SECONDS_PER_DAY // slots_per_day)).to_numpy("timedelta64[s]")
    return format_timestamps(days.to_numpy("datetime64[s]") + seconds)


def _read_grid(hdf5_file: h5py.File, name: str, settings: DataSettings) -> Readings:
    frames, timestamps = (
        _open_dataset(hdf5_file, "data", name),
        read_slot_timestamps(hdf5_file, name, settings),
    )
    if frames.ndim != 4 or not frames.size or len(frames) != len(timestamps):
        raise InputFileError(
            name,
            f"{name} has {len(timestamps)} dates, and data of shape {frames.shape}. That must be "
            "(dates, channels, rows, columns).",
        )
    step_count, channel_count, *grid_shape = frames.shape
    values = allocate_file_backed((step_count, grid_shape[0] * grid_shape[1], channel_count))
    for rows in iter_row_slices(values, READ_VALUE_COUNT):
        values[rows] = frames[rows].reshape(-1, channel_count, values.shape[1]).transpose(0, 2, 1)
        values[rows][values[rows] < 0] = np.nan  # a negative flow marks a sensor error
    channels = resolve_channel_names(
        channel_count, settings, name, ("inflow", "outflow") if channel_count == 2 else None
    )
    grid = Grid(*grid_shape)
    return Readings(
        name,
        timestamps,
        np.arange(step_count),
        grid.list_cell_ids(),
        None,
        channels,
        values,
        grid=grid,
    )


def _read_frame(frame: h5py.Group, name: str, settings: DataSettings) -> Readings:
    """Read a pandas frame: a column for each location, in blocks by dtype; times in `axis1`."""
    index_attributes = frame["axis1"].attrs
    (kind,) = _decode_strings(np.array([index_attributes.get("kind", "")]))
    if not (kind_match := re.fullmatch(r"datetime64(?:\[(\w+)\])?", kind)):
        raise InputFileError(
            name, f"{name} holds a frame without a DatetimeIndex. Index it by time."
        )
    times = pa.array(
        read_dataset(frame, "axis1", name).astype(f"datetime64[{kind_match[1] or 'ns'}]")
    )
    zone = None
    if (
        "tz" in index_attributes
    ):  # the times are UTC; the zone is its name, or a pickle that holds its name
        words = re.findall(
            r"[A-Z]\w+(?:/[\w+-]+)+", _decode_strings(np.array([index_attributes["tz"]]))[0]
        )
        zone = next(iter(available_timezones().intersection(words)), None)
        times = times.cast(pa.timestamp(times.type.unit, "UTC"))

    locations = [
        normalise_location_id(text) for text in _decode_strings(read_dataset(frame, "axis0", name))
    ]
    index_by_id = build_index(locations)
    if len(index_by_id) < len(locations):
        raise ValueError("two columns have one id")
    validate_size((len(times), len(locations)), name)
    values = allocate_file_backed((len(times), len(locations), 1))
    for block in range(frame.attrs["nblocks"]):
        items = _decode_strings(read_dataset(frame, f"block{block}_items", name))
        columns = np.array([index_by_id[normalise_location_id(item)] for item in items])
        cells = _open_dataset(frame, f"block{block}_values", name)
        if cells.shape != (len(times), len(columns)):
            raise ValueError(f"block {block} has the shape {cells.shape}")
        for part in iter_row_slices(values, READ_VALUE_COUNT):
            for row, block_row in zip(
                values[part, :, 0], cells[part].astype(np.float32), strict=True
            ):
                row[columns] = block_row
    channels, rows = resolve_channel_names(1, settings, name), np.arange(len(times))
    return Readings(
        name, format_timestamps(times), rows, (*locations,), None, channels, values, timezone=zone
    )


def _decode_strings(array: np.ndarray) -> list[str]:
    cells = array.ravel().tolist()
    return [
        (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
        for cell in cells
    ]
