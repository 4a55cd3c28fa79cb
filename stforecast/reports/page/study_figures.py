"""Draw the ablation, sweep and search charts of a study."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from stforecast.reports.page import plotting
from stforecast.reports.page.elements import format_number, sanitise_text
from stforecast.reports.scores import describe_excluded_runs
from stforecast.storage.tables import ALL_STEPS, BASE_VARIANT


def format_difference(row: pd.Series) -> tuple[str, str]:
    """Format the mean and standard deviation of a variant's paired MAE difference."""
    std = format_number(row.mae_diff_std, magnitude=row.mae_mean)
    std_note = "" if pd.isna(row.mae_diff_std) else f"± {std}"
    return format_number(row.mae_diff, "+", magnitude=row.mae_mean), std_note


def format_pair_count(row: pd.Series) -> str:
    """Return a note if only some of a variant's runs have a reference run with the same seed."""
    return f"{row.pairs:.0f} paired" if 0 < row.pairs < row.runs else ""


def format_reference(name: str, max_length: int = 120) -> str:
    return "the base" if name == BASE_VARIANT else sanitise_text(name, max_length)


def _are_numbers(values: Mapping[str, Any]) -> bool:
    return all(type(value) in (int, float) for value in values.values())


def _create_subplots(figure: Figure, settings: Mapping[str, Any], y_label: str) -> Iterator[Axes]:
    column_count = min(len(settings), 2)
    for index, key in enumerate(settings):
        first_axes = figure.axes[0] if index else None
        axes = figure.add_subplot(
            math.ceil(len(settings) / 2), column_count, index + 1, sharey=first_axes
        )
        axes.set(title=f"({'abcdefgh'[index]}) {sanitise_text(key, 45)}", ylabel=y_label)
        yield axes


def draw_ablation(rows: pd.DataFrame, colours: Mapping[str, str], figure: Figure) -> None:
    """Plot the MAE, and its difference from the reference, of each variant in `colours`."""
    run_counts, has_steps = rows.groupby("variant").first(), rows.step.max() > 1
    labels = [
        f"{sanitise_text(name, 24)}\n{describe_excluded_runs(run_counts.loc[name])}".strip()
        for name in colours
    ]
    axes_grid = (
        figure.subplots(2, 2, width_ratios=[2, 3]) if has_steps else figure.subplots(1, 2)[:, None]
    )
    difference_label = f"Δ from {format_reference(rows.reference.iloc[0], 24)}"
    subplot_rows = [("mae_mean", "mae_std", "MAE"), ("mae_diff", "mae_diff_std", difference_label)]
    for (aggregate_axes, *step_axes), (mean_column, std_column, label) in zip(
        axes_grid, subplot_rows, strict=True
    ):
        for index, (name, colour) in enumerate(colours.items()):
            steps = rows[rows.variant == name].set_index("step")
            mean, std = steps.loc[ALL_STEPS, [mean_column, std_column]]
            error_bar = None if pd.isna(std) else std
            aggregate_axes.errorbar(
                mean, index, xerr=error_bar, fmt="o", color=colour, capsize=3, ms=6
            )
            steps = steps.drop(ALL_STEPS)
            for axes in step_axes:
                plotting.plot_line(axes, steps[mean_column], steps[std_column], color=colour)
                axes.set(title=f"{label}, each step", xlabel="Steps ahead")
        aggregate_axes.set_yticks(range(len(colours)), labels)
        aggregate_axes.set(
            title=label + ", all steps" * len(step_axes), ylim=(len(colours) - 0.5, -0.5)
        )
        aggregate_axes.locator_params("x", nbins=5)
    axes_grid[1, 0].axvline(0, color=plotting.GREY, linewidth=0.8, zorder=1)


def draw_sweep(
    test_scores: pd.DataFrame, values_by_setting: dict[str, dict[str, Any]], figure: Figure
) -> None:
    all_axes = _create_subplots(figure, values_by_setting, "MAE")
    reference = test_scores.reference.iloc[0]
    for axes, values in zip(all_axes, values_by_setting.values(), strict=True):
        is_numeric, names = _are_numbers(values), list(values)
        names.sort(key=values.__getitem__ if is_numeric else lambda name: name != reference)
        rows, labels = test_scores.loc[names], []
        axes.axhline(
            test_scores.mae_mean[reference], color=plotting.ORANGE, linewidth=0.8, linestyle=":"
        )
        if is_numeric:
            axes.plot(rows.mae_mean.to_numpy(), color=plotting.BLUE, linewidth=1, alpha=0.5)
        for index, (name, row) in enumerate(rows.iterrows()):
            colour = plotting.ORANGE if name == reference else plotting.BLUE
            error_bar = None if pd.isna(row.mae_std) else row.mae_std
            axes.errorbar(index, row.mae_mean, error_bar, fmt="o", color=colour, capsize=3, ms=6)
            mean, std = format_difference(row)
            annotations = (
                [sanitise_text(reference, 14)]
                if name == reference
                else [f"Δ {mean}", std] * pd.notna(row.mae_diff)
            )
            annotations += [format_pair_count(row), describe_excluded_runs(row)]
            value = (
                f"{values[name]:g}"
                if is_numeric
                else sanitise_text(str(values[name]), 56 // len(names))
            )
            labels.append("\n".join([value, *filter(None, annotations)]))
        axes.set_xticks(range(len(names)), labels, size=min(9, 56 / len(names)))
        axes.set_xlim(-0.5, len(names) - 0.5)
        axes.grid(axis="x", visible=False)


def draw_search(
    trial_errors: pd.Series,
    metric: str,
    values_by_setting: dict[str, dict[str, Any]],
    figure: Figure,
) -> None:
    all_axes = _create_subplots(figure, values_by_setting, metric.upper())
    for axes, values in zip(all_axes, values_by_setting.values(), strict=True):
        is_numeric = _are_numbers(values)
        x_values = pd.Series(
            {
                name: value if is_numeric else sanitise_text(str(value), 14)
                for name, value in values.items()
            }
        )
        finished_errors = trial_errors[x_values.index].dropna().sort_values(ascending=False)
        unfinished_x = x_values.drop(finished_errors.index)
        finished_x = list(x_values[finished_errors.index])
        axes.plot(finished_x, finished_errors, "o", color=plotting.BLUE, ms=5)
        axes.plot(finished_x[-1:], finished_errors[-1:], "o", color=plotting.ORANGE, ms=7)
        edge_style: dict[str, Any] = {
            "transform": axes.get_xaxis_transform(),
            "clip_on": False,
            "color": plotting.GREY,
        }
        axes.plot(list(unfinished_x), [1] * len(unfinished_x), "x", ms=5, **edge_style)
        axes.margins(x=0.08 if is_numeric else 0.4, y=0.12)
        if is_numeric and 0 < 20 * x_values.min() < x_values.max():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
