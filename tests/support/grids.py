"""Writers of HDF5 files in DeepST's layout."""

import h5py
import numpy as np


def format_slots(times, per_day=24, first=1):
    slots = (times - times.normalize()) // (np.timedelta64(86_400 // per_day, "s"))
    return [
        f"{day}{slot + first:02}" for day, slot in zip(times.strftime("%Y%m%d"), slots, strict=True)
    ]


def write_h5(path, dates, text=False, **datasets):
    with h5py.File(path, "w") as file:
        file["date"] = np.array(dates, h5py.string_dtype() if text else "S")
        file.update(datasets)
    return str(path)
