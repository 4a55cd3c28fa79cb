"""The rules that assign each location a state in each block, from that block and earlier ones."""

from datetime import timedelta
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from stforecast.faults.blocks import Blocks, Reference, find_sustained
from stforecast.faults.network import NORMAL_FACTOR, NetworkLevel
from stforecast.faults.profile import SensorProfile

RISE_FACTOR = 4  # of a faulty level to its reference, and of a spike to the peak
DROP_FACTOR = 7  # larger, because diversions and closures of lanes are common
MIN_COUNT = 10  # expected in a block, in units of the resolution, for a ratio to be informative
MIN_RISE_DURATION = timedelta(hours=3)
MIN_DROP_DURATION = timedelta(hours=6)  # longer than a jam that is this deep
MIN_MISSING_DURATION = timedelta(hours=6)
MIN_STUCK_DURATION = timedelta(hours=3)
MIN_STUCK_EVIDENCE = 24  # about the negative log probability of the repeats
MAX_CONSTANT_DURATION, MAX_CONSTANT_BLOCKS = timedelta(days=1), 8  # of a value other than 0


class Flag(IntEnum):
    """The lower-case names are the alerts' kinds."""

    NONE = 0
    UNUSUAL_TRAFFIC = 1
    NEW_LEVEL = 2  # an accepted level shift, which is not yet the location's reference
    MISSING = 3
    SPIKE = 4  # from here on, a reading is withheld
    LEVEL_SHIFT = 5
    STUCK = 6
    INVALID = 7


class BlockStatistics(NamedTuple):
    """Of the valid readings, [blocks, N]."""

    means: np.ndarray  # NaN without a reading
    change_counts: np.ndarray  # of readings that differ from the previous one; NaN likewise
    reference: Reference  # of `means`
    expected_changes: np.ndarray  # the lower reference of `change_counts`


class Evidence(NamedTuple):
    """What each block shows by itself, [blocks, N]. All arrays but the last are bool.

    An ordinary block is false or 0 in all of them. It resets every rule, and gets Flag.NONE.
    """

    is_faulty_drop: np.ndarray
    is_unusual_drop: np.ndarray
    may_be_low: np.ndarray  # it shows no recovery from a drop
    is_faulty_rise: np.ndarray
    is_unusual_rise: np.ndarray
    may_be_high: np.ndarray
    is_constant: np.ndarray
    may_be_constant: np.ndarray
    is_zero: np.ndarray
    is_overdue: np.ndarray
    is_empty: np.ndarray
    is_export_error: np.ndarray
    has_export_error_readings: np.ndarray  # in that block, at any location
    missed_changes: np.ndarray  # the changes that earlier weeks had, if the block is constant

    def find_suspects(self) -> np.ndarray:
        """Return where a block counts towards a Flag. The other fields only prevent resets."""
        is_shift = self.is_faulty_drop | self.is_unusual_drop
        is_shift |= self.is_faulty_rise | self.is_unusual_rise
        return is_shift | self.is_constant | self.is_overdue | self.has_export_error_readings

    def encode(self) -> np.ndarray:
        """Return one uint32 for each block and location: a bit for each condition, and a count."""
        *conditions, missed_changes = self
        bits = np.zeros(missed_changes.shape, np.uint16)
        for index, condition in enumerate(conditions):
            bits |= condition * np.uint16(1 << index)
        return missed_changes.astype(np.uint32) << 16 | bits

    @classmethod
    def decode(cls, codes: np.ndarray) -> "Evidence":
        bits = codes.astype(np.uint16)
        conditions = (bits & (1 << index) != 0 for index in range(len(cls._fields) - 1))
        return cls._make([*conditions, (codes >> 16).astype(np.float32)])


def collect_evidence(
    statistics: BlockStatistics, blocks: Blocks, profile: SensorProfile, network: NetworkLevel
) -> Evidence:
    """Apply the thresholds of the rules. `statistics` and `network` have any, but equal, blocks."""
    means, change_counts, (lower, upper), expected_changes = statistics
    # A change that the whole network shares is traffic, so it moves the reference.
    lower = np.where(profile.is_signed, np.nan, lower * network.upper.clip(max=1)[:, None])
    upper = np.where(profile.is_signed, np.nan, upper * network.lower.clip(min=1)[:, None])
    unit = profile.resolution / blocks.size  # the mean of a block with a count of 1
    is_ordinary, has_readings = ~network.is_unusual[:, None], network.has_readings[:, None]

    def find_drops(factor: float, min_count: float) -> np.ndarray:
        return (means < lower / factor) & (lower >= min_count * unit) & is_ordinary

    def find_rises(factor: float) -> np.ndarray:
        return (means > factor * upper + MIN_COUNT * unit) & (means > 1.5 * profile.peak)

    # Zero times any factor is zero, so a busy location's quiet hours show no recovery.
    is_informative = (upper >= MIN_COUNT * unit) | (profile.peak < 3 * MIN_COUNT * unit)
    is_constant, is_zero, is_empty = change_counts == 0, means == 0, means != means
    is_suspect = is_constant & (is_ordinary | ~is_zero) & (expected_changes > 0)
    return Evidence(
        is_faulty_drop=find_drops(DROP_FACTOR, MIN_COUNT),
        is_unusual_drop=find_drops(NORMAL_FACTOR, 3 * MIN_COUNT),
        may_be_low=~((means >= lower / NORMAL_FACTOR) & (means >= 3 * unit)),
        is_faulty_rise=find_rises(RISE_FACTOR),
        is_unusual_rise=find_rises(NORMAL_FACTOR),
        may_be_high=~((means <= NORMAL_FACTOR * upper) & is_informative),
        is_constant=is_constant,
        may_be_constant=~(change_counts > 0),
        is_zero=is_zero,
        is_overdue=is_empty & has_readings & (upper == upper),
        is_empty=is_empty,
        is_export_error=network.is_export_error[:, None],
        has_export_error_readings=network.is_export_error[:, None] & has_readings,
        missed_changes=np.where(is_suspect, expected_changes, 0),
    )


def classify_blocks(evidence: Evidence, blocks: Blocks, repeat_rate: np.ndarray) -> np.ndarray:
    """Return a Flag for each of all blocks, and any locations. A later rule overrides an earlier.

    `repeat_rate` [N] is that of the SensorProfile.
    """

    def find_shifts(is_drop: np.ndarray, is_rise: np.ndarray) -> np.ndarray:
        drop_count, rise_count = map(blocks.count_blocks, (MIN_DROP_DURATION, MIN_RISE_DURATION))
        has_dropped = find_sustained(is_drop, ~evidence.may_be_low, drop_count)
        return has_dropped | find_sustained(is_rise, ~evidence.may_be_high, rise_count)

    is_shifted = find_shifts(evidence.is_faulty_drop, evidence.is_faulty_rise)
    is_constant, has_changes = evidence.is_constant, ~evidence.may_be_constant
    improbability = evidence.missed_changes * -np.log(repeat_rate.clip(np.exp(-3), np.exp(-1)))
    is_stuck = is_shifted | find_sustained(improbability, has_changes, MIN_STUCK_EVIDENCE)
    is_stuck &= find_sustained(is_constant, has_changes, blocks.count_blocks(MIN_STUCK_DURATION))
    max_constant_count = max(blocks.count_blocks(MAX_CONSTANT_DURATION), MAX_CONSTANT_BLOCKS)
    is_frozen = find_sustained(is_constant, has_changes, max_constant_count)
    is_stuck |= is_frozen & ~evidence.is_zero & (repeat_rate < 0.5)

    flags = np.zeros(is_stuck.shape, np.uint8)
    flags[find_shifts(evidence.is_unusual_drop, evidence.is_unusual_rise)] = Flag.UNUSUAL_TRAFFIC
    flags[is_shifted | evidence.has_export_error_readings] = Flag.LEVEL_SHIFT
    flags[is_stuck] = Flag.STUCK
    missing_count = blocks.count_blocks(MIN_MISSING_DURATION)
    flags[find_sustained(evidence.is_overdue, ~evidence.is_empty, missing_count)] = Flag.MISSING
    return flags


def find_lasting_levels(flags: np.ndarray, evidence: Evidence, max_count: int) -> np.ndarray:
    """Return where a fault has outlasted `max_count` blocks, and may be traffic.

    The only constant that may be traffic is 0, and an export error never is.
    """
    is_lasting = find_sustained(flags >= Flag.LEVEL_SHIFT, flags < Flag.MISSING, max_count + 1)
    may_be_traffic = (flags == Flag.LEVEL_SHIFT) | evidence.is_zero | evidence.is_empty
    return is_lasting & may_be_traffic & ~evidence.is_export_error
