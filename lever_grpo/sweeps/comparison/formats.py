"""Tables as CSV, Markdown and LaTeX, in each of which an arm's name stays plain text."""

import csv
import html
import io
import re
from collections.abc import Sequence
from typing import Any

from lever_grpo.sweeps.comparison.records import Cells, Record

_MARKDOWN = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")  # `_` within a word is plain
_LONGEST_UNWRAPPED = 50  # characters of an arm's name
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # which a row's end would swallow
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def to_csv(rows: Sequence[Record], header: Sequence[str] = ()) -> str:
    """Return the rows under a header of their keys, which is given if there may be no rows."""

    def escape_formula(value: Any) -> Any:
        """Prefix an apostrophe to text that a spreadsheet would otherwise run as a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith((*"=+-@\t\r",)) else value

    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(rows[0] if rows else header)
    writer.writerows(map(escape_formula, row.values()) for row in rows)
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
    """Return a `table` environment, which shrinks if it is wider than the line."""

    def escape(text: str) -> str:
        plain = " ".join(text.split()).translate(_LATEX)
        return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", plain)

    header, *rows = (
        " & ".join(map(escape, row)) + r" \\" for row in [cells[0], *(x.values() for x in cells)]
    )
    is_long = any(len(next(iter(row.values()))) > _LONGEST_UNWRAPPED for row in cells)
    first_column = r"p{0.6\linewidth}" if is_long else "l"
    lines = [
        r"% It needs \usepackage{booktabs,graphicx}.",
        r"\begin{table}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}\hbadness=10000",
        rf"\caption{{{escape(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{first_column}{'r' * (len(cells[0]) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
