"""What all locations of a channel have in common: weather and holidays, or a faulty export."""

from datetime import timedelta
from typing import NamedTuple

import numpy as np

from stforecast.data.timeline import DAY
from stforecast.faults.blocks import Blocks, accumulate_evidence
from stforecast.faults.profile import compute_quantiles

NORMAL_FACTOR = 2  # a ratio between 1/2 and 2 is ordinary traffic
EXPORT_ERROR_FACTOR = 6
MAX_EXPORT_ERROR_SPREAD = 1.5  # between the quartiles of the locations' ratios
MAX_ABRUPT_DURATION = timedelta(hours=2)  # in a longer block, a storm begins abruptly too
MIN_EXPORT_LOCATIONS = 3  # two may be one road's directions, which close together
MIN_LOCATIONS = 5  # informative ones that must agree on an error, unless the network has fewer
QUANTILE_FRACTIONS = (0.2, 0.25, 0.4999999, 0.5000001, 0.75, 0.8)
SUMMARY_SIZE = 2 + len(QUANTILE_FRACTIONS)


class NetworkLevel(NamedTuple):
    """Arrays [blocks].

    Attributes:
        lower: The lower median of the locations' ratios to their references; 1 if it is
            unknown, or if it shows a fault.
        upper: The upper median. With two locations, one fault moves only one of the two.
        factor: The upper median, also where it is no traffic and `upper` is therefore 1.
        is_known: Whether at least two locations are informative.
        is_unusual: Whether the last known level is beyond NORMAL_FACTOR, or all locations read 0.
        is_export_error: Whether all locations changed abruptly by the same large factor.
        has_readings: Whether any location has a reading.
    """

    lower: np.ndarray
    upper: np.ndarray
    factor: np.ndarray
    is_known: np.ndarray
    is_unusual: np.ndarray
    is_export_error: np.ndarray
    has_readings: np.ndarray


def summarise_locations(ratios: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return [blocks, SUMMARY_SIZE] float32, of which each row depends on that block alone.

    Args:
        ratios: [blocks, N] of `means` to their references; NaN where that is uninformative.
        means: [blocks, N]; NaN without readings.
    """
    counts, maxima = (ratios == ratios).sum(1), np.fmax.reduce(np.abs(means), axis=1)
    quantiles = compute_quantiles(ratios.T, QUANTILE_FRACTIONS)
    return np.stack([counts.astype(np.float32), maxima, *quantiles], 1)


def compute_network_level(
    summaries: np.ndarray, blocks: Blocks, location_count: int
) -> NetworkLevel:
    """Combine the `summaries` of all blocks, which are results of `summarise_locations`."""
    counts, maxima, q20, q25, lower, upper, q75, q80 = summaries.T
    is_known = counts >= 2
    lower, upper = (np.where(is_known, median, 1) for median in (lower, upper))
    is_normal = is_known & (upper > 1 / NORMAL_FACTOR) & (lower < NORMAL_FACTOR)
    # After a long outage there is no reference, so no return to normal could be seen.
    has_ended = is_normal | ~_has_any_recently(is_known, blocks.count_blocks(DAY))

    def hold_until_ended(condition: np.ndarray) -> np.ndarray:
        return accumulate_evidence(condition, has_ended) > 0

    def is_abrupt(is_transition: np.ndarray) -> np.ndarray:
        """Weather and holidays take hours. An error takes one step, which may be mid-block."""
        return accumulate_evidence(is_transition, is_normal) <= (blocks.size > 1)

    is_low, is_high = upper < 1 / EXPORT_ERROR_FACTOR, lower > EXPORT_ERROR_FACTOR
    is_rescaled = (
        (is_low | is_high) & is_uniform(q25, q75) & is_abrupt(is_known & ~(is_low | is_high))
    )
    # A service that closes for a storm is 0 too, but stops at a quiet, uninformative hour.
    is_zero = is_known & (q75 == 0)
    is_zero &= is_abrupt(~is_zero) & (blocks.duration <= MAX_ABRUPT_DURATION)
    is_agreed = counts >= np.maximum.accumulate(counts).clip(max=MIN_LOCATIONS)
    is_simultaneous = hold_until_ended((is_rescaled | is_zero) & is_agreed)
    # If most locations are extreme while a fifth are normal, the majority shares a fault.
    is_divided = (is_low & (q80 > 1 / NORMAL_FACTOR)) | (is_high & (q20 < NORMAL_FACTOR))
    is_traffic = ~(is_simultaneous | hold_until_ended(is_divided & is_agreed))
    is_all_zero = (maxima == 0) & (location_count > 1)
    return NetworkLevel(
        lower=np.where(is_traffic, lower, 1),
        upper=np.where(is_traffic, upper, 1),
        factor=upper,
        is_known=is_known,
        is_unusual=is_traffic & (hold_until_ended(is_known & ~is_normal) | is_all_zero),
        is_export_error=is_simultaneous & (location_count >= MIN_EXPORT_LOCATIONS),
        has_readings=maxima == maxima,
    )


def is_uniform(q25: np.ndarray, q75: np.ndarray) -> np.ndarray:
    """Return whether the quartiles of the locations' ratios show one positive factor."""
    return (q75 > 0) & (q75 <= MAX_EXPORT_ERROR_SPREAD * q25)


def _has_any_recently(condition: np.ndarray, block_count: int) -> np.ndarray:
    return accumulate_evidence(~condition, condition) < block_count
