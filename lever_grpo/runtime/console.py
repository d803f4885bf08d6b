"""Messages, progress bars and tables in the terminal, which rank 0 alone writes."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from lever_grpo.runtime import secrets
from lever_grpo.runtime.cluster import is_first_rank

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_INTERVAL = 30.0  # seconds between progress lines, where a bar can't redraw itself
_open_bars: list[Progress] = []
_CONTROL_CHARACTER = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Return text without its secrets, and with what a terminal would obey written as escapes."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], secrets.hidden(text))


def show(text: str) -> None:
    """Print results on standard output."""
    print(printable(text))


def show_table(rows: Sequence[Sequence[str]], numeric: bool = True) -> None:
    """Print a table on standard output. Its first row holds the headers."""
    (first, *others), *cells = ([*map(printable, row)] for row in rows)
    # In a narrow terminal the headers are folded, since two names that are cut may look alike.
    columns = [Column(x, justify="right" if numeric else "left", overflow="fold") for x in others]
    table = Table(Column(first, no_wrap=True), *columns, box=box.SIMPLE_HEAD)
    for row in cells:
        table.add_row(*row)
    # For text, a line that the terminal has to wrap reads better than a cell that is cut up.
    Console(markup=False, highlight=False, emoji=False, width=None if numeric else 999).print(table)


def say(message: str, style: str | None = None) -> None:
    """Print a message on rank 0, in a `rich` style if one is given."""
    if is_first_rank():
        _console.print(printable(message), style=style)


def warn(message: str) -> None:
    """Print a warning on rank 0."""
    say(f"Warning: {message}", style="yellow")


def alert(message: str, severe: bool) -> None:
    """Print a message between blank lines on rank 0: in red if it is `severe`, or else yellow."""
    say(f"\n{message}\n", style="bold red" if severe else "yellow")


@contextmanager
def progress(title: str, total: int, quiet_below: int = 1) -> Iterator[Callable[..., None]]:
    """Show a progress bar within the block, and yield its `advance(count, note="")`.

    There is no bar if `total` is under `quiet_below`. A bar opened inside another is removed when
    it ends.
    """
    if total < quiet_below:
        yield lambda count, note="": None
        return
    nested = bool(_open_bars)
    bars = _open_bars[0] if nested else _new_bars()
    task = bars.add_task(title, total=total, note="")
    done, last_logged = 0, time.monotonic()

    def advance(count: int, note: str = "") -> None:
        nonlocal done, last_logged
        done += count
        bars.update(task, completed=done, note=note)
        if not _console.is_terminal and time.monotonic() - last_logged > _LOG_INTERVAL:
            say(f"{title}: {done}/{total} {note}")
            last_logged = time.monotonic()

    _open_bars.append(bars)
    if not nested:
        bars.start()
    try:
        yield advance
    finally:
        _open_bars.pop()
        if nested:
            bars.remove_task(task)
        else:
            bars.stop()


def _new_bars() -> Progress:
    return Progress(
        TextColumn("{task.description:<21}", markup=False),
        BarColumn(bar_width=14),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=_console,
        refresh_per_second=2,
        speed_estimate_period=120,
        disable=not is_first_rank(),
    )


def first_line(error: BaseException) -> str:
    """Return the start of an error's message, to go inside a sentence."""
    return (str(error).strip() or repr(error)).splitlines()[0][:120].rstrip(".:")
