"""A variant's scores over seeds: mean, standard deviation, and paired difference."""

import statistics
from collections.abc import Iterator, Mapping

from stforecast.runs.run import PreparedData, Run
from stforecast.storage import Store
from stforecast.storage.schemas import METRICS
from stforecast.storage.tables import ALL_CHANNELS, ALL_STEPS, Row, read_rows, select_aggregate_rows

# Rows of `metrics` by split, channel and step, and then by seed.
Scores = dict[tuple[str, str, int], dict[int, Row]]


def read_scores(store: Store, finished_runs: Mapping[int, Run], dataset: PreparedData) -> Scores:
    """Read the rows of `metrics`, without the baselines', of `finished_runs` by seed."""
    # A variant without a finished run still gets its aggregate rows, so that it is listed.
    channel = ALL_CHANNELS if dataset.targets[1:] else dataset.panel.channels[dataset.targets[0]]
    scores: Scores = {(split, channel, ALL_STEPS): {} for split in ("validation", "test")}
    for seed, run in finished_runs.items():
        for row in read_rows(store, "metrics", run.id):
            if row["model"] == run.config.model.kind:
                by_seed = scores.setdefault((row["split"], row["channel"], row["step"]), {})
                by_seed[seed] = row
    return scores


def read_validation_error(store: Store, run: Run, metric: str) -> float:
    """Return a finished run's validation `metric`, over all steps and target channels."""
    rows = select_aggregate_rows(read_rows(store, "metrics", run.id))
    expected = run.config.model.kind, "validation"
    return next(row[metric] for row in rows if (row["model"], row["split"]) == expected)


def summarise_scores(scores: Scores, references: Mapping[str, Scores]) -> Iterator[Row]:
    """Yield rows of `studies`. A pair is a seed with which a variant and its reference finished.

    Args:
        scores: Of the variant.
        references: By split, the scores of the variant's reference.
    """
    for (split, channel, step), by_seed in scores.items():
        reference = references[split].get((split, channel, step), {})
        pairs = [(row, reference[seed]) for seed, row in by_seed.items() if seed in reference]
        summary: Row = {"split": split, "channel": channel, "step": step}
        for metric in METRICS:  # MAPE and CRPS are null where all targets are zero
            values = [row[metric] for row in by_seed.values() if row[metric] is not None]
            diffs = [a[metric] - b[metric] for a, b in pairs if None not in (a[metric], b[metric])]
            summary[f"{metric}_mean"], summary[f"{metric}_std"] = _compute_mean_and_std(values)
            summary[f"{metric}_diff"], summary[f"{metric}_diff_std"] = _compute_mean_and_std(diffs)
        yield summary | {"runs": len(by_seed), "pairs": len(pairs)}


def _compute_mean_and_std(values: list[float]) -> tuple[float | None, float | None]:
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if values[1:] else None
