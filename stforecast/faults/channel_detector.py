"""The passes of fault detection over one channel, each limited to the inputs that have changed.

Passes over readings take chunks of steps, which are contiguous. Only the classification, which
reads a value for each block, takes chunks of locations.
"""

from collections.abc import Iterator

import numpy as np

from stforecast.data.changes import find_changed_rows, iter_runs, shift_rows
from stforecast.data.panel import Panel, iter_row_slices
from stforecast.faults.blocks import Blocks, Reference
from stforecast.faults.network import (
    SUMMARY_SIZE,
    NetworkLevel,
    compute_network_level,
    summarise_locations,
)
from stforecast.faults.profile import SensorProfile
from stforecast.faults.rules import (
    MIN_COUNT,
    RISE_FACTOR,
    BlockStatistics,
    Evidence,
    Flag,
    classify_blocks,
    collect_evidence,
    find_lasting_levels,
)
from stforecast.faults.settings import FaultSettings

CHUNK_VALUES = 2**18


class ChannelDetector:
    """Keeps tables with a row for each block. At first they are empty, so all rows are computed."""

    _panel: Panel
    _blocks: Blocks

    def __init__(self, channel: int, profile: SensorProfile, settings: FaultSettings) -> None:
        self._channel, self._settings = channel, settings
        self._profile = profile.select((slice(None), channel))
        shape = 0, len(profile.peak)
        self._means, self._change_counts, self._lower, self._upper = np.empty((4, *shape), "f")
        self._summaries = np.empty((0, SUMMARY_SIZE), np.float32)
        self._levels = np.empty((0, len(NetworkLevel._fields)), np.float32)
        self._evidence = np.empty(shape, np.uint32)  # results of `Evidence.encode`
        self._states = np.empty(shape, np.uint8)  # a Flag

    def update_flags(
        self,
        panel: Panel,
        blocks: Blocks,
        is_step_changed: np.ndarray,
        flags: np.ndarray,
        expected: np.ndarray,
    ) -> NetworkLevel:
        """Update `flags` [T, N] and `expected` [blocks, N], which have the previous results.

        Args:
            panel: It starts no earlier than the previous one.
            blocks: Of `panel`.
            is_step_changed: [T], as from `find_changed_steps`. In the first call, all are true.
            flags: Aligned to `panel`.
            expected: Aligned to `blocks`.
        """
        previous_blocks = self._blocks if len(self._means) else blocks
        self._panel, self._blocks = panel, blocks
        is_location_changed = self._shift_tables(blocks.block_offset - previous_blocks.block_offset)
        is_changed = np.zeros(len(blocks.starts), bool)
        is_changed[blocks.of_steps[is_step_changed]] = True
        is_changed[blocks.of_steps[1:][is_step_changed[:-1]]] = True  # it may be a repeat
        run_length = next(iter_row_slices(self._means, CHUNK_VALUES // blocks.size)).stop
        for run in iter_runs(is_changed, run_length):
            self._update_statistics(run)

        is_changed |= blocks.find_changed_references(previous_blocks, is_changed)
        for rows in _iter_indices(is_changed, self._means):
            self._update_references(rows, expected)

        network = compute_network_level(self._summaries, blocks, len(panel.locations))
        levels = np.stack(network, 1, dtype=np.float32)
        has_new_level, self._levels = find_changed_rows(levels, self._levels), levels
        for rows in _iter_indices(is_changed | has_new_level, self._means):
            is_location_changed |= self._update_evidence(rows, network)

        is_suspect = Evidence.decode(np.bitwise_or.reduce(self._evidence)).find_suspects()
        is_location_changed &= is_suspect | self._states.any(0)  # the others stay Flag.NONE
        for locations in _iter_indices(is_location_changed, self._means.T):
            has_new_state = self._update_states(locations)
            is_changed |= has_new_state | np.r_[False, has_new_state[:-1]]
        for run in iter_runs(is_changed, run_length):
            self._flag_steps(run, flags)
        return network

    def _shift_tables(self, shift: int) -> np.ndarray:
        """Drop the first `shift` blocks, and return [N]: whether they had any evidence.

        Added blocks are 0, which is the evidence and the state of an ordinary block.
        """
        had_evidence, row_count = self._evidence[:shift].any(0), len(self._blocks.starts)
        for name, table in vars(self).items():
            if isinstance(table, np.ndarray) and (shift or len(table) != row_count):
                setattr(self, name, shift_rows(table, shift, row_count))
        return had_evidence

    def _read_steps(self, steps: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the values [steps, N], where they are invalid, and where they may be evidence."""
        panel = self._panel
        values, observed = (x[steps, :, self._channel] for x in (panel.values, panel.observed))
        # A reading during an announced event is neither evidence of a fault nor a reference.
        is_ordinary = observed & ~panel.find_announced(np.r_[steps])
        return values, observed & self._profile.find_invalid(values), is_ordinary

    def _update_statistics(self, rows: slice) -> None:
        """Summarise the valid readings in the blocks `rows`."""
        blocks, steps = self._blocks, self._blocks.get_steps(rows)
        values, is_invalid, is_ordinary = self._read_steps(steps)
        is_valid = is_ordinary & ~is_invalid
        has_changed = is_valid.copy()
        has_changed[1:] &= values[1:] != values[:-1]
        if steps.start:
            has_changed[0] &= values[0] != self._panel.values[steps.start - 1, :, self._channel]
        counts = blocks.sum_steps(is_valid, rows)
        counts[counts == 0] = np.nan
        self._means[rows] = blocks.sum_steps(np.where(is_valid, values, 0), rows) / counts
        self._change_counts[rows] = blocks.sum_steps(has_changed, rows) + 0 * counts

    def _update_references(self, rows: np.ndarray, expected: np.ndarray) -> None:
        """Also update `expected`, and the summaries of all locations."""
        panel, profile, blocks = self._panel, self._profile, self._blocks
        lower, upper = blocks.compute_reference(self._means, rows)
        for offset in range(blocks.size if panel.covariates else 0):
            is_exempt = panel.find_announced((blocks.starts[rows] + offset).clip(0, len(panel) - 1))
            lower[is_exempt] = upper[is_exempt] = np.nan
        self._lower[rows], self._upper[rows] = lower, upper
        expected[rows] = reference = (lower + upper) / 2
        min_informative = MIN_COUNT * profile.resolution / blocks.size
        is_informative, means = (lower >= min_informative) & ~profile.is_signed, self._means[rows]
        ratios = means / np.where(is_informative, reference, np.nan)
        self._summaries[rows] = summarise_locations(ratios, means)

    def _update_evidence(self, rows: np.ndarray, network: NetworkLevel) -> np.ndarray:
        """Return [N], true where the evidence has changed."""
        statistics = BlockStatistics(
            self._means[rows],
            self._change_counts[rows],
            Reference(self._lower[rows], self._upper[rows]),
            self._blocks.compute_reference(self._change_counts, rows).lower,
        )
        levels = NetworkLevel(*(array[rows] for array in network))
        codes = collect_evidence(statistics, self._blocks, self._profile, levels).encode()
        has_changed = (codes != self._evidence[rows]).any(0)
        self._evidence[rows] = codes
        return has_changed

    def _update_states(self, locations: np.ndarray) -> np.ndarray:
        """Classify all blocks of `locations`, and return [blocks]: whether a state has changed."""
        panel, settings, blocks = self._panel, self._settings, self._blocks
        evidence = Evidence.decode(self._evidence.take(locations, 1))
        states = classify_blocks(evidence, blocks, self._profile.repeat_rate[locations])
        is_accepted = find_lasting_levels(
            states, evidence, settings.accept_after // blocks.duration
        )
        ids = [panel.locations[index] for index in locations]
        is_accepted |= settings.find_accepted(panel.timeline, blocks.starts, ids)
        states[is_accepted & (states >= Flag.LEVEL_SHIFT)] = Flag.NEW_LEVEL
        is_different = states != self._states.take(locations, 1)
        columns = np.flatnonzero(is_different.any(0))
        self._states[:, locations[columns]] = states[:, columns]
        return is_different.any(1)

    def _flag_steps(self, rows: slice, flags: np.ndarray) -> None:
        """Set the `flags` of the steps in the blocks `rows`."""
        panel, profile, blocks = self._panel, self._profile, self._blocks
        steps = blocks.get_steps(rows)
        values, is_invalid, is_ordinary = self._read_steps(steps)
        # A state holds from the last step of its block, when that block's readings are known.
        step_flags = self._states[blocks.completed[steps]]
        step_flags[blocks.completed[steps] < 0] = Flag.NONE
        peak = np.fmax(profile.peak, self._upper[rows])
        limit = RISE_FACTOR * peak + 2 * MIN_COUNT * profile.resolution
        is_spike = np.abs(values) > limit[blocks.of_steps[steps] - rows.start]
        if is_spike.any():
            is_accepted = self._settings.find_accepted(
                panel.timeline, blocks.starts[blocks.of_steps[steps]], panel.locations
            )
            is_spike &= is_ordinary & ~is_accepted & (step_flags != np.uint8(Flag.NEW_LEVEL))
            step_flags[is_spike] = step_flags[is_spike].clip(min=Flag.SPIKE)
        step_flags[is_invalid] = Flag.INVALID
        flags[steps] = step_flags


def _iter_indices(mask: np.ndarray, table: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the indices at which `mask` is true, in chunks of CHUNK_VALUES of `table`'s rows."""
    indices = np.flatnonzero(mask)
    return (indices[rows] for rows in iter_row_slices(table[: len(indices)], CHUNK_VALUES))
