"""A table as a LaTeX float. It needs the booktabs package, and graphicx to fit the page."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby

from stforecast.reports.paper.caption import INCOMPLETE_MARK, list_notes
from stforecast.reports.paper.cells import NO_VALUE, Cell, Column, iter_columns
from stforecast.reports.paper.schema import PaperRow, PaperTable
from stforecast.reports.table_formats import escape_latex

SYMBOLS = str.maketrans({"±": r"$\pm$", INCOMPLETE_MARK: r"$^\dagger$", NO_VALUE: "--"})
HEADINGS = {"p": "$p$", "Parameters": "Params"}
GREEK_CAPITALS = "ΓΔΘΛΞΠΣΥΦΨΩ"  # those for which LaTeX has a command
SETUP = r"""\centering
\setlength{\tabcolsep}{2.5pt}
\providecommand{\resizebox}[3]{#3}"""
# By layout, how a mean and its deviation are set.
SCORE_MACROS = {
    "narrow": r"\def\score#1#2{#1{\scriptsize#2}}",
    "wide": r"\def\score#1#2{\begin{tabular}[t]{@{}r@{}}#1\\[-0.5ex]\scriptsize#2\end{tabular}}",
}
# In points. With the labels, a panel is about as wide as the 345 pt line of a one-column article.
PANEL_WIDTH, COLUMN_WIDTH, DEVIATION_WIDTH = 276, 28, 18


def format_latex(table: PaperTable, layout: str) -> str:
    """Return a float. The `narrow` layout stacks panels of columns, and `wide` has one panel."""
    label_column, *columns = iter_columns(table)
    panels = _split_panels(columns) if layout == "narrow" else [columns]
    lines = [
        rf"\caption[{{{_escape_text(table['name'])}}}]{{{_escape_text(table['caption'])}}}",
        rf"\label{{tab:{_make_label(table)}}}",
        r"\footnotesize",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{@{{}}l{'r' * max(map(len, panels))}@{{}}}}",
    ]
    for index, panel in enumerate(panels):
        lines.append(r"\midrule[\heavyrulewidth]" if index else r"\toprule")
        lines += _iter_header_lines([label_column, *panel])
        lines += _iter_row_lines([label_column, *panel], table["rows"], layout)
    lines += [r"\bottomrule", r"\end{tabular}}"]
    if notes := list_notes(table):
        lines += [r"\par\smallskip\raggedright", *(_escape_text(note) + r"\par" for note in notes)]
    body = "\n".join(lines)
    opening = [r"% Needs \usepackage{booktabs,graphicx}", r"\begin{table*}", SETUP]
    opening.append(SCORE_MACROS[layout])
    return "\n".join([*opening, *_iter_character_fallbacks(body), body, r"\end{table*}", ""])


def _split_panels(columns: list[Column]) -> list[list[Column]]:
    """Fill each panel with whole groups of columns, up to PANEL_WIDTH."""
    panels: list[list[Column]] = []
    for _, members in groupby(columns, lambda column: column.group):
        group = list(members)
        if panels and sum(map(_get_width, panels[-1] + group)) <= PANEL_WIDTH:
            panels[-1] += group
        else:
            panels.append(group)
    return panels


def _get_width(column: Column) -> int:
    return COLUMN_WIDTH + DEVIATION_WIDTH * any(cell.deviation for cell in column.cells)


def _iter_row_lines(columns: list[Column], rows: list[PaperRow], layout: str) -> Iterator[str]:
    # A mean without a deviation is padded, so that it is aligned with those that have one.
    longest = [max((cell.deviation for cell in x.cells), key=len) for x in columns]
    paddings = [text * (layout == "narrow") for text in longest]
    for index, cells in enumerate(zip(*(column.cells for column in columns), strict=True)):
        if index == 0 or rows[index]["baseline"] != rows[index - 1]["baseline"]:
            yield r"\midrule"
        yield " & ".join(map(_format_cell, cells, paddings)) + r" \\"


def _iter_header_lines(columns: list[Column]) -> Iterator[str]:
    if any(column.group for column in columns):
        headings, rules, start = [_escape_text(columns[0].group)], [], 2
        for group, members in groupby(columns[1:], lambda column: column.group):
            width = len(list(members))
            headings.append(rf"\multicolumn{{{width}}}{{c}}{{{group}}}")
            rules += [rf"\cmidrule(l){{{start}-{start + width - 1}}}"] * bool(group)
            start += width
        yield " & ".join(headings) + r" \\" + " ".join(["", *rules])
    yield " & ".join(map(_format_heading, columns)) + r" \\"


def _format_heading(column: Column) -> str:
    if any(cell.deviation for cell in column.cells):
        return rf"\multicolumn{{1}}{{c}}{{{column.heading}}}"
    return HEADINGS.get(column.heading, column.heading)


def _format_cell(cell: Cell, padding: str) -> str:
    text = _escape_text(cell.text)
    text = rf"\textbf{{{text}}}" if cell.is_bold else text
    if cell.deviation:
        return rf"\score{{{text}}}{{$\pm${cell.deviation}}}"
    return rf"\score{{{text}}}{{\hphantom{{$\pm${padding}}}}}" if padding else text


def _escape_text(text: str) -> str:
    return escape_latex(unicodedata.normalize("NFC", text)).translate(SYMBOLS)


def _iter_character_fallbacks(text: str) -> Iterator[str]:
    """Define the characters that pdfLaTeX lacks, for this table only. Other engines ignore these.

    A Greek letter becomes its mathematical symbol, and any other character its code point.
    """
    for character in sorted(character for character in set(text) if not character.isascii()):
        replacement = f"[U+{ord(character):04X}]"
        if character in GREEK_CAPITALS or re.fullmatch("[\u03b1-\u03be\u03c0-\u03c9]", character):
            name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
            replacement = rf"$\{name.title() if character.isupper() else name.lower()}$"
        command = rf"\csname u8:\detokenize{{{character}}}\endcsname"
        yield rf"\expandafter\providecommand{command}{{{replacement}}}"


def _make_label(table: PaperTable) -> str:
    words = re.findall(r"[A-Za-z0-9]+", table["name"])
    return "-".join([*words, table["contest"][:8], table["split"]])
