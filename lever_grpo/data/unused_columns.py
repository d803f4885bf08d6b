"""Naming the columns that nothing uses, and finding where the rows show that one is needed."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from lever_grpo.config.schema import Data
from lever_grpo.data.omissions import report_omission
from lever_grpo.data.prompt_columns import texts_in
from lever_grpo.data.records import column_key, format_names
from lever_grpo.data.rows import Row
from lever_grpo.data.tables.cells import parse_cell
from lever_grpo.runtime import console

_MEDIUM = re.compile(r".*\.(jpe?g|png|webp|bmp|tiff?|gif|mp4|mov|mkv|avi|webm|wav|mp3|flac)", re.I)
_NOISE = 0.1  # the share of rows whose truths may conflict, as labels that people give do
_PROSE_WORDS = 4


def check_columns(
    rows: Sequence[Row], used: Collection[str], truth_of: Callable[[Row], object], data: Data
) -> None:
    """Name the columns that are neither in the rows' text nor among the `used` keys.

    A medium in one of them is an omission, and so are identical prompts with different truths.
    `truth_of` gives None for a row that has none.
    """
    if joined := dict.fromkeys(name for row in rows for name in row.joined):
        console.say(f"The prompt includes {format_names(joined)}, as data.prompt_columns decides.")
    names = dict.fromkeys(name for row in rows for name in row.columns)
    candidates = (name for name in names if column_key(name) not in used and name not in joined)
    missed = {name: next((x for x in rows if not _shows(x, name)), None) for name in candidates}
    unused = {name: row for name, row in missed.items() if row}
    for name, row in unused.items():
        if not row.media and _is_medium(row.columns[name]):
            report_omission(
                data,
                row.where,
                f"the column {name} holds a medium, which the model is not shown. A recipe that "
                "reads media takes them from a column named image, images or video.",
            )
    _check_conflicts(rows, unused, truth_of, data)
    if unused:
        console.warn(
            f"Nothing is seen to use the column{'s' * (len(unused) > 1)} {format_names(unused)}. "
            "Rewards still get such a column, and data.prompt_columns shows it to the model."
        )


def _check_conflicts(
    rows: Sequence[Row], unused: Collection[str], truth_of: Callable[[Row], object], data: Data
) -> None:
    """Report identical prompts with different truths, if many or if unused prose differs."""
    by_prompt = defaultdict(list)
    for row in rows:
        by_prompt[row.input, row.media, row.setup].append(row)
    repeated = (same for same in by_prompt.values() if len(same) > 1)
    conflicts = [same for same in repeated if len({*map(truth_of, same)} - {None}) > 1]
    count = sum(map(len, conflicts))
    for same in conflicts:
        texts = {name: {" ".join(texts_in(x.columns.get(name))) for x in same} for name in unused}
        differing = [name for name in unused if len(texts[name]) > 1]
        prose = [x for x in differing if any(len(t.split()) >= _PROSE_WORDS for t in texts[x])]
        if prose or count > _NOISE * len(rows):
            other = next(row for row in same if truth_of(row) not in (None, truth_of(same[0])))
            columns = ",".join(prose or differing) or "NAME"
            report_omission(
                data,
                same[0].where,
                f"it has the same prompt as {other.where}, and another answer. {count:,} rows are "
                f"like that. To show the model what tells them apart, set "
                f"data.prompt_columns=[{columns}].",
            )
            return


def _shows(row: Row, name: str) -> bool:
    """Return whether a column is blank in a row, or is in its prompt or its SFT target."""
    text = max(texts_in(parse_cell(row.columns.get(name))), key=len, default="")
    # A number or a short word may be there by chance.
    return not text or (len(text) > 3 and text in row.text) or text in row.text.split("\n")


def _is_medium(cell: object) -> bool:
    if isinstance(cell, dict | list | tuple):
        return any(map(_is_medium, cell.values() if isinstance(cell, dict) else cell))
    is_file = isinstance(cell, str) and _MEDIUM.fullmatch(cell[-200:].strip())
    return bool(is_file) or isinstance(cell, bytes) or hasattr(cell, "getpixel")
