"""Which variants are scored on the same targets, and may therefore be compared.

`Run.comparison_id` hashes the whole snapshot, so it separates runs that differ only in an input,
such as the graph. This module hashes the targets themselves.
"""

import numpy as np

from stforecast.data.panel import Panel, iter_row_slices
from stforecast.runs.run import Run
from stforecast.settings import compute_hash
from stforecast.studies.planning import PlannedVariant

SCORED_SPLITS = ("validation", "test")


def find_references(variants: list[PlannedVariant]) -> dict[str, dict[str, str]]:
    """Return, by variant and split, the name of the first variant with the same targets."""
    keys = [_get_span_key(planned.seeded_runs[0]) for planned in variants]
    distinct = dict(zip(keys, variants, strict=True))
    span_hashes = {
        key: _hash_scored_spans(planned.seeded_runs[0], planned.dataset.panel)
        if len(distinct) > 1  # otherwise the spans are equal, and fault detection is skipped
        else SCORED_SPLITS
        for key, planned in distinct.items()
    }
    references, first_names = {}, dict[tuple[str, str, int], str]()
    for key, planned in zip(keys, variants, strict=True):
        name, horizon = planned.variant.name, planned.seeded_runs[0].config.horizon
        references[name] = {
            split: first_names.setdefault((split, span_hash, horizon), name)
            for split, span_hash in zip(SCORED_SPLITS, span_hashes[key], strict=True)
        }
    return references


def _get_span_key(run: Run) -> str:
    """Hash all that decides the scored readings. The horizon only arranges them in samples."""
    return compute_hash(run.snapshot_id, run.targets, run.config.split, run.config.faults)


def _hash_scored_spans(run: Run, raw: Panel) -> tuple[str, ...]:
    """Hash the readings of SCORED_SPLITS, without the withheld ones."""
    panel, (_, validation, test), _, _ = run.screen_panel(raw)
    return tuple(_hash_readings(panel, split.span, run.targets) for split in (validation, test))


def _hash_readings(panel: Panel, span: range, targets: tuple[int, ...]) -> str:
    """Hash the times, locations, channel names and observed values of `targets` in `span`."""
    times = panel.timeline.get_timestamps(np.array([span[0], span[-1]]))
    steps, channel_hashes = slice(span.start, span.stop), {}
    for channel in targets:
        values, observed = panel.values[steps, :, channel], panel.observed[steps, :, channel]
        channel_hashes[panel.channels[channel]] = [
            compute_hash(np.where(observed[rows], values[rows], np.float32("nan")).tobytes())
            for rows in iter_row_slices(values)
        ]
    return compute_hash([time.isoformat() for time in times], panel.locations, channel_hashes)
