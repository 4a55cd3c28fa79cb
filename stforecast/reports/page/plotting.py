"""Render charts as SVG and PNG in a shared style. Labels are never parsed as mathtext."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stforecast.reports.page.elements import Chart, sanitise_text

FIGURE_WIDTH = 10  # inches
TEXT_COLOUR, GREY, RED = "#1c2733", "#7b8794", "#c2372e"
COLOURS = ("#1f66c1", "#e08214", "#14946b", "#b0479b", "#56b0dd", "#8c6239", "#6a51c7", "#9aa21b")
BLUE, ORANGE, GREEN = COLOURS[:3]
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "stforecast",  # makes the SVG deterministic
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "text.color": TEXT_COLOUR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#c5ced8",
    "axes.labelcolor": "#52606d",
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ebeff3",
    "xtick.color": "#52606d",
    "ytick.color": "#52606d",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    "ytick.major.pad": 5,
    "lines.linewidth": 1.7,
    "lines.markersize": 4,
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.1,
}


def render_chart(chart: Chart, simulated: bool, formats: Iterable[str]) -> dict[str, bytes]:
    """Return the image in each of `formats`.

    The title and the simulated-data label are part of the image, as it can be saved on its own.
    """
    images, empty_metadata = {}, dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # browsers have fallback fonts
        figure = Figure((FIGURE_WIDTH, chart.height), layout="constrained")
        title = sanitise_text(chart.title, 90) + " (simulated data)" * simulated
        figure.suptitle(title, x=0.01, ha="left", size=11, weight="bold")
        chart.draw(figure)
        for image_format in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=image_format, dpi=160, metadata=empty_metadata)
            images[image_format] = buffer.getvalue()
    return images


def to_inline_svg(svg: bytes) -> str:
    """Strip the XML prologue, and the group ids that would be duplicated across figures."""
    source = svg.decode()
    return re.sub(r'<g id="[^"]*"', "<g", source[source.index("<svg") :])


def assign_colours(names: Sequence[str], preferred: Mapping[str, str]) -> dict[str, str]:
    """Give the first `len(COLOURS)` names distinct colours, using `preferred` where possible."""
    names = names[: len(COLOURS)]
    name_by_colour = {preferred[name]: name for name in reversed(names) if name in preferred}
    unused = [colour for colour in COLOURS if colour not in name_by_colour]
    return {
        name: preferred[name] if name in name_by_colour.values() else unused.pop() for name in names
    }


def plot_line(axes: Axes, mean: pd.Series, std: pd.Series | None = None, **style: Any) -> Artist:
    """Plot `mean` over its integer index (steps or epochs), with a band of ± `std` if given."""
    style.setdefault("marker", "o" if len(mean) <= 24 else "")
    (line,) = axes.plot(mean.index, mean, **style)
    if std is not None and std.notna().any():
        band = (mean - std, mean + std)
        axes.fill_between(mean.index, *band, color=line.get_color(), alpha=0.12, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(13, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    return line


def add_legend(figure: Figure, entries: Sequence[tuple[Any, str]]) -> None:
    labels = [label for _, label in entries]
    column_count = min(len(labels), 115 // (max(map(len, labels)) + 8)) or 1
    figure.set_figheight(figure.get_figheight() + 0.21 * math.ceil(len(labels) / column_count))
    figure.legend(
        [handle for handle, _ in entries], labels, loc="outside lower left", ncols=column_count
    )


def format_date_axis(axes: Axes, timezone: str = "UTC") -> None:
    locator = AutoDateLocator(tz=timezone, minticks=3, maxticks=9)
    axes.xaxis.set_major_locator(locator)
    tick_formats = ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S"]  # by tick interval
    # For the first tick of a year, month, day and so on.
    zero_formats = ["%Y", "%b\n%Y", "%d %b\n%Y", "%d %b\n%Y", "%H:%M", "%H:%M"]
    axes.xaxis.set_major_formatter(
        ConciseDateFormatter(
            locator, timezone, tick_formats, zero_formats=zero_formats, show_offset=False
        )
    )
