"""The text that `stforecast benchmark` prints."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.segment import Segment, Segments

from stforecast.cli.printing import Result
from stforecast.errors import escape_control_characters
from stforecast.reports.paper import compare
from stforecast.reports.paper.text import format_text
from stforecast.reports.text import format_study


def format_benchmark(result: Result) -> Iterator[RenderableType]:
    """Yield the comparison, and the command that prints it as LaTeX."""
    has_errors = any(run["error"] for run in result["runs"])
    if has_errors:  # this lists them
        yield from format_study(result)
    if not any(variant["runs"] for variant in result["variants"].values()):
        return
    yield from format_text(compare(result["output"], study=result["study"])["tables"])
    yield "For a paper:"
    arguments = ["results", result["output"], "--study", result["name"], "--format", "latex"]
    command = escape_control_characters(shlex.join(["stforecast", *arguments]))
    yield Segments([Segment(command), Segment.line()])  # not wrapped, so that it can be copied
