"""A table's caption, as plain text: what was scored, what is bold, and what was tested."""

from collections.abc import Iterator

from stforecast.reports.paper.schema import METRIC_LABELS, PaperTable, Significance
from stforecast.reports.table_formats import format_count
from stforecast.storage.tables import ALL_STEPS

INCOMPLETE_MARK = "†"


def format_caption(table: PaperTable) -> str:
    sentences = [*_describe_scores(table), *_describe_training(table)]
    if table["significance"]:
        sentences += _describe_test(table, table["significance"])
    return " ".join(sentences)


def list_notes(table: PaperTable) -> list[str]:
    """Return the lines below the table: the reason for each mark, and then its `notes`."""
    incomplete_rows = (row for row in table["rows"] if row["incomplete"])
    marks = [f"{INCOMPLETE_MARK} {row['label']}: {row['incomplete']}." for row in incomplete_rows]
    return marks + table["notes"]


def list_seed_counts(table: PaperTable) -> list[int]:
    """Return the distinct numbers of runs among the rows that are trained or have several."""
    return sorted({len(row["runs"]) for row in table["rows"] if row["epochs"] or row["runs"][1:]})


def _describe_scores(table: PaperTable) -> Iterator[str]:
    if table["simulated"]:
        yield "Simulated data."
    target = " and ".join(table["target"]) + ", pooled," * (len(table["target"]) > 1)
    horizon = format_count(table["horizon"], "step")
    settings = ", ".join(f"{key}={value}" for key, value in table["settings"].items())
    yield (
        f"{table['split'].capitalize()} errors{f' of {target}' * bool(target)} on {table['name']}"
        f"{f' ({settings})' * bool(settings)}, with a horizon of {horizon}"
        + (f" and {table['count']:,} targets." if table["count"] else ".")
    )
    if set(table["steps"]) != {ALL_STEPS}:
        yield "A numbered step is scored alone, without the steps before it."
    yield "MAPE is in percent, without zero targets."
    seed_counts = list_seed_counts(table)
    if max(seed_counts, default=0) > 1:
        count = f"{seed_counts[0]} " * (len(seed_counts) == 1)
        yield f"Mean ± sample standard deviation over {count}seeds."
    elif seed_counts:
        yield "One seed."
    yield "Bold marks the lowest mean, whether or not it is significantly lower."
    if any(row["incomplete"] for row in table["rows"]):
        yield f"Rows with {INCOMPLETE_MARK} are not full scores, and are neither ranked nor tested."


def _describe_training(table: PaperTable) -> Iterator[str]:
    if devices := sorted({device for row in table["rows"] for device in row["devices"]}):
        caveat = ", so times are not comparable" * (len(devices) > 1)
        yield f"Time: mean training time, without validation ({', '.join(devices)}{caveat})."


def _describe_test(table: PaperTable, test: Significance) -> Iterator[str]:
    loss = {"mae": "absolute", "rmse": "squared"}[test["metric"]]
    rows = [row for row in table["rows"] if not row["incomplete"]]
    seed_variance = ", plus the variance over seeds" * any(row["runs"][1:] for row in rows)
    yield (
        f"p: two-sided Diebold-Mariano test that a row has the same expected {loss} error over all "
        f"steps as {test['reference']}, which has the lowest {METRIC_LABELS[test['metric']]}. Its "
        f"variance is the long-run variance of the loss differences over {test['days']:.1f} days "
        f"(equal-weighted cosine estimator, {test['cosines']} terms){seed_variance}. p is "
        f"Holm-adjusted over the {format_count(len(test['pairs']), 'pair')} of tested rows."
    )
    if any(row["epochs"] and not row["runs"][1:] for row in rows):
        yield "For a network with one seed, p concerns those trained weights and not the method."
    if untested := [
        x["label"] for x in rows if x["p_value"] is None and x["label"] != test["reference"]
    ]:
        yield f"Not tested, for lack of stored errors over time: {', '.join(untested)}."
