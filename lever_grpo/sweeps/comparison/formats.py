"""Tables as CSV, Markdown and LaTeX, in each of which an arm's name stays plain text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from typing import Any

from lever_grpo.sweeps.comparison.records import Cells, Record

_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")  # `_` within a word is plain
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # which a row's end would swallow
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def to_csv(rows: Sequence[Record]) -> str:
    """Return the rows under a header of their keys."""

    def escape_formula(value: Any) -> Any:
        """Prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith((*"=+-@\t\r",)) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([*rows[:1], *(map(escape_formula, row.values()) for row in rows)])
    return text.getvalue()


def to_markdown(headline: str, tables: Sequence[Cells], notes: Sequence[str]) -> str:
    """Return a page with a bold first line, the tables, and a paragraph for each note."""

    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))

    def table(cells: Cells) -> str:
        rows = [[*cells[0]], ["---"] * len(cells[0]), *(row.values() for row in cells)]
        return "\n".join("| " + " | ".join(map(escape, row)) + " |" for row in rows)

    return "\n\n".join([f"**{escape(headline)}**", *map(table, tables), *map(escape, notes)]) + "\n"


def to_latex(cells: Cells, caption: str) -> str:
    """Return a `table` environment, for a document that uses the package booktabs."""

    def escape(text: str) -> str:
        plain = " ".join(text.split()).translate(_LATEX)
        return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", plain)

    header, *rows = (
        " & ".join(map(escape, row)) + r" \\" for row in [cells[0], *(x.values() for x in cells)]
    )
    lines = [
        r"% It needs \usepackage{booktabs}.",
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{escape(caption)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
