"""The section of a study: a table, and a chart each for its variants, sweep and search."""

import json
import math
import posixpath
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import pandas as pd

from stforecast.reports.page import plotting
from stforecast.reports.page.dataframes import format_targets, select_pooled_channels
from stforecast.reports.page.elements import (
    SCORE_COLUMNS,
    Cell,
    Chart,
    Section,
    Table,
    create_integer_cell,
    create_score_cell,
    format_truncation_note,
    sanitise_text,
)
from stforecast.reports.page.study_figures import (
    draw_ablation,
    draw_search,
    draw_sweep,
    format_difference,
    format_pair_count,
    format_reference,
)
from stforecast.reports.scores import (
    describe_excluded_runs,
    find_best_variant,
    list_unranked_variants,
)
from stforecast.storage.tables import ALL_STEPS

MAX_LISTED_VARIANTS = 30
MAX_PLOTTED_SETTINGS = 8
MAX_SWEEP_VALUES = 12  # per setting, including the base value
SECTION_TITLES: dict[tuple[str, ...], str] = {
    ("variant",): "Ablation and variants",
    ("sweep",): "Hyperparameter sweep",
    ("search",): "Hyperparameter search",
}


def build_study_section(
    rows: pd.DataFrame,
    reference_settings: Mapping[str, Any],
    trial_errors: pd.Series,
    colours: Mapping[str, str],
    metric: str,
) -> Section:
    """Build the section of a study's variants that share their test targets.

    Args:
        rows: Their rows of the `studies` table, starting with those of their reference.
        reference_settings: The reference variant's config, by dotted key.
        trial_errors: The validation `metric` of each search trial with the first seed, by variant.
        colours: The colours that variants have in the chapter's other charts.
        metric: `study.metric`.
    """
    target, rows = format_targets(rows), select_pooled_channels(rows)
    aggregate_rows = rows[rows.step == ALL_STEPS].set_index("variant")
    rows_by_split = {
        split: aggregate_rows[aggregate_rows.split == split] for split in ("validation", "test")
    }
    records, reference = aggregate_rows.reset_index().to_dict("records"), rows.variant.iloc[0]
    best_variant, unranked = find_best_variant(records, metric), list_unranked_variants(records)
    unranked_names = sanitise_text(", ".join(unranked), 300)
    unranked_note = f" Not ranked, as their validation targets differ: {unranked_names}."
    best_note = f" Lowest validation {metric.upper()}: {sanitise_text(best_variant or '')}."
    return Section(
        SECTION_TITLES.get(tuple(set(rows.kind) - {"base"}), "Study"),
        f"Study {sanitise_text(rows.study.iloc[0], 120)}. Mean ± standard deviation over seeds. "
        f"Δ is a variant's test MAE minus that of {format_reference(reference)}, paired by seed: "
        "below zero is better." + best_note * bool(best_variant) + unranked_note * bool(unranked),
        [
            *_build_ablation_chart(rows[rows.split == "test"], colours, target),
            *_build_sweep_chart(rows_by_split, reference_settings, target),
            *_build_search_chart(rows_by_split["validation"], trial_errors, metric, target),
            _build_variant_table(rows_by_split, best_variant),
        ],
    )


def _build_variant_table(
    rows_by_split: Mapping[str, pd.DataFrame], best_variant: str | None
) -> Table:
    variants, reference = rows_by_split["validation"], rows_by_split["test"].index[0]
    if len(variants) > MAX_LISTED_VARIANTS or (variants.kind == "search").any():
        variants = variants.sort_values(["runs", "mae_mean"], ascending=[False, True])
    names = [reference, *variants.index.drop(reference)][:MAX_LISTED_VARIANTS]
    scores = {split: rows.reindex(names) for split, rows in rows_by_split.items()}
    table_rows = []
    for name in names:
        run_counts, test_scores = variants.loc[name], scores["test"].loc[name]
        is_best = name == best_variant
        row = {"Variant": Cell(sanitise_text(name, 120), css_class="best" if is_best else "")}
        for heading, (split, metric) in SCORE_COLUMNS.items():
            row[heading] = create_score_cell(
                *scores[split].loc[name, [f"{metric}_mean", f"{metric}_std"]]
            )
        mean, std = ("", "") if name == reference else format_difference(test_scores)
        seeds_cell = create_integer_cell(run_counts.runs, describe_excluded_runs(run_counts))
        row["Δ test MAE"] = Cell(mean, std, format_pair_count(test_scores), "number")
        if run_counts.stopped > 0:
            seeds_cell = Cell("", "stopped early", css_class="number")
        table_rows.append(row | {"Seeds": seeds_cell})
    note = format_truncation_note(len(variants), MAX_LISTED_VARIANTS, "variants", "studies")
    return Table(table_rows, note)


def _build_ablation_chart(
    test_scores: pd.DataFrame, colours: Mapping[str, str], target: str
) -> Iterator[Chart]:
    is_plotted = (test_scores.kind == "variant") | (test_scores.variant == test_scores.reference)
    names = list(test_scores.variant[is_plotted].unique())
    if names[1:] and test_scores.mae_mean.notna().any():
        plotted_colours = plotting.assign_colours(names, colours)
        note = "Bars and bands are one standard deviation over seeds. "
        note += format_truncation_note(len(names), len(plotted_colours), "variants", "studies")
        draw = partial(draw_ablation, test_scores, plotted_colours)
        height = 6.4 if test_scores.step.max() > 1 else 3.4
        yield Chart("ablation", f"Variants: test MAE in {target}", draw, height, note)


def _build_sweep_chart(
    rows_by_split: Mapping[str, pd.DataFrame], reference_settings: Mapping[str, Any], target: str
) -> Iterator[Chart]:
    test_scores, reference = rows_by_split["test"], rows_by_split["test"].index[0]
    ranks = rows_by_split["validation"].mae_mean.rank(na_option="bottom")
    values_by_setting = _group_values_by_setting(test_scores.drop(reference), "sweep")
    if not values_by_setting or test_scores.mae_mean.isna().all():
        return
    for key, values in values_by_setting.items():
        best_ranks = ranks[list(values)].nsmallest(MAX_SWEEP_VALUES - 1)
        best_values = {name: values[name] for name in values if name in best_ranks}
        best_values[reference] = reference_settings.get(key)
        values_by_setting[key] = {name: _strip_directories(v) for name, v in best_values.items()}
    shown_count = sum(len(values) - 1 for values in values_by_setting.values())
    yield Chart(
        "sweep",
        f"One setting at a time: test MAE in {target}",
        partial(draw_sweep, test_scores, values_by_setting),
        0.4 + 3.1 * math.ceil(len(values_by_setting) / 2),
        "Bars are one standard deviation over seeds. Each value is labelled with its paired "
        f"difference from {format_reference(reference)}, which is orange. "
        + format_truncation_note(
            (test_scores.kind[1:] == "sweep").sum(), shown_count, "values", "studies"
        ),
    )


def _strip_directories(value: Any) -> Any:
    """Reduce paths to their file names, which distinguish them in a short label."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(map(posixpath.basename, value))
    return posixpath.basename(value) if isinstance(value, str) else value


def _build_search_chart(
    validation_scores: pd.DataFrame, trial_errors: pd.Series, metric: str, target: str
) -> Iterator[Chart]:
    trials = validation_scores[validation_scores.kind == "search"]
    if trials.mae_mean.notna().any():
        values_by_setting = _group_values_by_setting(trials, "search")
        settings = json.loads(trials.changes.iloc[0])
        trial_errors = trial_errors.reindex(trials.index).where(trials.runs > 0)
        yield Chart(
            "search",
            f"Search: validation {metric.upper()} in {target}",
            partial(draw_search, trial_errors, metric, values_by_setting),
            0.4 + 2.7 * math.ceil(len(values_by_setting) / 2),
            "Dots are finished trials, with the first seed; the selected one is orange. "
            "Crosses along the top are stopped, failed or diverged trials. "
            + format_truncation_note(len(settings), len(values_by_setting), "settings", "studies"),
        )


def _group_values_by_setting(variants: pd.DataFrame, kind: str) -> dict[str, dict[str, Any]]:
    """Return `{setting: {variant: value}}` for the settings that variants of `kind` change."""
    settings: dict[str, dict[str, Any]] = {}
    for name, changes in variants.changes[variants.kind == kind].items():
        for key, value in json.loads(changes).items():
            settings.setdefault(key, {})[name] = value
    return dict(list(settings.items())[:MAX_PLOTTED_SETTINGS])
