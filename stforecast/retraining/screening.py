"""Fault detection on a night's input: its alerts, and rejecting a wrong export."""

from contextlib import suppress

import numpy as np
import pandas as pd

from stforecast.config import Config
from stforecast.data.panel import Panel
from stforecast.data.splits import SplitSettings
from stforecast.errors import UserError
from stforecast.faults.blocks import WEEKLY_LAGS
from stforecast.faults.detection import Faults, detect_faults
from stforecast.faults.episodes import POINT_ALERT_DURATION, build_alerts
from stforecast.faults.profile import SensorProfile
from stforecast.forecasting.alignment import align_to_bundle
from stforecast.forecasting.bundle import Bundle
from stforecast.forecasting.history import validate_scale
from stforecast.ingest import IngestedData
from stforecast.retraining.alerts import store_alerts
from stforecast.storage import Store


def compute_night_split(config: Config, panel: Panel) -> SplitSettings:
    """Return the spans for `panel`, whose faulty readings are withheld."""
    (validation, gate), interval = _count_held_out_steps(config, panel), panel.timeline.interval
    return SplitSettings(validation=validation * interval, test=gate * interval)


def _count_held_out_steps(config: Config, panel: Panel) -> tuple[int, int]:
    """Return the lengths of the validation and gate spans.

    Each has at least two horizons of observed steps, so it extends across an outage.
    """
    interval, observed_steps = panel.timeline.interval, panel.find_observed_steps()
    spans = (config.nightly.gate, config.nightly.validation)
    if not len(observed_steps):
        raise UserError("Every reading is invalid. See `stforecast ingest`, and correct the data.")
    counts = np.cumsum([max(span // interval, 2 * config.horizon) for span in spans])
    gate, total = (len(panel) - observed_steps[-counts.clip(max=len(observed_steps))]).tolist()
    return max(total - gate, 1), gate


def detect_input_faults(config: Config, panel: Panel) -> Faults:
    """Flag `panel` with a profile of a night's training span, or of half if that is longer."""
    training_steps = len(panel) - sum(_count_held_out_steps(config, panel))
    training = panel.slice_before_step(max(training_steps, len(panel) // 2 + 1))
    return detect_faults(panel, SensorProfile.from_panel(training), config.faults)


def validate_export(
    config: Config, data: IngestedData, faults: Faults, bundle: Bundle | None
) -> None:
    """Raise UserError if the latest readings, or all since `bundle` was trained, are wrong."""
    faults.validate_export()
    aligned = None
    with suppress(UserError):  # the gate reports a model that does not match the data
        aligned = bundle and align_to_bundle(data, bundle)[0]
    if bundle and aligned:
        validate_scale(bundle, aligned, config.faults)


def record_alerts(store: Store, name: str, faults: Faults, previous_end: str | None) -> None:
    """Update the `alerts` table.

    Args:
        store: The output.
        name: The config's name.
        faults: Of the latest data.
        previous_end: The end of the data from which the table was last updated, if it is known.
    """
    timeline = faults.panel.timeline
    since, warm_up_end = timeline.get_timestamps(np.r_[0, WEEKLY_LAGS[-1] * timeline.slots_per_day])
    if previous_end:  # an earlier night had complete references for the first weeks
        since = min(
            warm_up_end,
            pd.Timestamp(previous_end) - POINT_ALERT_DURATION,
            key=pd.Timestamp.timestamp,
        )
    store_alerts(store, name, build_alerts(faults), since)
