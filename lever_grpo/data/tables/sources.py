"""Reading records from a file, a folder or a Hugging Face data set. Values stay as written."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from lever_grpo.config import objects
from lever_grpo.config.paths import split_share
from lever_grpo.config.schema import Data, Sources
from lever_grpo.data.records import BadRows, Record
from lever_grpo.data.tables import formats
from lever_grpo.data.tables.delimited import delimited_records
from lever_grpo.data.tables.folders import files_for, listed, tables_by_split, warn_of_unread_tables
from lever_grpo.data.tables.hub import hub_records, saved_records
from lever_grpo.data.tables.in_memory import memory_records
from lever_grpo.data.tables.json_files import json_records
from lever_grpo.data.tables.parquet_files import parquet_records
from lever_grpo.data.tables.workbooks import workbook_records
from lever_grpo.errors import UserError
from lever_grpo.runtime import console

_GOLDEN_RATIO = (5**0.5 - 1) / 2

# A reader of files that are not tables, such as COCO's. It returns None for any other path.
SpecialReader = Callable[[Path], Sequence[Record] | None]


def split_sources(data: Data, special: SpecialReader = lambda path: None) -> dict[str, Sources]:
    """Return the sources of each split that has any.

    Where `data.val` or `data.test` is null, the folders of `data.train` give their own files.
    """
    sources = {"train": data.train, "val": data.val, "test": data.test}
    own: dict[str, list[Path]] = {}
    for source, _ in _with_shares(data.train or []):
        folder = Path(source).expanduser()
        by_split = tables_by_split(folder) if folder.is_dir() else {}
        if len(by_split) > 1 and special(folder) is None:
            for split in (split for split in by_split if not sources[split]):
                own.setdefault(split, []).extend(by_split[split])
    for split, paths in own.items():
        console.say(f"No data.{split}: taking {listed(paths)} from data.train's folder.")
        sources[split] = [str(path.absolute()) for path in paths]
    return {split: source for split, source in sources.items() if source}


def read_table(
    sources: Sources,
    split: str,
    expected: Collection[str],
    bad: BadRows,
    special: SpecialReader = lambda path: None,
    encoding: str | None = None,
) -> Iterator[Record]:
    """Yield the records of one or several sources. Of `PATH%30`, yield 30%.

    `split` applies to a source that holds several, and `expected` holds column names that help to
    find a header. `special` is offered each local path first. `encoding=None` detects each text
    file's encoding.
    """

    def read(path: Path) -> Iterable[Record]:
        if (records := special(path)) is not None:
            if path.is_dir():
                warn_of_unread_tables(path, {record.file for record in records})
            return records
        if formats.is_saved_dataset(path):
            return saved_records(path)
        if path.is_dir():
            return chain.from_iterable(map(read, files_for(path, split)))
        return _read_file(path, split, expected, bad, encoding)

    for source, share in _with_shares(sources):
        path, count = Path(source).expanduser(), 0
        records: Iterable[Record]
        if source.startswith(objects.PREFIX):
            records = memory_records(
                source.removeprefix(objects.PREFIX), objects.lookup(source), bad
            )
        else:
            records = hub_records(source, split) if is_hub_name(source) else read(path)
        for count, record in enumerate(records, 1):
            # This spreads the share evenly, with no period that a pattern in the rows could match.
            if count * _GOLDEN_RATIO % 1 < share:
                yield record
        if not count:
            bad.report()
            raise UserError(f"{source}: there are no rows.")


def is_hub_name(source: str) -> bool:
    """Return whether a source is `hf:NAME`, or an `OWNER/NAME` that can't be a local path."""
    path = Path(source)
    is_file = path.suffix.lower() in (*formats.TABLES, *formats.OTHER_WORKBOOKS, ".gz")
    is_owner_name = re.fullmatch(r"\w[\w.-]*/[\w.:@-]+", source) and not is_file
    return source.startswith("hf:") or bool(is_owner_name and not path.parent.exists())


def _with_shares(sources: Sources) -> list[tuple[str, float]]:
    return list(map(split_share, [sources] if isinstance(sources, str) else sources))


def _read_file(
    path: Path, split: str, expected: Collection[str], bad: BadRows, encoding: str | None
) -> Iterator[Record]:
    """Return a file's records, from the reader that its suffix calls for."""
    suffix = formats.format_of(path)
    if not path.exists():
        raise UserError(f"{path}: there is no such file.")
    if suffix in formats.DELIMITED:
        return delimited_records(path, expected, bad, encoding)
    if suffix in formats.JSON:
        return json_records(path, bad, encoding)
    if suffix == ".parquet":
        return parquet_records(path)
    if suffix in formats.EXCEL:
        return workbook_records(path, split, expected, bad)
    if suffix in formats.OTHER_WORKBOOKS:
        raise UserError(f'{path}: this kind of workbook is not read. Save as .xlsx or "CSV UTF-8".')
    raise UserError(
        f"{path}: can't read this kind of file. Use one of: {', '.join(formats.TABLES)}. "
        "The name of a gzipped text file has .gz after that."
    )
