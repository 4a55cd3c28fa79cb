"""A flag for each reading of a panel."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from stforecast.data.changes import find_changed_steps, shift_rows
from stforecast.data.memoisation import memoise
from stforecast.data.panel import Panel, allocate_file_backed, iter_row_slices
from stforecast.errors import UserError
from stforecast.faults.blocks import WEEKLY_LAGS, Blocks
from stforecast.faults.channel_detector import ChannelDetector
from stforecast.faults.network import NetworkLevel
from stforecast.faults.profile import SensorProfile
from stforecast.faults.rules import Flag
from stforecast.faults.settings import ALL_LOCATIONS, FaultSettings
from stforecast.faults.withholding import withhold_readings
from stforecast.settings import compute_hash


@dataclass(frozen=True)
class Faults:
    """The result of `detect_faults`.

    Attributes:
        panel: The raw readings.
        flags: [T, N, C], a Flag for each step.
        blocks: The blocks of `expected` and `networks`.
        expected: [blocks, N, C], each block's reference; NaN if there is none.
        networks: For each channel.
    """

    panel: Panel
    flags: np.ndarray
    blocks: Blocks
    expected: np.ndarray
    networks: list[NetworkLevel]

    def count_withheld(self) -> dict[str, int]:
        """Return the number of withheld readings of each kind that occurs."""
        counts = np.zeros(len(Flag), int)
        for steps in iter_row_slices(self.flags):
            flags = self.flags[steps]
            is_withheld = (flags >= Flag.SPIKE) & self.panel.observed[steps]
            counts += np.bincount(flags[is_withheld], minlength=len(Flag))
        return {flag.name.lower(): int(counts[flag]) for flag in Flag if counts[flag]}

    def validate_export(self) -> None:
        """Raise UserError if the latest readings of a whole channel are withheld as an error."""
        for channel, network in enumerate(self.networks):
            errors = network.is_export_error[: self.blocks.completed[-1] + 1]
            is_withheld = (self.flags[-1, :, channel] >= Flag.LEVEL_SHIFT).mean() > 0.5
            if len(errors) and errors[-1] and is_withheld:
                first = len(errors) - int(np.argmin(errors[::-1]))
                (start,) = self.panel.timeline.get_timestamps(self.blocks.starts[first : first + 1])
                factor = float(network.factor[first])
                raise create_export_error(self.panel.channels[channel], factor, start)

    def withhold(self, test_start: int | None = None) -> Panel:
        return withhold_readings(self.panel, self.flags, test_start)


def create_export_error(channel: str, factor: float, start: datetime) -> UserError:
    level = f"{factor:.3g} times their usual level" if factor else "0"
    return UserError(
        f"The export is wrong: from {start}, the readings of {channel} at nearly all locations are "
        f"{level}. Correct it, or if that is real, set "
        f"faults.accept: {{'{ALL_LOCATIONS}': {start:%Y-%m-%d}}}."
    )


def get_history_duration(settings: FaultSettings) -> timedelta:
    """Return how far back the readings must reach to determine the latest flags."""
    return (timedelta(days=WEEKLY_LAGS[-1] + 1) + settings.accept_after) * settings.enabled


def detect_faults(panel: Panel, profile: SensorProfile, settings: FaultSettings) -> Faults:
    """Flag the readings of `panel`. A flag depends on `profile`, and on no later reading."""
    key = compute_hash(
        settings,
        profile.compute_hash(),
        [covariate.content_hash for covariate in panel.covariates],
    )
    clock = panel.timeline.start, panel.timeline.interval, panel.timeline.timezone

    def detect_from_scratch() -> tuple[np.ndarray, Blocks, np.ndarray, list[NetworkLevel]]:
        faults = FaultDetector().detect_faults(panel, profile, settings)
        return faults.flags, faults.blocks, faults.expected, faults.networks  # without the panel

    result = memoise(panel, "faults", (key, clock, panel.locations), detect_from_scratch)
    return Faults(panel, *result)


class FaultDetector:
    """Detects faults in a sequence of panels, such as a window that moves forward in time.

    Each result is that of a new detector. Only what depends on a changed step is computed again.
    """

    def __init__(self) -> None:
        self._key: object = None
        self._previous: Faults | None = None
        self._channels: list[ChannelDetector] = []

    def detect_faults(
        self, panel: Panel, profile: SensorProfile, settings: FaultSettings
    ) -> Faults:
        """Flag the readings of `panel`, which must not be modified before the next call."""
        timeline, blocks = panel.timeline, Blocks(panel.timeline, len(panel))
        phase = (timeline.start - datetime.min) % timeline.interval
        clock = phase, timeline.interval, timeline.timezone
        key = settings, profile.compute_hash(), clock, panel.locations
        previous, self._previous = self._previous, None  # an exception leaves no partial update
        if previous and key == self._key and previous.panel.timeline.start <= timeline.start:
            is_changed = find_changed_steps(panel, previous.panel)
            step_shift = timeline.steps_since_epoch - previous.panel.timeline.steps_since_epoch
            block_shift = blocks.block_offset - previous.blocks.block_offset
            flags = shift_rows(previous.flags, step_shift, len(panel))
            expected = shift_rows(previous.expected, block_shift, len(blocks.starts))
        else:
            is_changed = np.ones(len(panel), bool)
            flags = allocate_file_backed(panel.values.shape, np.uint8)
            expected = allocate_file_backed((len(blocks.starts), *flags.shape[1:]))
            expected.fill(np.nan)
            self._channels = [
                ChannelDetector(channel, profile, settings)
                for channel in range(len(panel.channels) if settings.enabled else 0)
            ]
        networks = [
            detector.update_flags(panel, blocks, is_changed, flags[..., c], expected[..., c])
            for c, detector in enumerate(self._channels)
        ]
        flags.flags.writeable = False
        self._key, self._previous = key, Faults(panel, flags, blocks, expected, networks)
        return self._previous
