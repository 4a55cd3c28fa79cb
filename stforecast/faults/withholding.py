"""A panel without its faulty readings."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from stforecast.data.memoisation import enable_memoisation, memoise
from stforecast.data.panel import Panel, allocate_file_backed, iter_row_slices
from stforecast.faults.profile import SensorProfile
from stforecast.faults.rules import Flag
from stforecast.faults.settings import FaultSettings


def withhold_readings(raw: Panel, flags: np.ndarray, test_start: int | None = None) -> Panel:
    """Return the panel with its faulty readings missing. Its arrays may be read-only.

    Args:
        raw: The readings.
        flags: [T, N, C]. They must not be modified afterwards.
        test_start: From this step on, only invalid readings are missing. So a test score has
            the inputs and targets of a published protocol, and detection cannot improve it.
    """

    def find_withheld(steps: slice) -> np.ndarray:
        is_withheld = flags[steps] >= np.uint8(Flag.SPIKE)
        if test_start is not None:
            rows = slice(max(0, test_start - steps.start), None)
            is_withheld[rows] = flags[steps][rows] >= np.uint8(Flag.INVALID)
        return is_withheld

    # The result refers to `flags`, so that no other array gets their address while it is stored.
    _, readings = memoise(
        raw,
        "withheld",
        (flags.ctypes.data, test_start),
        lambda: (flags, _remove_readings(raw, find_withheld)),
    )
    return replace(raw, **readings)


def withhold_invalid(raw: Panel, profile: SensorProfile, settings: FaultSettings) -> Panel:
    """Return the result of `withhold_readings` with a `test_start` of 0, without any detection."""
    if not settings.enabled:
        return raw

    def find_invalid(steps: slice) -> np.ndarray:
        return raw.observed[steps] & profile.find_invalid(raw.values[steps])

    key = profile.compute_hash()
    readings = memoise(raw, "withheld", key, lambda: _remove_readings(raw, find_invalid))
    return replace(raw, **readings)


def _remove_readings(raw: Panel, find_withheld: Callable[[slice], np.ndarray]) -> dict[str, Any]:
    """Return the fields of `raw` that change. `find_withheld` gives [steps, N, C]."""
    chunks = list(iter_row_slices(raw.values, max(2**16, 32 * raw.values[:1].size)))
    if not any(find_withheld(steps).any() for steps in chunks):
        return {}
    values, observed = (
        allocate_file_backed(x.shape, x.dtype, is_zeroed=False) for x in (raw.values, raw.observed)
    )
    latest = np.full(values.shape[1:], np.nan, values.dtype)
    for steps in chunks:
        is_withheld = find_withheld(steps)
        values[steps], observed[steps] = raw.values[steps], raw.observed[steps] & ~is_withheld
        # The other series are forward-filled already.
        is_affected = is_withheld.any(0) | (~observed[steps][0] & (values[steps][0] != latest))
        if is_affected.any():
            series = np.concatenate([latest[None, is_affected], values[steps][:, is_affected]])
            rows = observed[steps][:, is_affected] * np.arange(1, len(series))[:, None]
            values[steps][:, is_affected] = np.take_along_axis(
                series, np.maximum.accumulate(rows), 0
            )
        latest = values[steps][-1]
    enable_memoisation(replace(raw, values=values, observed=observed))
    return {"values": values, "observed": observed}
