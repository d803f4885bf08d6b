"""The kinds of file that hold rows, known by their names."""

from pathlib import Path

DELIMITED = (".csv", ".tsv", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
EXCEL = (".xlsx", ".xlsm")
OTHER_WORKBOOKS = (".xls", ".ods", ".numbers")  # which are refused, with advice
TABLES = (*DELIMITED, *JSON, ".parquet", *EXCEL)


def is_gzipped(path: Path) -> bool:
    """Return whether a file's name ends in .gz."""
    return path.suffix.lower() == ".gz"


def unzipped(path: Path) -> Path:
    """Return a path without its .gz, if it has one."""
    return path.with_suffix("") if is_gzipped(path) else path


def format_of(path: Path) -> str:
    """Return the suffix that says how a file is read: .jsonl for both a.jsonl and A.JSONL.gz."""
    suffix = unzipped(path).suffix.lower()
    return ".gz" if is_gzipped(path) and suffix not in (*DELIMITED, *JSON) else suffix


def is_saved_dataset(path: Path) -> bool:
    """Return whether a path is a folder that `Dataset.save_to_disk` wrote."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
